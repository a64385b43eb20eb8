"""Every kind of file that the first release wrote opens whole, and goes on as it would have there.

Each checkpoint of `RUNS` is `tune(model, DATA, budget=..., method=..., checkpoint=...)` of that release, stopped after
three steps. `ends.json` has what the release itself got, such as the evaluations and the last held-out loss of the
unbroken run. The one change to a sample is that the teachers' config names its ledger by a relative path.
"""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import DETERMINISTIC, served, stock_outputs, write_graph
from torch import nn

from zoracle.bench.budgets import METHODS, Results, benchmark, own_task
from zoracle.client import BudgetExhausted, DeepZero, Plugin, connect, distill, tune
from zoracle.defense import Certificates, certify, defend
from zoracle.oracle import apply, serve
from zoracle.oracle.ledger import Database, Keys

SAMPLES = Path(__file__).with_name("samples") / "released"
ENDS = json.loads((SAMPLES / "ends.json").read_text())
X = np.sin(np.arange(200 * 12, dtype=np.float64) ** 2).round(3).astype(np.float32).reshape(200, 12)
DATA = X, X[:, :3].argmax(1)
WEIGHT = np.cos(np.arange(36.0)).round(2).astype(np.float32).reshape(12, 3)
RUNS = {
    "cross-adam": ("auto", "*", 20_000),
    "auto": ("auto", "*", 4_000),
    "mezo": ("mezo", "*", 1_500),
    "deepzero": (DeepZero(rows=16, grasp_directions=2), "*", 2_000),
    "front-end": ("auto", (), 5_000),
}


def model_file(folder):
    return write_graph(folder / "m.onnx", "g (float[N, 12] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": WEIGHT})


@pytest.mark.parametrize("name", RUNS)
def test_it_ends_where_the_release_did(name, tmp_path):
    method, tunable, budget = RUNS[name]
    checkpoint = shutil.copy(SAMPLES / f"{name}.checkpoint", tmp_path)
    with served(model_file(tmp_path), tunable=tunable, **DETERMINISTIC) as model:
        tuned = tune(model, DATA, budget=budget, method=method, checkpoint=checkpoint)
        assert tuned.status == "finished" and model.spent == tuned.evaluations - tuned.history[3].evaluations
    assert [tuned.evaluations, tuned.history[-1].held_out_loss] == pytest.approx(ENDS[name], rel=1e-4)


def defended(model, **more):
    denoiser = nn.Linear(12, 12)
    denoiser.load_state_dict({"weight": torch.eye(12), "bias": torch.zeros(12)})
    return defend(model, X, sigma=0.5, budget=6000, denoiser=denoiser, free_steps=2, held_out=20, **more)


def certified(model, **more):
    return certify(model, DATA, sigma=0.5, n=500, rows=6, seed=0, **more)


def test_a_defense_and_its_votes_end_where_they_did(tmp_path, monkeypatch):
    """The defense was stopped after five steps, and the votes after their first request."""
    monkeypatch.setattr("zoracle.defense.defending.require_sound", lambda *_: None)  # exporting is slow
    monkeypatch.setattr("zoracle.client.training.run.Run._plugin", lambda run: Plugin(""))
    with served(model_file(tmp_path), **DETERMINISTIC) as model:
        run = defended(model, checkpoint=shutil.copy(SAMPLES / "defend.checkpoint", tmp_path))
        assert model.spent == run.evaluations - run.history[5].evaluations
        assert [run.evaluations, run.history[-1].held_out_loss] == pytest.approx(ENDS["defend"], rel=1e-4)
        found = certified(model, checkpoint=shutil.copy(SAMPLES / "certify.votes", tmp_path))
        assert model.spent == run.evaluations - run.history[5].evaluations + 5 * 600
        assert found.votes.tolist() == ENDS["certify"]


