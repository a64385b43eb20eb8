"""The commands, as a user runs them."""

import functools
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from services import write_config
from support import ZORACLE, stock_outputs

from zoracle.bench import demos
from zoracle.bench import model as model_benchmark
from zoracle.client import DataOptions
from zoracle.oracle import serve


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Digits as people keep them: bytes, with no channel axis."""
    folder = tmp_path_factory.mktemp("digits")
    for name, (x, y) in zip(("train", "test"), demos.digits(), strict=True):
        np.savez(folder / f"{name}.npz", x=(x[:, 0] * 255).byte().numpy(), y=y.numpy())
    return folder / "train.npz", folder / "test.npz"


def test_the_demo_learns_the_digits(zoracle, sized, monkeypatch):
    monkeypatch.setattr(demos, "tune_demo", functools.partial(demos.tune_demo, **sized({"budget": 400_000}, {})))
    status, out, error = zoracle("demo", "--json")
    result = json.loads(out)
    assert status == 0 and "at most" in error
    assert result["before"] < 0.3 and result["after"] >= sized(0.8, 0.95) and result["evaluations"] > 0


def test_tune_with_ctrl_c_eval_and_apply(zoracle, net_file, files, tmp_path):
    plugin, baked = tmp_path / "digits.plugin", tmp_path / "baked.onnx"
    with serve(net_file, tunable="*", budget=10**6) as server:
        address = server.address
        arguments = ["tune", address, "--data", files[0], "--out", plugin, "--budget", 100_000, "--json"]
        with subprocess.Popen([ZORACLE, *map(str, arguments)], stdout=-1, stderr=-1, text=True) as first:
            cost, time, step = (first.stderr.readline() for _ in range(3))
            assert "evaluations" in cost and "training: 0/" in time and " left" in time and "training: 1/" in step
            first.send_signal(signal.SIGINT)
            out, error = first.communicate()
        assert (first.returncode, json.loads(out)["status"]) == (130, "interrupted")
        assert "run the same command" in error and plugin.exists()

        status, out, error = zoracle(*arguments)
        tuned = json.loads(out)
        assert status == 0 and "resuming at step" in error and tuned["after"] > tuned["before"] + 0.3
        assert json.loads(zoracle("describe", address, "--json")[1])["remaining"] == 10**6 - tuned["evaluations"]
        scored = json.loads(zoracle("eval", address, "--data", files[1], "--plugin", plugin, "--json")[1])

    curve = np.genfromtxt(tuned["curve"], delimiter=",", names=True)
    assert len(curve) == tuned["steps"] + 1 and curve["evaluations"][-1] == tuned["evaluations"]
    assert (tmp_path / "digits.plugin.png").read_bytes().startswith(b"\x89PNG")
    assert zoracle("apply", net_file, plugin, "--out", baked)[0] == 0
    test = np.load(files[1])
    labels = stock_outputs(baked, test["x"][:, None].astype(np.float32) / 255)[0].argmax(1)
    assert (labels == test["y"]).mean() == pytest.approx(scored["accuracy"])


def test_check_and_describe_tell_the_same(zoracle, net_file, server):
    (checked,) = json.loads(zoracle("check", net_file, "--tunable", "*", "--json")[1])["models"]
    described = json.loads(zoracle("describe", server.address, "--json")[1])
    assert checked["path"] == described["path"] == "difference" and checked["tunable"] == described["tunable"]
    assert "10 classes" in zoracle("describe", server.address)[1]
    status, out, _ = zoracle("check", net_file, "--tunable", "conv*", "--tunable", "fc*")
    assert status == 1 and "'conv*' matches no weight" in out and "'fc*' matches no weight" in out


@pytest.mark.parametrize(("imported", "absent"), [("zoracle.client", "onnxruntime"), ("zoracle.cli.main", "torch")])
def test_imports_stay_light(imported, absent):
    code = f"import sys, {imported}; sys.exit('{absent}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_keys_and_usage_import_no_torch(ledger, tmp_path):
    config = write_config(tmp_path / "oracle.toml", {"keys": True, "ledger": ledger, "models": {"m": {"file": "m"}}})
    for command in (["keys", "create", config, "ann", "--budget", "5"], ["keys", "list", config], ["usage", config]):
        done = subprocess.run([sys.executable, "-X", "importtime", ZORACLE, *command], capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "sqlalchemy" in imported, done.stderr[-500:]
        assert not imported & {"torch", "onnx", "onnxruntime", "scipy"}


def test_the_model_benchmark_measures_each_way(net_file, files):
    ways = ["float32", "general"]
    found = model_benchmark.measure(net_file, files[1], DataOptions(), 4, 32, [0.5], ways, None, {"tunable": "*"})
    assert [row.way for row in found.rows] == ["loop", *ways] and all(0 < row.error < 1e-4 for row in found.rows)
    assert found.batch_bytes < found.mezo_step_bytes < found.batch_bytes + 400
