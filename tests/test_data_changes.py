"""Files that are damaged, or that change while their rows are in use."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from support import served, write_graph

from zoracle.client import tune
from zoracle.client.data import as_rows
from zoracle.core.description import Description, Input
from zoracle.protos.errors import BadFile

MODEL = Description("m", "v", (Input("in", "float32", (64,)),), (4,), 4, ("cross_entropy",))
X = np.random.default_rng(0).random((20_000, 64), np.float32)  # too large to be held in memory
Y = np.arange(len(X)) % 4


@pytest.fixture(params=["copied", "read in place"])
def size(request, monkeypatch):
    monkeypatch.setattr("zoracle.client.data.archives.IN_MEMORY_BYTES", 1 << (30 if request.param == "copied" else 10))


def save(path, x=X, y=Y):
    if path.suffix == ".npz":
        np.savez(path, x=x, y=y)
    elif path.suffix == ".npy":
        np.save(path, x)
    elif path.suffix == ".csv":
        header = ",".join([*(f"c{j}" for j in range(64)), "label"])
        np.savetxt(path, np.column_stack([x[:40], y[:40]]), "%.3f", ",", header=header, comments="")
    else:
        for row in range(min(40, len(x))):
            (path / str(y[row])).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * x[row]).astype(np.uint8).reshape(8, 8)).save(path / f"{y[row]}/{row}.bmp")
    return path


def saved_long_ago(path):
    """A clock may not tick between two writes of a test."""
    for file in [save(path), *path.rglob("*")]:
        os.utime(file, (1e9, 1e9))
    return path


@pytest.mark.parametrize("name", ["d.npz", "d.npy"])
@pytest.mark.parametrize("order", "CF")
def test_any_rows_of_a_large_file_are_numpys(name, order, size, tmp_path):
    rows = as_rows(save(tmp_path / name, X.astype(">f4", order)), MODEL)
    chance = np.random.default_rng(1)
    for chosen in (chance.integers(len(X), size=99), np.r_[5:300, 7, 7, 8, 19_999, 0], np.arange(len(X))):
        np.testing.assert_array_equal(rows.take(torch.from_numpy(chosen)).inputs["in"], X[chosen])


@pytest.mark.parametrize("name", ["d.npz", "d.npy"])
def test_a_damaged_file_is_refused_as_numpy_refuses_it(name, size, tmp_path):
    whole = save(path := tmp_path / name).read_bytes()
    path.write_bytes(whole[:3_000_000] + (bytes(9) + whole[3_000_009:] if name == "d.npz" else b""))
    with pytest.raises(Exception, match=r"Bad CRC|could only read|cannot reshape"), path.open("rb") as file:
        np.load(file)["x"]
    with pytest.raises(BadFile, match=f"{name}.* is damaged"):
        as_rows(path, MODEL)


@pytest.mark.parametrize("name", ["d.npz", "d.npy", "d.csv", "images"])
@pytest.mark.parametrize("kept", [len(X), 2], ids=["as large", "smaller"])
def test_data_that_is_saved_again_is_an_error(name, kept, size, tmp_path):
    rows = as_rows(path := saved_long_ago(tmp_path / name), MODEL)
    save(path, X[::-1][:kept], Y[:kept])
    with pytest.raises(BadFile, match=f"{name}.* has changed"):
        rows.take(torch.tensor([0, len(rows) - 1]))


def test_a_table_that_is_saved_while_it_is_parsed_is_an_error(tmp_path, monkeypatch):
    path = saved_long_ago(tmp_path / "d.csv")
    monkeypatch.setattr("zoracle.client.data.tables._labels", lambda *_: (save(path), Y[:40])[1])
    with pytest.raises(BadFile, match=r"d\.csv has changed"):
        as_rows(path, MODEL)


def test_lines_of_a_table_that_are_no_rows_are_counted(tmp_path):
    header, *lines = save(path := tmp_path / "d.csv").read_text().splitlines()
    path.write_text("\n".join(["", "Export of May", header, *lines, "# second batch", "", header, *lines]))
    with pytest.warns(match="passed over 3 of its lines.* line 2"):
        assert len(as_rows(path, MODEL)) == 80


def test_a_file_may_be_moved_but_an_image_may_not(size, tmp_path):
    rows, images = (as_rows(save(tmp_path / name), MODEL) for name in ("d.npz", "images"))
    (tmp_path / "d.npz").rename(tmp_path / "e.npz")
    np.testing.assert_array_equal(rows.take(torch.tensor([9])).inputs["in"], X[[9]])
    (tmp_path / "images/0/0.bmp").unlink()
    with pytest.raises(BadFile, match=r"0\.bmp has changed"):
        images.take(torch.tensor([0]))


def test_a_run_stops_when_its_data_changes_and_goes_on_once_that_is_back(tmp_path):
    file = write_graph(
        tmp_path / "m.onnx", "g (float[N, 64] x) => (float[N, 4] y) { y = MatMul(x, w) }", {"w": X[:4].T}
    )
    data, settings = saved_long_ago(tmp_path / "d.npz"), {"budget": 900, "method": "mezo", "checkpoint": tmp_path / "c"}
    with served(file, tunable="*") as model:
        with pytest.warns(match=r"d\.npz has changed"):
            stopped = tune(model, data, progress=lambda now: now.done == 2 and save(data, X[:9], Y[:9]), **settings)
        ended = tune(model, save(data), **settings)
        assert (stopped.status, ended.status, ended.evaluations) == ("failed", "finished", model.spent)
