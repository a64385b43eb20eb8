"""The speed benchmark's parts. What they measure is not asserted: only that the ways compared do the same work."""

import json

import numpy as np
import onnx
import pytest
import torch
from support import relative_error, served

from zoracle.bench import speed
from zoracle.bench.networks import ResNet
from zoracle.bench.speed import cells, measuring, timing, work
from zoracle.bench.speed.models import MODELS
from zoracle.bench.speed.plain import Loop, Runtime


def test_the_standard_mix_keeps_its_shares_when_thinned():
    mix = speed.standard_mix(ResNet(), torch.Generator().manual_seed(0))
    assert sum(map(len, mix.values())) == pytest.approx(28_220, rel=0.01)
    few = speed.thinned(mix, 600)
    assert all(abs(len(few.get(name, ())) - len(mix[name]) * 600 / 28_220) < 1.5 for name in mix)


def test_the_cells_cover_every_model_kind_of_work_and_size():
    assert {cell.model for cell in cells.CELLS} == {*MODELS, cells.TRAINED} and len(
        {c.name for c in cells.CELLS}
    ) == len(cells.CELLS)
    assert {cell.work for cell in cells.CELLS} == set(cells.Kind.__args__)
    assert {cell.rows for cell in cells.CELLS} == {1, 16, 96, 128, 1024}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@torch.no_grad()
def test_the_oracle_and_both_baselines_give_the_same_answers(models):
    subject = MODELS["mlp"]
    net, (x, y) = subject.network(), subject.batch(5, 0)
    file, coordinates = subject.file(net, models / "mlp.onnx"), {"0.weight": torch.arange(9), "4.bias": torch.arange(3)}
    with served(file, tunable="*", device="cpu") as model:
        inputs = work.ByInputs(3, model.description.inputs[0].name)
        for job in (
            work.ByCoordinates(coordinates),
            work.ByDirections(3),
            work.ByCentralDirections(2),
            inputs,
            work.Losses(1),
        ):
            runtime = Runtime(onnx.load(file), job.moves(Loop(net).weights), torch.device("cpu"))
            for plain in (Loop(subject.network()), runtime):
                assert relative_error(job.passes(plain, x, y), job.asked(model, x, y).double()) < 0.02


def test_the_command_times_cells_and_draws_them(zoracle, models, tmp_path):
    command = (
        "bench",
        "speed",
        "mlp/*/128",
        "--rows",
        2,
        "--probes",
        24,
        "--models",
        models,
        "--plot",
        tmp_path / "p.png",
    )
    found = json.loads(zoracle(*command, "--json")[1])["cells"]
    assert [(cell["cell"], cell["passes"]) for cell in found] == [("mlp/coordinates/2", 24), ("mlp/directions/2", 24)]
    assert all(cell["error"] < 2e-2 and cell["loop"] > 0 and cell["runtime"] > 0 for cell in found)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG") and "exists" in zoracle(*command)[2]
    assert "no cell matches" in zoracle("bench", "speed", "lenet/*")[2]


def test_the_trained_cells_take_the_users_file_and_data(zoracle, net_file, batch, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "WARM_SECONDS", 0)
    monkeypatch.setattr(timing, "_ENOUGH_SECONDS", 0)
    np.savez(data := tmp_path / "rows.npz", x=batch[0], y=batch[1])
    assert "--trained" in zoracle("bench", "speed", "trained/*")[2]
    given = "--trained", net_file, "--data", data, "--probes", 4, "--json"
    found = json.loads(zoracle("bench", "speed", "trained/c*", *given)[1])["cells"]
    assert len(found) == 2 and all(cell["error"] < 2e-2 and cell["loop_error"] < 2e-2 for cell in found)


@pytest.mark.full
@pytest.mark.parametrize("cell", ["*/mix/*", "cnn/*", "*int8/inputs/*", "distilbert/directions/*"])
def test_the_other_kinds_of_cell_run(zoracle, models, cell):
    small = "--rows", 2, "--probes", 4, "--compile", "never", "--models", models, "--json"
    found = json.loads(zoracle("bench", "speed", cell, *small)[1])["cells"]
    assert found and all(timed["oracle"] > 0 and (timed["error"] or 0) < 2e-2 for timed in found)
