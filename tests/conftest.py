import gc
import math
import os
import secrets
import signal
import sys

import pytest
import torch
from hypothesis import settings
from support import DETERMINISTIC, example, small_cnn

from zoracle.cli.main import main
from zoracle.client import connect, export
from zoracle.oracle import serve
from zoracle.oracle.server.scheduler import freeze_imports

pytest_plugins = ["services", "pretend_cuda"]
# A test that loses its server for good should not wait a minute for it.
os.environ["ZORACLE_PATIENCE"] = "1"

# Workers that each took every core would spin against one another, and so would the servers that they start.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

# A shell starts background jobs with Ctrl-C ignored, and the tests and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    """Each test has its own folder for what is kept where the user names no file."""
    folder = tmp_path_factory.getbasetemp() / "state" / secrets.token_hex(8)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder / "zoracle"


@pytest.fixture
def short_jobs(request, monkeypatch):
    """However slow the machine, no job on a CPU seems long enough to compile for. Its kernels would come too late."""
    if not request.node.get_closest_marker("gpu") or request.config.getoption("--pretend-cuda"):
        monkeypatch.setattr("zoracle.oracle.difference.kernels._WORTH_SECONDS", math.inf)


@pytest.fixture(scope="session")
def net():
    return small_cnn()


@pytest.fixture(scope="session")
def net_file(net, tmp_path_factory):
    return export(net, torch.zeros(2, 1, 8, 8), tmp_path_factory.mktemp("model") / "cnn.onnx")


@pytest.fixture(scope="session")
def server(net_file):
    with serve(net_file, tunable="*") as running:
        yield running


@pytest.fixture
def model(server):
    with connect(server.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def exact_server(net_file):
    with serve(net_file, tunable="*", **DETERMINISTIC) as running:
        yield running


@pytest.fixture
def exact_model(exact_server):
    """For checking the client's arithmetic more closely than 16 bits would allow."""
    with connect(exact_server.address) as connected:
        yield connected


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(1)
    return torch.rand(12, 1, 8, 8, generator=generator), torch.randint(10, (12,), generator=generator)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A folder of the files that the docs use."""
    example("digits.py", folder := tmp_path_factory.mktemp("samples"))
    return folder


@pytest.fixture
def zoracle(monkeypatch, capsys):
    """Runs a command in this process, which saves importing torch again: its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["zoracle", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code, *capsys.readouterr())

    return run


def pytest_collection_finish():
    """The collector would take a sixth of the time, mostly to go through torch's own objects."""
    freeze_imports()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))
