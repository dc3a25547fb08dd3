"""The service under `uvicorn[standard]`, which selects uvloop and httptools."""

import pytest
import trustme

from .scenario import UVICORN, check_stack, run_agents


@pytest.mark.parametrize("uses_tls", [False, True], ids=["IP address", "TLS and host name"])
def test_service_completes_tasks_under_uvloop(tmp_path, monkeypatch, uses_tls):
    if uses_tls:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        certificate = authority.issue_cert("localhost").private_key_and_cert_chain_pem
        certificate.write_to_path(tmp_path / "agent.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("AGENT_CERTIFICATE", str(tmp_path / "agent.pem"))
    with run_agents() as agents:
        assert agents[0].url.startswith("https://localhost") == uses_tls
        check_stack("fastapi", f"{UVICORN} --loop uvloop --http httptools", agents, tmp_path)
