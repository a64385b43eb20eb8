"""Checkpoints that the first release wrote go on as they would have there.

Each sample is `tune(model, DATA, budget=..., method=..., checkpoint=...)` of that release, stopped after three steps;
`ends.json` has the evaluations and the last held-out loss of its unbroken run.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import served, write_graph
from torch import nn

from zoracle.client import DeepZero, Plugin, tune
from zoracle.defense import certify, defend

SAMPLES = Path(__file__).with_name("samples") / "released"
X = np.sin(np.arange(200 * 12, dtype=np.float64) ** 2).round(3).astype(np.float32).reshape(200, 12)
DATA = X, X[:, :3].argmax(1)
RUNS = {
    "auto": ("auto", "*", 4_000),
    "mezo": ("mezo", "*", 1_500),
    "deepzero": (DeepZero(rows=16, grasp_directions=2), "*", 2_000),
    "front-end": ("auto", (), 5_000),
}


def model_file(folder):
    weight = np.cos(np.arange(36.0)).round(2).astype(np.float32).reshape(12, 3)
    return write_graph(folder / "m.onnx", "g (float[N, 12] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": weight})


@pytest.mark.parametrize("name", RUNS)
def test_it_ends_where_the_release_did(name, tmp_path):
    method, tunable, budget = RUNS[name]
    checkpoint = shutil.copy(SAMPLES / f"{name}.checkpoint", tmp_path)
    with served(model_file(tmp_path), tunable=tunable) as model:
        tuned = tune(model, DATA, budget=budget, method=method, checkpoint=checkpoint)
        assert tuned.status == "finished" and model.spent == tuned.evaluations - tuned.history[3].evaluations
    ends = json.loads((SAMPLES / "ends.json").read_text())
    assert [tuned.evaluations, tuned.history[-1].held_out_loss] == pytest.approx(ends[name], rel=1e-4)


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
    ends = json.loads((SAMPLES / "ends.json").read_text())
    with served(model_file(tmp_path)) as model:
        run = defended(model, checkpoint=shutil.copy(SAMPLES / "defend.checkpoint", tmp_path))
        assert model.spent == run.evaluations - run.history[5].evaluations
        assert [run.evaluations, run.history[-1].held_out_loss] == pytest.approx(ends["defend"], rel=1e-4)
        found = certified(model, checkpoint=shutil.copy(SAMPLES / "certify.votes", tmp_path))
        assert model.spent == run.evaluations - run.history[5].evaluations + 5 * 600
        assert found.votes.tolist() == ends["certify"]
