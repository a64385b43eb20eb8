"""Radii against linear models whose true radius is known in the units and the precision of the data as given."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inference_server import InferenceServer
from PIL import Image
from support import served, write_graph
from torch.utils.data import DataLoader

from zoracle.client import DataOptions, InvalidArgument, connect
from zoracle.client.data import as_rows
from zoracle.core.description import Description, Input
from zoracle.defense import certify
from zoracle.protos.errors import WrongDtype

SIGMA = 0.5
LUMA = np.array([0.299, 0.587, 0.114])
WHITE = {"uint8": 255, "uint16": 65535, "float32": 1, "float64": 1}
SHAPES = {"chw": (3, 8, 8), "hwc": (8, 8, 3), "grey": (8, 8), "rgba": (4, 8, 8), "flat": (64,)}


def threshold(folder, weight, level, **options):
    """A model that gives class 1 where the row's product with `weight` is above `level`."""
    shape = ", ".join(map(str, weight.shape))
    text = f"m (float[N, {shape}] x) => (float[N, 2] y) {{ f = Flatten(x)  z = MatMul(f, w)  y = Add(z, b) }}"
    weights = {"w": np.float32(np.outer(weight, [0, 1])), "b": np.float32([0, -level])}
    return served(write_graph(folder / "m.onnx", text, weights), output_kind="logits", **options)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    """A model of zeros for each shape, whose weights an offset sets."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(threshold(tmp_path_factory.mktemp(name), np.zeros(shape), 0, tunable="*"))
            for name, shape in SHAPES.items()
        }


def jacobian(row, spec, options):
    """[values of the row, values of the input]: how the reader's output moves with each value."""
    moved = np.concatenate([row[None], row + 0.125 * np.eye(row.size).reshape(-1, *row.shape)])
    about = Description("", "", (replace(spec, dtype="float64"),), (2,), 2, ("cross_entropy",))
    x = as_rows(moved, about, replace(options, scale=None)).take(torch.arange(len(moved))).inputs["x"].flatten(1)
    return (x[1:] - x[0]).numpy() / 0.125


@settings(max_examples=60)
@given(
    model=st.sampled_from(list(SHAPES)),
    channels=st.sampled_from([1, 3, 4]),
    sides=st.tuples(*[st.sampled_from([2, 5, 7, 8, 9, 13])] * 2),
    layout=st.sampled_from(["chw", "hwc"]),
    dtype=st.sampled_from(list(WHITE)),
    resize=st.sampled_from(["crop", "stretch"]),
    scale=st.sampled_from([None, None, 0.25, 40.0]),
    form=st.sampled_from(["array", "items", "stream", "loader", "collated", "joined"]),
)
def test_no_conversion_lets_a_radius_pass_the_true_one(
    oracles, model, channels, sides, layout, dtype, resize, scale, form
):
    """The model's boundary lies across the direction that the reader stretches most, which is the worst case."""
    scale = scale if dtype.startswith("float") else None
    options, spec = DataOptions(layout=layout, resize=resize, scale=scale), Input("x", "float32", SHAPES[model])
    shape = (channels, *sides) if layout == "chw" else (*sides, channels)
    white = scale or WHITE[dtype]
    data = (np.random.default_rng(0).uniform(0.05, 0.3, (1, *shape)) * white).astype(dtype)
    about = Description("", "", (spec,), (2,), 2, ("cross_entropy",))
    converted = as_rows(data, about, options).take(torch.tensor([0])).inputs["x"].flatten().numpy()
    _, gains, directions = np.linalg.svd(jacobian(data[0] / white, spec, options), full_matrices=False)
    # Pixels count from 0 to 1, and values that `scale` enlarges count as they are.
    true = SIGMA / gains[0] * min(white, 1)
    forms = {
        "array": lambda: data,
        "items": lambda: [(data[0], 0)],
        "stream": lambda: iter([(data[0], 0)]),
        "loader": lambda: DataLoader([(data.astype(np.float64) / (1 if scale else white), [0])], batch_size=None),
        "collated": lambda: DataLoader(list(data), collate_fn=np.stack),
        "joined": lambda: [as_rows(data, about, options)] * 2,
    }
    weights = {"w": np.outer(directions[0], [0, 1]), "b": [0, SIGMA - converted @ directions[0]]}
    oracle = oracles[model].at({name: torch.tensor(x, dtype=torch.float32) for name, x in weights.items()})
    found = certify(oracle, forms[form](), sigma=SIGMA, n=1000, seed=0, options=options)
    assert (found.labels == 1).all() and (found.radii <= true).all()
    assert (found.radii > 0.5 * min(true, SIGMA)).all(), "the radius is needlessly small"


