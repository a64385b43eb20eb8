"""Whatever a user gets wrong ends in one line and a status that is not 0, and costs and overwrites nothing."""

import contextlib
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from support import ZORACLE
from teachers import private_config

from zoracle.cli import output
from zoracle.client import Plugin, connect
from zoracle.oracle import create_data_set, serve

# Each line would work as it is. A word in capitals is replaced by what is good or, one at a time, by what is bad.
LINES = [
    "serve MODEL --plugins PLUGIN --budget COUNT --device CHOICE",
    "describe ADDRESS --key-file KEY",
    "eval ADDRESS --data DATA --plugin PLUGIN --key-file KEY",
    "plan ADDRESS --data DATA --held-out DATA --budget COUNT --method CHOICE",
    "tune ADDRESS --data DATA --held-out DATA --plugin PLUGIN --out OUT --budget COUNT --method CHOICE",
    "defend ADDRESS --data DATA --sigma SHARE --out OUT --budget COUNT --denoiser CHOICE",
    "certify ADDRESS --data DATA --sigma SHARE --alpha SHARE --n COUNT --out OUT --device CHOICE",
    "predict ADDRESS --data DATA --sigma SHARE --n COUNT --out OUT",
    "apply MODEL PLUGIN --out OUT",
    "distill PRIVATE --data TABLE --epsilon SHARE --out OUT --student CHOICE",
    "teachers --data-set d --ledger LEDGER --public TABLE --sensitive TABLE --subjects each-row --classes 3 --out OUT",
    "bring-teachers MODEL --data-set d --ledger LEDGER --out OUT",
    "compare CONFIG MODEL --data TABLE",
    "data-sets create e --epsilon SHARE --delta SHARE",
    "data-sets list --ledger LEDGER",
    "data-sets catch-up d --ledger LEDGER",
    "keys create CONFIG new --budget COUNT",
    "keys list CONFIG",
    "usage CONFIG",
    "bench model MODEL --data DATA --rows COUNT",
    "bench budgets ADDRESS --data DATA --budget COUNT --method default --out OUT",
]
BAD_FILES = ["absent", "empty.npz", "junk.npz", "junk.toml", "folder", "mine/below", "x" * 300, ""]
BAD = dict.fromkeys(["MODEL", "CONFIG", "DATA", "TABLE", "PLUGIN", "KEY"], BAD_FILES) | {
    "LEDGER": ["absent", "junk.npz", "no/ledger"],
    "OUT": ["mine", "no/out", "mine/below", "x" * 300],
    "COUNT": ["-1", "1.5", "many", 10**30],
    "SHARE": ["-1", "nan", "inf", "much"],
    "CHOICE": ["other", "\udcff"],
}


@pytest.fixture(scope="module")
def world(server, net_file, tmp_path_factory):
    """What is good, what is bad, and the private oracle."""
    folder, generator = tmp_path_factory.mktemp("good"), np.random.default_rng(0)
    np.savez(folder / "data.npz", x=generator.random((60, 1, 8, 8), np.float32), y=np.arange(60) % 10)
    np.savez(folder / "table.npz", x=generator.random((60, 4), np.float32), y=np.arange(60) % 3)
    with connect(server.address) as model:
        Plugin(model.description.version).save(folder / "plugin")
    (folder / "key").write_text("zk1_unasked")
    config, _ = private_config(folder, data_set=create_data_set("d", folder / "ledger", epsilon=8))
    (keyed := config.with_name("keyed.toml")).write_text(f"keys = true\n{config.read_text()}")
    with serve(config) as private, serve(keyed) as locked, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        good = {"DATA": "data.npz", "TABLE": "table.npz", "PLUGIN": "plugin", "KEY": "key", "LEDGER": "ledger"}
        good = {word: folder / name for word, name in good.items()} | {"MODEL": net_file, "CONFIG": keyed}
        good |= {"ADDRESS": server.address, "PRIVATE": private.address}
        addresses = [f"127.0.0.1:{dead.getsockname()[1]}", locked.address, "127.0.0.1", ""]
        yield good | {"OUT": "out", "COUNT": 50_000, "SHARE": 0.25, "CHOICE": "auto"}, addresses, private


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for hook in ("start_log", "caught"):  # `serve` would take over this process's log and signals
        monkeypatch.setattr(f"zoracle.cli.owner.running.{hook}", lambda _: None)
    (tmp_path / "folder").mkdir()
    for name, data in {"mine": b"mine", "empty.npz": b"", "junk.npz": bytes(range(256)), "junk.toml": b"[\xff"}.items():
        (tmp_path / name).write_bytes(data)
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("line", LINES, ids=lambda line: "-".join(line.split()[:2]).lower())
def test_each_mistake_is_one_line_and_changes_nothing(zoracle, world, server, here, line):
    (good, addresses, private), words = world, line.split()
    bad, before = BAD | {"ADDRESS": addresses, "PRIVATE": addresses}, (here(), server.spent, private.spent)
    for place, word in enumerate(words):
        for value in bad.get(word, ()):
            arguments = [value if at == place else good.get(other, other) for at, other in enumerate(words)]
            status, out, error = zoracle(*arguments)
            *earlier, last = error.splitlines()
            assert status in (1, 2) and not out and last.startswith("error: "), (arguments, error)
            assert len(earlier) <= 1 and "error" not in "".join(earlier), (arguments, error)  # what it had begun
            assert (here(), server.spent, private.spent) == before, arguments