def test_a_plugin_gives_the_same_outputs_used_mounted_and_baked_in(tmp_path):
    """Its front-end rolls the columns by one and adds 0.25, and its offset is the identity."""
    file, plugin = model_file(tmp_path), SAMPLES / "both.plugin"
    expected = (np.roll(X, 1, axis=1) + 0.25) @ (WEIGHT + np.eye(12, 3))
    options = {"tunable": "*", "share_outputs": True}
    with served(file, **options) as model, served(file, plugins=[plugin], **options) as mounted:
        np.testing.assert_allclose(model.using(plugin).outputs(X), expected, atol=1e-5)
        np.testing.assert_allclose(mounted.outputs(X), expected, atol=1e-5)
    apply(file, Plugin.load(plugin), tmp_path / "baked.onnx")
    np.testing.assert_allclose(stock_outputs(tmp_path / "baked.onnx", X)[0], expected, atol=1e-5)


def test_certificates_keep_their_radii_and_terms(tmp_path):
    stored = Certificates.load(SAMPLES / "certificates.json")
    assert stored.votes.tolist() == ENDS["certify"] and stored.labels.tolist() == [2, -1, 0, 0, 2, 1]
    assert stored.targets.tolist() == DATA[1][stored.rows].tolist() and stored.evaluations == 6 * 600
    lower = stats.beta.ppf(0.001, stored.votes, 501 - stored.votes)
    np.testing.assert_allclose(stored.radii, (0.5 * stats.norm.ppf(lower)).clip(min=0), atol=1e-6)
    with served(model_file(tmp_path)) as model:
        today = certified(model)
    assert (stored.terms, stored.secret) == (today.terms, today.secret)


@pytest.fixture
def clinic(tmp_path):
    """Six teachers from `train_teachers`, served from their ledger to the key that bought `distill.answers`."""
    folder = shutil.copytree(SAMPLES / "teachers", tmp_path / "teachers")
    with contextlib.closing(sqlite3.connect(folder / "clinic.ledger")) as connection:
        connection.executescript((SAMPLES.parent / "private-ledger-0.1.0.sql").read_text())
    with Database(str(folder / "clinic.ledger")) as database:
        key = Keys(database).rotate("lab")
    with serve(folder / "oracle.toml") as server, connect(server.address, key=key) as model:
        yield model


def left(model):
    budget = model.teachers.budget
    return {"spent": budget.spent, "remaining": budget.remaining, "evaluations": budget.evaluations}


def test_teachers_serve_with_the_budget_that_was_left(clinic):
    teachers, end = clinic.teachers, ENDS["teachers"]
    assert teachers.query(X[:2], mu=0.5, request_id="kept").values.tolist() == end["kept"]
    assert left(clinic).items() <= end.items() and teachers.about.teachers == 6
    with pytest.raises(BudgetExhausted):
        teachers.query(X[:1], mu=4.0)  # the data set has room for this, but the key's share has not
    clear = X[(X[:, 0] - X[:, 1:3].max(1)).argmax()]
    votes = teachers.query(clear[None], mu=3.5)
    assert votes.sd < 0.08 and votes.values.argmax() == 0
    assert left(clinic)["remaining"] == end["remaining"] - 3.5**2 * 1e12


def test_paid_answers_teach_again_with_no_new_spending(clinic, tmp_path):
    pool = X[:90], np.where(np.arange(90) < 2, DATA[1][:90], -1)
    answers = shutil.copy(SAMPLES / "distill.answers", tmp_path)
    twin = distill(clinic, "mlp", pool, 0, held_out=DATA, steps=60)
    taught = distill(clinic, "mlp", pool, 100.0, held_out=DATA, steps=60, answers=answers)
    assert (taught.reused, taught.queries, taught.rows) == (8, 8, 88)
    assert left(clinic).items() <= ENDS["teachers"].items()
    assert taught.accuracy.overall > 0.7 > 0.6 > twin.accuracy.overall


def test_a_benchmarks_results_are_not_measured_again(tmp_path):
    results = Results.open(shutil.copytree(SAMPLES / "budgets", tmp_path / "budgets"))
    with served(model_file(tmp_path), tunable="*") as model:
        benchmark(own_task(model, DATA, [600]), results, {"rge": METHODS["rge"]}, seeds=1, trials=0)
        assert model.spent == 0
    (run,) = results.runs
    assert (run.method, run.evaluations, run.final_loss) == ("rge", 544, pytest.approx(1.7140014))
