"""The owner's commands, and `zoracle serve` as a process: signals, logs, metrics and one process a device."""

import csv
import http.client
import io
import json
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from services import wait_until, write_config
from support import ZORACLE, small_cnn
from typer.testing import CliRunner
from wire import outcome, raw, request

from zoracle.cli.main import app
from zoracle.client import connect, export
from zoracle.oracle import serve
from zoracle.protos import errors

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows lacks these signals")


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def metrics(address):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_a_key_from_its_making_to_its_bill(net_file, tmp_path, ledger, batch):
    name, key_file = '=HYPERLINK("x"), ünï', tmp_path / "key"
    models = {name: {"file": net_file, "tunable": "*"}, "other": {"file": net_file}}
    config = write_config(tmp_path / "oracle.toml", {"keys": True, "ledger": ledger, "models": models})
    with pytest.raises(errors.InvalidArgument, match="there is no ledger at"):
        run("usage", config)
    with pytest.raises(errors.UnknownModel, match="choose with --model"):
        run("keys", "create", config, "ann", "--budget", 20)
    key_file.write_text(run("keys", "create", config, "ann", "--model", name, "--budget", 20, "--per", "month"))
    assert json.loads(run("keys", "list", config, "--json"))["keys"][0]["permissions"] == ["labels"]
    run("keys", "allow", config, "ann", "labels,losses")

    with serve(config) as server:

        def described():
            return json.loads(run("describe", server.address, "--key-file", key_file, "--json"))

        assert (described()["remaining"], described()["tunable"]) == (20, [])
        with connect(server.address, key=key_file.read_text()) as model:
            model.loss(*batch)
            with pytest.raises(errors.BudgetExhausted, match="your key has 8 left until"):
                model.loss(*batch)
            assert "to 20 each month" in run("keys", "top-up", config, "ann", 100)
            model.loss(*batch)
            run("keys", "allow", config, "ann", "labels,losses,tuning")
            key_file.write_text(run("keys", "rotate", config, "ann"))
            with pytest.raises(errors.BadKey):
                model.loss(*batch)
        assert (described()["remaining"], len(described()["tunable"])) == (96, 6)
        run("keys", "grant", config, "ann", "--unlimited")
        assert described()["remaining"] is None
        assert "key ann has labels, losses, tuning" in run("check", config)
        assert "revoked" in run("keys", "revoke", config, "ann")
        with pytest.raises(errors.BadKey):
            described()

    (account,) = json.loads(run("keys", "list", config, "--json"))["keys"]
    assert (account["spent"], account["active"]) == (24, False)
    (line,) = csv.DictReader(io.StringIO(run("usage", config, "--csv", "--name", "ann")))
    assert [line[column] for column in ("key", "model", "queries", "evaluations")] == ["ann", f"'{name}", "2", "24"]
    assert run("usage", config, "--since", line["first_day"]).split()[-2:] == ["2", "24"]
    assert json.loads(run("usage", config, "--until", "2020-01-01", "--json")) == {"usage": [], "evaluations": 0}
    with pytest.raises(errors.InvalidArgument, match="no key named 'anne'"):
        run("usage", config, "--name", "anne")
    assert json.loads(run("prune", config, "--until", "2020-01-01", "--json")) == {"deleted": 0}


def test_no_key_is_made_for_an_oracle_that_would_not_ask_for_it(net_file, tmp_path):
    config = write_config(tmp_path / "oracle.toml", {"models": {"m": {"file": net_file}}})
    with pytest.raises(errors.InvalidArgument, match="keys = true"):
        run("keys", "create", config, "ann", "--unlimited")


def test_metrics_count_calls_and_callers_cannot_add_series(net_file, batch):
    with serve(net_file, metrics="127.0.0.1:0") as server, connect(server.address) as model:
        model.loss(*batch)
        for name in ("a", "b"):
            with pytest.raises(errors.UnknownModel):
                connect(server.address, model=name)
        found = metrics(server.metrics_address)
    assert {key[1:]: value for key, value in found.items() if key[0] == "zoracle_calls_total"} == {
        ("Describe", "cnn", "OK"): 1,
        ("Describe", "", "UNKNOWN_MODEL"): 2,
        ("QuickQuery", "cnn", "OK"): 1,
    }
    assert (found["zoracle_evaluations_total", "cnn"], found["zoracle_ledger_up",]) == (12, 1)


def test_a_port_in_use_is_an_error(server, net_file):
    with pytest.raises(errors.InvalidArgument, match="is the port in use"):
        serve(net_file, listen=server.address)


