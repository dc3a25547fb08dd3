"""A temporary PostgreSQL cluster on loopback, with an optional PgBouncer."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "made-up-database-password"


def find_binaries():
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian_paths[-1] if debian_paths else shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    def __init__(self, binaries, *, fsync=True):
        self._fsync = fsync
        self._binaries = binaries
        self._user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
        self._name_counter = itertools.count()
        self.port = find_free_port()

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="a2a-postgres-"))
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_program(
            "initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        options += "" if self._fsync else " -c fsync=off"
        self._run_program(
            "pg_ctl", "start", "--wait", "--log", self.directory / "log", "--options", options
        )

    def stop(self):
        """Stop the server without a checkpoint, to simulate a crash."""
        self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def create_database(self, encoding="UTF8"):
        name = f"test{next(self._name_counter)}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(
                f"CREATE DATABASE {name} TEMPLATE template0 LOCALE 'C' ENCODING '{encoding}'"
            )
        return self._build_url(name)

    def create_role(self, url, privileges):
        """Return `url` for a new role with `privileges` on existing tables and no CREATE right."""
        name = f"role{next(self._name_counter)}"
        with psycopg.connect(url) as connection:
            connection.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
            connection.execute(f"CREATE ROLE {name} LOGIN")
            connection.execute(f"GRANT {privileges} ON ALL TABLES IN SCHEMA public TO {name}")
        return url.replace("//test:", f"//{name}:")

    @contextmanager
    def pgbouncer(self, url):
        """Yield `url` routed through a PgBouncer in transaction mode with 3 server connections."""
        port = find_free_port()
        config = self.directory / f"pgbouncer-{port}.ini"
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        with subprocess.Popen([find_pgbouncer(), "--quiet", config], user=self._user) as process:
            try:
                while process.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.01)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                process.kill()

    def _build_url(self, name):
        return f"postgresql://test:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _run_program(self, program, *arguments):
        command = [self._binaries / program, "-D", self.directory / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.directory, check=True, capture_output=True
        )
