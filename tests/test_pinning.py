"""A connection and a checkpoint stay with one model, at one price."""

import numpy as np
import pytest
import torch
from inference_server import InferenceServer
from support import served, write_graph

from zoracle.client import Plugin, VersionMismatch, connect, evaluate, tune
from zoracle.core.front_end import FrontEnd
from zoracle.defense import certify, predict
from zoracle.oracle import serve
from zoracle.protos.errors import BadFile

X, Y = torch.linspace(-3, 3, 120).view(60, 2) * torch.tensor([1, -1]), torch.arange(60) // 30
WEIGHT = np.float32([[0, 1], [1, 0]])
LOSS = """
import numpy, pathlib

FACTOR = float(numpy.loadtxt(pathlib.Path(__file__).with_name("factor")))

def helper(outputs):
    return outputs.square().sum(1)

def own(outputs, targets):
    return FACTOR * helper(outputs)
"""
OWN, SMOOTHED = 'losses = { own = "loss.py:own" }', "smoothing = { sigma = 0.5 }"


@pytest.fixture
def owner(tmp_path):
    """It writes the owner's files, and gives the config's path."""
    write_graph(tmp_path / "m.onnx", "m (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }", {"w": WEIGHT})

    def write(settings="", loss=LOSS, factor=2):
        (tmp_path / "loss.py").write_text(loss)
        (tmp_path / "factor").write_text(str(factor))
        (tmp_path / "oracle.toml").write_text(f'[models.m]\nfile = "m.onnx"\n{settings}')
        return tmp_path / "oracle.toml"

    return write


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", {"settings": SMOOTHED}),
        (SMOOTHED, {}),
        (SMOOTHED, {"settings": SMOOTHED.replace("}", ", n = 1000 }")}),
        (SMOOTHED, {"settings": SMOOTHED.replace("0.5", "2.0")}),
        (OWN, {"settings": OWN, "loss": LOSS.replace("square", "abs")}),
        (OWN, {"settings": OWN, "factor": 3}),
        (OWN, {"settings": f'{OWN}\nloss = "own"'}),
    ],
    ids=["smoothing added", "dropped", "n", "sigma", "a loss's helper", "its data", "the default loss"],
)
def test_a_reload_that_changes_answers_or_prices_stops_a_client_but_not_its_plugins(owner, before, after):
    with serve(owner(before)) as server, connect(server.address) as model:
        owner(**after)
        server.reload()
        with pytest.raises(VersionMismatch, match="connect again"):
            model.loss(X, Y, loss="own") if before == OWN else model.predict(X)
        assert server.spent == 0
        with connect(server.address) as again:
            assert again.using(Plugin(model.description.version)).predict(X[:1] * 9).tolist() == [0]


def test_a_mounted_front_end_is_pinned(owner, tmp_path):
    graph = write_graph(tmp_path / "f.onnx", "f (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }").read_bytes()
    with serve(owner()) as server, connect(server.address) as model:
        Plugin(model.description.version, front_ends=(FrontEnd("x", graph),)).save(tmp_path / "plugin")
        owner('plugins = ["plugin"]')
        server.reload()
        with pytest.raises(VersionMismatch):
            model.predict(X)


def test_a_reload_that_changes_no_answer_leaves_a_client_alone(owner):
    with serve(owner(OWN)) as server, connect(server.address) as model:
        owner(f"{OWN}\nshare_outputs = true", loss=f"# A comment.\n{LOSS}")
        server.reload()
        torch.testing.assert_close(model.loss(X, Y, loss="own"), 2 * X.square().sum(1))


def test_a_function_keeps_its_version_over_a_reload_and_differs_by_its_numbers(owner):
    def scaled(factor):
        calls = []

        def loss(outputs, targets):
            calls.append(len(outputs))
            return factor * outputs.sum(1)

        return loss

    losses = {"a": scaled(1), "b": scaled(1), "c": scaled(torch.tensor(2.0))}
    with serve(owner(), losses=losses) as server, connect(server.address) as model:
        versions, first = model.description.loss_versions, model.loss(X, Y, loss="a")
        server.reload()
        assert torch.equal(model.loss(X, Y, loss="a"), first) and versions["a"] == versions["b"] != versions["c"]


@pytest.mark.parametrize("job", [tune, evaluate])
def test_a_checkpoint_is_refused_under_another_owners_loss(owner, tmp_path, job):
    given = {"loss": "own", "checkpoint": tmp_path / "run"} | ({"budget": 1000} if job is tune else {})
    with served(owner(OWN), tunable="*") as model:
        job(model, (X, Y), **given)
    with served(owner(OWN, factor=3), tunable="*") as model, pytest.raises(BadFile, match=r"another .*loss"):
        job(model, (X, Y), **given)


def stop(progress):
    if progress.evaluations:
        raise KeyboardInterrupt


JOBS = {
    "certify": lambda model, **more: certify(model, X * 100, sigma=20, n=100, seed=0, **more).votes,
    "predict": lambda model, **more: predict(model, X * 100, sigma=20, seed=0, **more),
    "eval": lambda model, **more: evaluate(model, (X * 100, Y), **more).losses,
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_another_servers_model_cannot_change_under_its_version_unnoticed(job, tmp_path):
    """The two models differ only far from the rows of 0 to 1 that a connection tries."""

    def first(inputs):
        return {"y": inputs["x"] @ WEIGHT}

    def second(inputs):
        return {"y": inputs["x"].clip(-50, 50) @ WEIGHT}

    server = InferenceServer(first, [("x", "FP32", [-1, 2])], [("y", "FP32", [-1, 2])])
    with server.running() as address:

        def run(served, **more):
            server.predict = served
            with connect(address, output_kind="logits") as model:
                return job(model, **{"checkpoint": tmp_path / "run"} | more)

        with pytest.raises(KeyboardInterrupt):
            run(first, progress=stop)
        with pytest.raises(VersionMismatch, match="since the checkpoint"):
            run(second)
        assert torch.equal(run(first), run(first, checkpoint=None))
        with pytest.raises(VersionMismatch, match="during this run"):
            run(first, resume=False, progress=lambda told: told.evaluations and setattr(server, "predict", second))
        for served_model in (first, second):
            with pytest.raises(VersionMismatch):
                run(served_model)
