"""Arrays, .npz files and lists of them."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from zoracle.client.data import DataOptions, as_rows, image_layout
from zoracle.core.description import Description, Input
from zoracle.core.validation import checked_inputs
from zoracle.protos import errors

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def model(shape, dtype="float32", classes=10, output=None):
    losses = ("cross_entropy",) if classes else ("mse",)
    return Description("m", "v", (Input("in", dtype, shape),), output or (classes or 1,), classes, losses)


def read(data, description, **options):
    rows = as_rows(data, description, DataOptions(**options))
    inputs, targets = rows.take(torch.arange(len(rows)))
    checked_inputs(inputs, description)
    return inputs["in"].numpy(), None if targets is None else targets.numpy()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((3, 32, 32), "float32", "chw"),
        ((3, -1, -1), "float16", "chw"),
        ((28, 28, 1), "uint8", "hwc"),
        ((28, 28), "float32", "hw"),
        ((784,), "float32", None),
        ((50, 3), "float32", None),
        ((16, 16), "int64", None),
        ((7, 9, 9), "float32", None),
    ],
)
def test_image_layout(shape, dtype, layout):
    assert image_layout(Input("in", dtype, shape)) == layout


@quick
@given(
    st.sampled_from([1, 3]), st.integers(8, 12), st.integers(8, 12), st.sampled_from(["chw", "hwc"]),
    st.sampled_from(["chw", "hwc"]), st.sampled_from(["uint8", "float32"]), st.sampled_from(["uint8", "float32"]),
)  # fmt: skip
def test_any_layout_and_dtype_gives_the_same_pixels(channels, height, width, have, want, stored, dtype):
    def form(layout, kind):
        return np.einsum(f"nchw->n{layout}", noise(2, channels, height, width) if kind == "uint8" else unit)

    unit = noise(2, channels, height, width).astype("float32") / 255
    x, _ = read(form(have, stored), model(form(want, dtype).shape[1:], dtype))
    np.testing.assert_array_equal(x, form(want, dtype), strict=True)


@pytest.mark.parametrize("have", [(28, 28), (784,), (28, 28, 1)])
@pytest.mark.parametrize("want", [(1, 28, 28), (28, 28, 1), (28, 28), (784,)])
def test_grey_fits_every_form(have, want):
    x, _ = read(noise(3, *have), model(want))
    np.testing.assert_allclose(x, noise(3, *want) / 255, atol=1e-7)


def test_colour_and_size_match_pillow():
    images = noise(2, 20, 40, 3)
    x, _ = read(images, model((1, 10, 10)), resize="stretch")
    cropped, _ = read(images, model((10, 10, 3)))
    for i, image in enumerate(map(Image.fromarray, images)):
        grey = image.convert("L").resize((10, 10), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(x[i, 0] * 255, grey, atol=1.5)
        middle = image.crop((10, 0, 30, 20)).resize((10, 10), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(cropped[i] * 255, middle, atol=1.5)
    coloured, _ = read(noise(2, 9, 9), model((3, -1, -1)))
    np.testing.assert_allclose(coloured, np.repeat(noise(2, 1, 9, 9), 3, 1) / 255, atol=1e-7)


def test_floats_of_the_models_shape_are_untouched_and_not_shared():
    x = torch.linspace(-300, 300, 2 * 3 * 64).view(2, 3, 8, 8)
    rows = as_rows(x.clone().requires_grad_(), model((3, 8, 8)))
    rows.take(torch.tensor([0, 1])).inputs["in"].zero_()
    assert torch.equal(rows.take(torch.tensor([1, 0])).inputs["in"], x.flip(0))


@pytest.mark.parametrize(
    ("x", "shape", "options", "expected"),
    [
        (noise(2, 8, 8, 3) * 1.0, (3, 8, 8), {"scale": 255}, noise(2, 8, 8, 3).transpose(0, 3, 1, 2) / 255),
        (noise(2, 5), (5,), {"scale": 1}, noise(2, 5)),
        (noise(2, 192), (3, 8, 8), {"layout": "hwc"}, noise(2, 8, 8, 3).transpose(0, 3, 1, 2) / 255),
        (noise(2, 3, 8, 3), (3, 3, 8), {"layout": "hwc"}, noise(2, 3, 8, 3).transpose(0, 3, 1, 2) / 255),
        (noise(2, 8, 8, 3), (192,), {"model_layout": "hwc"}, noise(2, 192) / 255),
        (np.ones((2, 9, 9)), (8, 8), {"layout": "hw"}, np.ones((2, 8, 8))),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(x, shape, options, expected):
    with pytest.raises(errors.InvalidArgument, match="--" + next(iter(options)).replace("_", "-")):
        as_rows(x, model(shape))
    np.testing.assert_allclose(read(x, model(shape), **options)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.zeros((3, 2)), [0, 10, 1], errors.WrongLabel, "row 1 has the label 10"),
        (np.zeros((3, 2)), [0, 1, -1], errors.WrongLabel, "row 2"),
        (np.zeros((3, 2)), [0, 1.5, 1], errors.WrongLabel, "row 1"),
        (np.zeros((3, 2)), [0, np.nan, 1], errors.NotFinite, "row 1"),
        ([[0, 0], [0, 0], [0, np.inf]], [0, 1, 2], errors.NotFinite, "row 2"),
        (np.zeros((3, 2)), [0, 1], errors.WrongShape, "same number of rows"),
        (np.zeros((3, 5)), [0, 1, 2], errors.WrongShape, r"takes \[rows, 2\]"),
        (np.zeros((3, 2)), np.zeros((3, 4)), errors.WrongShape, "y has shape"),
        (np.zeros((0, 2)), np.zeros(0), errors.EmptyBatch, "empty"),
        (np.array([{}, {}]), [0, 1], errors.BadFile, "pickled"),
    ],
)
def test_bad_data_fails_at_the_start(tmp_path, x, y, error, message):
    np.savez(tmp_path / "bad.npz", x=x, y=y)
    with pytest.raises(error, match=f"bad.npz.*{message}"):
        as_rows(tmp_path / "bad.npz", model((2,)))


def test_unreadable_files(tmp_path):
    np.savez_compressed(tmp_path / "whole.npz", x=noise(9, 8, 8))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:-40])
    (tmp_path / "data.pkl").write_bytes(b"")
    for name in ("cut.npz", "missing.npz", "data.pkl"):
        with pytest.raises(errors.BadFile, match=name):
            as_rows(tmp_path / name, model((8, 8)))


def test_targets():
    x = np.zeros((3, 2))
    assert read((x, [[2.0], [0.0], [1.0]]), model((2,)))[1].tolist() == [2, 0, 1]
    assert read((x, ["b", "a", "b"]), model((2,), classes=2))[1].tolist() == [1, 0, 1]
    assert read((x, [-1, 1, 1]), model((2,), classes=2), classes="-1,1")[1].tolist() == [0, 1, 1]
    assert read((x, [2, 10, 1]), model((2,), classes=3), classes="sorted")[1].tolist() == [1, 2, 0]
    assert read((x, [99, 1, 1]), model((2,)), label="none")[1] is None
    np.testing.assert_array_equal(
        read((x, np.eye(3, dtype=int)), model((2,), classes=3))[1], np.eye(3, dtype="f"), strict=True
    )
    np.testing.assert_array_equal(
        read((x, [1, 2, 3]), model((2,), classes=0))[1], np.float32([[1], [2], [3]]), strict=True
    )


def test_several_inputs(tmp_path):
    text = Description("m", "v", (Input("ids", "int32", (-1,)), Input("mask", "bool", (-1,))), (2,), 2, ("margin",))
    ids, mask, y = np.arange(12).reshape(3, 4), np.tri(3, 4, dtype=int), np.array([1, 0, 1])
    np.savez(tmp_path / "a.npz", mask=mask, ids=ids, labels=y)
    np.savez(tmp_path / "b.npz", ids, mask, y)
    forms = [({"mask": mask, "ids": ids}, y), ((ids, mask), y), {"ids": ids, "mask": mask, "y": y}]
    for data in [*forms, tmp_path / "a.npz", tmp_path / "b.npz"]:
        inputs, targets = as_rows(data, text).take(torch.tensor([2, 1]))
        torch.testing.assert_close(inputs["ids"], torch.tensor(ids[[2, 1]], dtype=torch.int32))
        torch.testing.assert_close(inputs["mask"], torch.tensor(mask[[2, 1]]).bool())
        assert targets.tolist() == [1, 0]
    assert as_rows((ids, mask), text).take(torch.tensor([0])).targets is None
    with pytest.raises(errors.WrongDtype, match="row 0"):
        as_rows((ids + 2**40, mask), text)
    with pytest.raises(errors.UnknownTensor, match="--features"):
        as_rows({"ids": ids}, text)


def test_an_archive_with_several_candidates_needs_options(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=np.zeros((2, 2)), y_train=[0, 1], x_test=np.ones((1, 2)), y_test=[7])
    with pytest.raises(errors.InvalidArgument, match="--features"):
        as_rows(tmp_path / "a.npz", model((2,)))
    x, y = read(tmp_path / "a.npz", model((2,)), features="x_test", label="y_test")
    assert (x.tolist(), y.tolist()) == ([[1, 1]], [7])


@quick
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
def test_joined_parts_read_like_one_array(sizes, data):
    x = np.arange(sum(sizes), dtype="float32")[:, None]
    parts = [as_rows((part, part % 10), model((1,))) for part in np.split(x, np.cumsum(sizes)[:-1])]
    indices = data.draw(st.lists(st.integers(0, len(x) - 1), min_size=1, max_size=9))
    inputs, targets = as_rows(parts, model((1,))).take(torch.tensor(indices))
    assert inputs["in"].flatten().tolist() == indices
    assert targets.tolist() == [i % 10 for i in indices]


@pytest.mark.parametrize("index", [-1, 3, 0.5])
def test_take_refuses_what_is_no_row(index):
    with pytest.raises(errors.WrongIndex):
        as_rows(np.zeros((3, 2)), model((2,))).take(torch.tensor([index]))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_big_archives_are_not_held_in_memory(tmp_path, save, order):
    x = np.zeros((3000, 1024), ">f4", order)
    x[:, 5] = np.arange(3000)
    save(tmp_path / "big.npz", x=x)
    tracemalloc.start()
    taken = as_rows(tmp_path / "big.npz", model((1024,))).take(torch.tensor([2999, 7])).inputs["in"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(taken, x[[2999, 7]])
    assert peak < x.nbytes / 2


def test_fingerprint_follows_data_and_options():
    def fingerprint(x, y, **options):
        return as_rows((x, y), model((8, 8)), DataOptions(**options)).fingerprint

    x = noise(3, 8, 8)
    changed = x.copy()
    changed[1, 2, 3] ^= 1
    assert fingerprint(x, [0, 1, 2]) == fingerprint(torch.tensor(x), torch.arange(3))
    others = [fingerprint(changed, [0, 1, 2]), fingerprint(x, [0, 1, 1]), fingerprint(x, [0, 1, 2], scale=256)]
    assert len({fingerprint(x, [0, 1, 2]), *others}) == 4


def test_another_process_imports_little_and_agrees_on_the_fingerprint(tmp_path):
    np.savez(tmp_path / "a.npz", x=noise(2, 8, 8), y=["a", "b"])
    description = model((8, 8), classes=2)
    script = f"""
import sys
from math import inf
from zoracle.client.data import as_rows
from zoracle.core.description import *
print(as_rows(sys.argv[1], {description!r}).fingerprint)
print(*{{"PIL", "torchvision", "pandas", "onnxruntime", "zoracle.oracle"}} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.npz"], text=True)
    assert output.split() == [as_rows(tmp_path / "a.npz", description).fingerprint]


@pytest.mark.parametrize("options", [{"layout": "nchw"}, {"scale": 0}, {"size": "big"}, {"encoding": "x"}])
def test_bad_options(options):
    with pytest.raises(errors.InvalidArgument, match=f"--{next(iter(options))}"):
        DataOptions(**options)
