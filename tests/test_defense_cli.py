"""From an address and a key to certified predictions, by the commands alone."""

import csv
import json

import numpy as np
import pytest
from services import write_config
from support import stock_outputs

from zoracle.bench.demos import digits
from zoracle.defense import Certificates
from zoracle.oracle import serve
from zoracle.oracle.ledger import Keys


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, (train, test) = tmp_path_factory.mktemp("digits"), digits()
    for name, (x, y) in (("train", train), ("test", (test[0][:60], test[1][:60]))):
        np.savez(folder / f"{name}.npz", x=x.numpy(), y=y.numpy())
    np.save(folder / "unlabelled.npy", train[0].numpy())
    return folder


@pytest.fixture
def ran(zoracle):
    def run(*arguments):
        status, out, error = zoracle(*arguments, "--json")
        assert status == 0, error
        return json.loads(out), error

    return run


def test_a_caller_with_a_key_tunes_defends_certifies_and_predicts(ran, net_file, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path / "oracle.toml", {"keys": True, "models": {"m": {"file": net_file, "tunable": "*"}}})
    test, labels = ["--data", files / "test.npz"], np.load(files / "test.npz")["y"]
    with serve(config) as server:
        key = Keys(server.oracle.database).create("caller", ["m"], ["labels", "losses", "tuning"], 10**6)
        monkeypatch.setenv("ZORACLE_KEY", key)
        at = server.address
        tuned, _ = ran("tune", at, "--data", files / "train.npz", "--out", "tuned", "--budget", 150_000)
        learning = ["--data", files / "unlabelled.npy", "--sigma", 0.3, "--denoiser", "dense", "--free-steps", 60]
        defended, said = ran("defend", at, *learning, "--plugin", "tuned", "--out", "robust", "--budget", 40_000)
        assert "60 free steps" in said and defended["after"] > defended["before"] + 0.05
        assert defended["psnr_after"] > defended["psnr_before"]

        counting = [*test, "--sigma", 0.3, "--n", 200, "--radius", 0, "--radius", 0.3]
        plain, said = ran("certify", at, *counting, "--plugin", "tuned", "--out", "plain")
        assert "at most 18,000 evaluations and 15.4 kB" in said and "the oracle draws" in said
        baselines = ["--baseline", "plain", "--baseline", "undefended"]
        found, said = ran("certify", at, *counting, "--plugin", "robust", "--out", "certified", *baselines)
        assert "4.6 MB of traffic" in said and found["baselines"]["plain"]["accuracy"] == plain["accuracy"]
        assert found["accuracy"]["0.3"] > plain["accuracy"]["0.3"] > found["baselines"]["undefended"]["accuracy"]["0.3"]

        predicted, _ = ran("predict", at, *test, "--plugin", "robust", "--sigma", 0.3)
        spent = sum(each["evaluations"] for each in (tuned, defended, plain, found, predicted))
        assert ran("describe", at)[0]["remaining"] == 10**6 - spent
        # The same command again has nothing left to ask, even for another radius.
        again, _ = ran(
            "certify", at, *counting, "--radius", 0.1, "--plugin", "robust", "--out", "certified", *baselines
        )
        assert again["accuracy"].items() > found["accuracy"].items()
        assert server.spent == spent
        ran("predict", at, *test, "--plugin", "robust", "--out", "labels.csv")

    certificates = Certificates.load("certified/certificates.json")
    sure = (certificates.radii > 0.3).numpy()
    assert (np.array(predicted["labels"]) == certificates.labels.numpy())[sure].all()
    table = list(csv.DictReader((tmp_path / "certified/certificates.csv").read_text().splitlines()))
    assert np.mean([int(row["label"]) for row in table] == labels) == found["accuracy"]["0"]
    for picture in ("certified/curve.png", "certified/denoised.png", "robust.denoised.png", "robust.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")

    # The owner bakes the plugin in, or mounts it and serves smoothed labels.
    ran("apply", config, "robust", "--out", "robust.onnx")
    baked = stock_outputs("robust.onnx", np.load(files / "test.npz")["x"])[0].argmax(1)
    assert (np.loadtxt("labels.csv", delimiter=",", skiprows=1)[:, 1] == baked).all()
    with serve(net_file, plugins="robust", smoothing={"sigma": 0.3}) as server:
        served, _ = ran("predict", server.address, *test)
        assert served["evaluations"] == 6000 and (np.array(served["labels"]) == certificates.labels.numpy())[sure].all()


def test_a_budget_that_ends_half_way_loses_no_vote(zoracle, net_file, files, tmp_path):
    arguments = ["--data", files / "test.npz", "--sigma", 1, "--radius", 0.1, "--sequential", "--out", tmp_path / "c"]
    with serve(net_file, budget=5000) as poor:
        status, _, error = zoracle("certify", poor.address, *arguments)
    assert status == 1 and "run the same command" in error and poor.spent > 0
    with serve(net_file) as rich:
        status, out, _ = zoracle("certify", rich.address, *arguments, "--json")
        assert status == 0 and json.loads(out)["evaluations"] == poor.spent + rich.spent


def test_each_failure_is_one_line_and_costs_and_overwrites_nothing(zoracle, server, files, tmp_path):
    (tmp_path / "curve.png").write_text("mine")
    given, spent = [server.address, "--data", files / "test.npz", "--sigma", 0.25], server.spent
    for arguments, cause in [
        (["certify", *given, "--n", 100, "--radius", 0.75], "n = 5,114"),
        (["certify", *given, "--n", 100, "--radius", 0.75, "--out", tmp_path / "new"], "n = 5,114"),
        (["certify", *given, "--out", tmp_path], "--force"),
        (["certify", *given, "--out", tmp_path / "curve.png"], "is a file"),
        (["certify", *given, "--baseline", tmp_path], "certificates.json"),
        (["certify", *given, "--baseline", "undefended"], "--plugin"),
        (["defend", *given, "--out", tmp_path / "curve"], "--force"),
        (["defend", *given, "--out", tmp_path / "new", "--method", "best"], "focused"),
        (["predict", *given, "--out", tmp_path / "curve.png"], "--force"),
        (["predict", *given, "--n", 3], "n = 11"),
        (["predict", *given[:-2], "--n", 300], "--sigma"),
    ]:
        status, out, error = zoracle(*arguments)
        assert (status, out, error.count("\n")) == (1, "", 1) and cause in error, arguments
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"] and server.spent == spent