@pytest.fixture
def started(tmp_path):
    """Starts `zoracle serve`, and gives the process, what it printed, and a function that reads its log."""
    log, processes = tmp_path / "log", []

    def start(*arguments):
        with log.open("w") as file:
            command = [ZORACLE, "serve", *map(str, arguments), "--json"]
            processes.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file))
        with process.stdout:
            printed = json.loads(process.stdout.readline())
        return process, printed, lambda: [*map(json.loads, log.read_text().splitlines())]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@posix_only
def test_sighup_reloads_and_sigterm_drains_and_lets_a_reload_end(net_file, tmp_path, batch, started):
    """The owner's loss file is run at each load. While `hold` exists, it keeps a reload inside torch."""
    hold, held = tmp_path / "hold", tmp_path / "held"
    file, gate = shutil.copy(net_file, tmp_path / "m.onnx"), tmp_path / "gate"
    (tmp_path / "held.py").write_text(
        "import os, time, torch\n"
        f"while os.path.exists({str(hold)!r}): open({str(held)!r}, 'w').close(); torch.ones(300, 300).matrix_power(9)\n"
        "def loss(outputs, targets):\n"
        f"    while not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
        "    return outputs[:, 0]\n"
    )
    config = write_config(
        tmp_path / "oracle.toml", {"models": {"m": {"file": file, "losses": {"held": "held.py:loss"}}}}
    )
    process, printed, log = started(config, "--log", "debug")

    def logged(event):
        return [line for line in log() if line["event"] == event]

    file.write_bytes(b"half a file")
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: logged("reload failed"))
    export(small_cnn(seed=1), batch[0], file)
    process.send_signal(signal.SIGHUP)
    wait_until(lambda: logged("reloaded"))
    assert logged("reloaded")[0]["versions"]["m"] != printed["models"][0]["version"]

    with raw(printed["address"]) as stub:
        message = request(stub, *batch, want_losses=True, loss="held", request_id='"}{')
        running = stub.Query(iter([message]))
        assert next(running).charged == 12
        hold.touch()
        process.send_signal(signal.SIGHUP)
        wait_until(held.exists)
        process.terminate()
        # gRPC may leave a call that arrives just as it stops unanswered, until the drain is over.
        wait_until(lambda: outcome(lambda: stub.QuickQuery(type(message)(), timeout=0.5))[1] == "UNAVAILABLE")
        gate.touch()
        assert [reply.losses.shape for reply in running] == [[12]]
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    hold.unlink()
    assert process.wait(30) == 0
    (call,) = [line for line in logged("call") if line["charged"]]
    assert (call["outcome"], call["model"], call["request_id"]) == ("OK", "m", '"}{')
    assert [line["event"] for line in log()[-2:]] == ["reloaded", "stopped"]


@pytest.mark.parametrize("then", ["closes", "goes on"])
def test_ctrl_c_inside_grpc_hangs_neither_closing_nor_a_later_call(server, batch, monkeypatch, then):
    """It strikes after gRPC has counted a call, and before the thread that would see the call to its end has begun."""

    def interrupt(_):
        raise KeyboardInterrupt

    def rest():
        if then == "goes on":
            found.append(model.differences(*batch, seeds=range(30)).shape)
        model.close()

    model, found = connect(server.address), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("grpc._channel._run_channel_spin_thread", interrupt)
        model.differences(*batch, seeds=range(30))
    (thread := threading.Thread(target=rest, daemon=True)).start()
    thread.join(10)
    assert not thread.is_alive() and found == ([(30,)] if then == "goes on" else [])


@posix_only
def test_one_process_for_each_device_shares_one_budget(net_file, batch, started):
    options = "--tunable", "*", "--budget", 2000, "--metrics", "127.0.0.1:0"
    process, printed, log = started(net_file, "--devices", "cpu,cpu", *options)
    with connect(printed["address"]) as model:
        assert torch.isfinite(model.differences(*batch, seeds=range(100))).all()
    for address in printed["address"].split(","):
        with connect(address) as model:
            assert model.remaining == 800
    shares = [metrics(address)["zoracle_evaluations_total", "cnn"] for address in printed["metrics"].split(",")]
    assert sum(shares) == 1200 and min(shares) >= 400

    process.send_signal(signal.SIGHUP)
    wait_until(lambda: sum(line["event"] == "reloaded" for line in log()) == 2)
    first, second = [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]
    first.kill()
    assert process.wait(30) == 1 and not second.is_running()
    assert [line["event"] for line in log()[-3:]] == ["replica ended", "draining", "stopped"]