def test_two_small_grey_rows_with_different_labels_lie_outside_each_others_radius(tmp_path):
    x = np.stack([np.full((8, 8), level, np.float32) for level in (0.49, 0.51)])
    with threshold(tmp_path, np.full((3, 32, 32), 1 / 3072), 0.5) as model:
        found = certify(model, x, sigma=0.25, seed=0)
        assert found.labels.tolist() == [0, 1] and ((found.radii > 0.065) & (found.radii < 0.08)).all()
        assert "6.93" in found.terms.units and found.terms.radii == (0, 0.036, 0.072, 0.1)
        early = certify(model, x, sigma=0.25, radius=0.05, sequential=True, seed=0)
        assert early.certified(0.05) == 1 and early.evaluations < found.evaluations / 4
        with pytest.raises(InvalidArgument, match=r"cannot certify radius 0\.25 .* 6\.93"):
            certify(model, x, sigma=0.25, radius=0.25)


def test_each_image_of_a_mixed_folder_has_a_radius_in_its_own_pixels(tmp_path):
    """A flat image of level v and k values is |v − ½|·√k from the images whose mean is ½."""
    (folder := tmp_path / "images").mkdir()
    images = [("L", 8, 8, "png"), ("RGB", 16, 16, "png"), ("I;16", 4, 4, "png"), ("RGB", 8, 30, "png")]
    images += [("L", 32, 32, "png"), ("RGB", 200, 200, "jpg")]
    for number, (mode, height, width, kind) in enumerate(images):
        colour = {"L": 133, "RGB": (133,) * 3, "I;16": 133 * 257}[mode]
        Image.new(mode, (width, height), colour).save(folder / f"{number}.{kind}")
    with threshold(tmp_path, np.full((3, 16, 16), 1 / 768), 0.5) as model:
        found = certify(model, folder, sigma=SIGMA, n=3000, seed=0)
    values = torch.tensor([min(height, width) ** 2 * (3 if mode == "RGB" else 1) for mode, height, width, _ in images])
    assert (found.labels == 1).all() and "255 or 65,535" in found.terms.units
    assert (found.radii <= (133 / 255 - 0.5) * values.sqrt()).all()
    assert (found.radii > 0.8 * (133 / 255 - 0.5) * values.clamp(max=768).sqrt()).all()


def test_opacity_outside_its_range_is_refused(tmp_path):
    with threshold(tmp_path, np.ones((3, 12, 12)), 0) as model, pytest.raises(WrongDtype, match="from 0 to 1"):
        certify(model, np.full((1, 4, 12, 12), 200.0), sigma=SIGMA, options=DataOptions(scale=1))


def test_noise_that_float32_rounds_away_is_refused_before_anything_is_spent(tmp_path):
    """float32 has only every 128th second, and these two times round apart."""
    (table := tmp_path / "times.csv").write_text("time\n1700000063\n1700000065\n")
    with threshold(tmp_path, np.array([1 / 128]), 13281250) as model:
        for data in (table, np.array([[1700000063], [1700000065]]), np.float32([[1700000063]])):
            with pytest.raises(InvalidArgument, match=r"float32 .* 1\.7e\+09"):
                certify(model, data, sigma=10, n=1000)
        assert model.spent == 0


@pytest.mark.parametrize(("dtype", "start"), [("float32", 2.0**24), ("float16", 2.0**11)])
def test_a_radius_allows_for_the_rounding_of_the_row(dtype, start):
    """Only even numbers exist from `start` on, so the model's label changes at `start` + 1."""

    def predict(inputs):
        return {"y": (inputs["x"].astype(np.float32) - np.float32(start) - 1) * np.float32([-1, 1])}

    server = InferenceServer(predict, [("x", dtype.replace("float", "FP"), [-1, 1])], [("y", "FP32", [-1, 2])])
    distances = np.array([1e-3, 2.001, 4.001, 6.001])
    with server.running() as address, connect(address, output_kind="logits") as model:
        found = certify(model, start + 1 + distances[:, None], sigma=2.5, n=10_000, seed=0)
    assert (found.labels == 1).all() and (found.radii.numpy() <= distances).all() and found.radii[-1] > 4
