"""Auth flows of httpx, httpx2 and Authlib, including those that rebuild the request."""

import base64
import gzip
import json
from contextlib import suppress

import httpx
import httpx2
import pytest
from authlib.integrations.httpx_client import OAuth2Auth

from a2a_receiver import DispatchUnknown

from .conftest import URL, async_only, blocking_only

ENCODINGS = {
    "JSON": lambda body: json.dumps(json.loads(body), indent=1).encode(),
    "gzip": gzip.compress,
    "base64": base64.b64encode,
}


def create_rebuilding_auth(library, encode, path):
    class RebuildingAuth(library.Auth):
        """Fetches a token, re-encodes the body, and repeats the request after any error."""

        requires_request_body = requires_response_body = True

        def auth_flow(self, request):
            if request.method == "GET" or b"tasks/get" in request.content:
                yield request if request.content else library.Request("GET", request.url)
                return
            for _ in range(2):
                response = yield library.Request("POST", f"{URL}/token", json={"secret": "s"})
                headers = {**request.headers, "Authorization": response.json()["access_token"]}
                url, body = request.url.copy_with(path=path), encode(request.content)
                response = yield library.Request("POST", url, headers=headers, content=body)
                with suppress(library.HTTPStatusError):
                    response.raise_for_status()
                    return

    return RebuildingAuth()


@pytest.mark.parametrize("send_status", [200, 502])
@pytest.mark.parametrize("path", ["/rpc", "/other"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("library", [httpx, httpx2])
def test_rebuilt_message_is_sent_once(
    create_receiver, mock_agent, library, encoding, path, send_status
):
    mock_agent.send_status = send_status
    auth = create_rebuilding_auth(library, ENCODINGS[encoding], path)
    receiver = create_receiver(transport=httpx.MockTransport(mock_agent), auth=auth)
    for _ in range(3):
        with suppress(DispatchUnknown):
            receiver.send(URL, "Hi", id="t")
    message = mock_agent.messages[0]
    assert int(message.headers["Content-Length"]) == len(message.content)
    assert len(mock_agent.messages) == 1
    assert receiver.get("t").remote_id == ("task-1" if send_status == 200 else None)


def test_authlib_auth_completes_task(create_receiver, mock_agent):
    auth = OAuth2Auth({"token_type": "bearer", "access_token": "made-up"})
    receiver = create_receiver(transport=httpx.MockTransport(mock_agent), auth=auth)
    assert receiver.wait(receiver.send(URL, "Hi").id, timeout=30).text == "report"
    assert {request.headers["Authorization"] for request in mock_agent.requests} == {
        "Bearer made-up"
    }


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_digest_auth_responds_to_challenge(create_receiver, mock_agent, library):
    def require_digest(request):
        if request.headers.get("Authorization", "").startswith("Digest "):
            return mock_agent(request)
        challenge = 'Digest realm="agent", nonce="n", qop="auth"'
        return httpx.Response(401, headers={"WWW-Authenticate": challenge, "Set-Cookie": "a=b"})

    auth = library.DigestAuth("user", "made-up")
    receiver = create_receiver(transport=httpx.MockTransport(require_digest), auth=auth)
    assert receiver.wait(receiver.send(URL, "Hi").id, timeout=30).text == "report"
    assert len(mock_agent.messages) == 1


async def add_token(request):
    request.headers["Authorization"] = "Bearer made-up"
    return request


@async_only
def test_async_auth_function_is_awaited(create_receiver, mock_agent):
    create_receiver(transport=httpx.MockTransport(mock_agent), auth=add_token).send(URL, "Hi")
    assert mock_agent.messages[0].headers["Authorization"] == "Bearer made-up"


@blocking_only
def test_async_auth_function_raises_type_error_in_blocking_receiver(create_receiver, mock_agent):
    receiver = create_receiver(transport=httpx.MockTransport(mock_agent), auth=add_token)
    with pytest.raises(TypeError, match="needs AsyncReceiver"):
        receiver.send(URL, "Hi")
    assert receiver.tasks() == mock_agent.requests == []
