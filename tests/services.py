"""Real neighbours for an oracle, all on loopback: PostgreSQL, certificates, and oracles as processes to kill."""

import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

_databases = itertools.count()


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="run the slow tests too, and the rest at the sizes that the docs quote"
    )


@pytest.fixture(scope="session")
def sized(request):
    """sized(small, full) is the count for this run."""
    return lambda small, full: full if request.config.getoption("--full") else small


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    if found is None and os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not installed, and CI skips nothing")
    if found is None:
        pytest.skip(f"{name} is not installed")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Postgres:
    def __init__(self, folder):
        self._control = program("pg_ctl", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
        self._folder, self.port = folder, free_port()
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        self._run("init", "-o", "--username=owner --auth=trust --no-sync --encoding=UTF8 --locale=C")

    def start(self):
        self._run("start", "--log=log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''")

    def stop(self):
        """As a crash would."""
        self._run("stop", "--mode=immediate")

    def new_database(self):
        server, name = f"postgresql://owner@127.0.0.1:{self.port}", f"ledger_{next(_databases)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, *arguments):
        command = [self._control, *arguments, "--pgdata=data", "--silent"]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, timeout=60)


@pytest.fixture(scope="session")
def postgres():
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.start()
        yield server
        server.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger(request, tmp_path):
    """Where a new ledger can go."""
    if request.param == "sqlite":
        return str(tmp_path / "a b?%.ledger")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with ca.pem, and NAME.pem and NAME.key for the server, a client, and a stranger that signs its own."""
    folder, openssl = tmp_path_factory.mktemp("certificates"), program("openssl")
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    for name, more in {"ca": "", "stranger": "", "server": signed, "client": signed}.items():
        made = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} {more}"
        command = [openssl, *made.split(), "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


def write_config(path, settings):
    """Nested dicts as TOML, whose strings, numbers and lists are written as JSON's are."""

    def text(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {text(item)}" for key, item in value.items()) + "}"
        return json.dumps(value, default=str)

    path.write_text("".join(f"{key} = {text(value)}\n" for key, value in settings.items()))
    return path


def _serve(source, options, pipe):
    import torch

    from zoracle.oracle import serve

    torch.set_num_threads(1)
    with serve(source, **options) as server:
        pipe.send(server.address)
        multiprocessing.parent_process().join()


class OracleProcess(contextlib.AbstractContextManager):
    """Forked from a process that has only imported zoracle, so that it starts in a moment."""

    def __init__(self, source, **options):
        self._source, self._options = source, {"listen": f"127.0.0.1:{free_port()}"} | options
        self.start()

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["zoracle.oracle.server.server", "psycopg", "pytest", "torch._dynamo"])
        receiving, sending = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(self._source, self._options, sending))
        self.process.start()
        sending.close()
        self.address = receiving.recv()

    def kill(self):
        self.process.kill()
        self.process.join()

    def __exit__(self, *_):
        self.kill()