def test_the_line_says_what_to_do(zoracle, world, here, net_file):
    good, (dead, locked, *_), _ = world
    tune = ["tune", good["ADDRESS"], "--data", good["DATA"]]
    for arguments, advice in [
        (["describe", dead], "start it"),
        (["describe", locked], "--key-file"),
        (["describe", locked, "--key-file", good["KEY"]], "mistyped"),
        (["describe", good["ADDRESS"], "--model", "\udcff"], "retype"),
        (tune, "Missing option '--out'; see `zoracle tune --help`"),
        (["tun"], "zoracle --help"),
        ([*tune, "--out", "mine"], "--force"),
        ([*tune, "--out", good["DATA"], "--force"], "inputs"),
        ([*tune, "--out", "out", "--budget", "5e0"], "too few"),
        (["serve", net_file, "--device", "gpu"], "cuda:N"),
        (["apply", net_file, good["PLUGIN"], "--out", net_file, "--force"], "inputs"),
    ]:
        status, _, error = zoracle(*arguments)
        assert status and error.count("\n") == 1 and advice in error, arguments


def test_force_does_not_replace_the_model_that_a_config_serves(zoracle, world, here, net_file, tmp_path):
    (tmp_path / "model.onnx").write_bytes(net_file.read_bytes())
    (tmp_path / "oracle.toml").write_text('[models.m]\nfile = "model.onnx"')
    before = here()
    status, _, error = zoracle("apply", "oracle.toml", world[0]["PLUGIN"], "--out", "model.onnx", "--force")
    assert status == 1 and "another file" in error and here() == before


def test_a_run_that_goes_on_says_what_it_replaces(zoracle, world, here):
    given = [world[0]["ADDRESS"], "--data", world[0]["DATA"]]
    for line in ("tune --out tuned --budget 500", "certify --out certified --sigma 0.1 --n 20 --radius 0 --rows 2"):
        command, *more = line.split()
        (first, _, fresh), (second, _, again) = (zoracle(command, *given, *more) for _ in range(2))
        assert first == second == 0 and "replaces" not in fresh and "replaces" in again


@pytest.mark.parametrize(
    ("error", "ending"), [(KeyboardInterrupt, (130, "interrupted")), (MemoryError, (1, "error: out"))]
)
def test_ctrl_c_and_lack_of_memory(zoracle, server, monkeypatch, error, ending):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("zoracle.client.connect", fail)
    status, _, said = zoracle("describe", server.address)
    assert status == ending[0] and said.startswith(ending[1]) and said.count("\n") == 1


def test_a_bug_keeps_its_traceback(zoracle, server, monkeypatch):
    monkeypatch.setattr("zoracle.client.connect", None)
    with pytest.raises(TypeError):
        zoracle("describe", server.address)


@contextlib.contextmanager
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        yield pipe


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe otherwise")
def test_a_closed_pipe_ends_quietly_but_does_not_stop_a_paid_job(monkeypatch):
    with closed_pipe() as pipe:
        done = subprocess.run([ZORACLE, "--help"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
    with closed_pipe() as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        output.say("step 1")
        assert os.path.samestat(os.fstat(pipe.fileno()), os.stat(os.devnull))  # noqa: PTH116
