"""No front-end lets one row's votes depend on another row, and ordinary ones still run in batches."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import seeded, served, write_graph
from torch import nn

from zoracle.client import Plugin
from zoracle.client.front_ends import Affine, Colour, Prompt
from zoracle.core.front_end import FrontEnd
from zoracle.core.row_proof import keeps_rows_apart
from zoracle.defense import certify, predict
from zoracle.defense.denoisers import Frame, built

CONSTANTS = {"one": np.float32(1), "six": np.float32(6), "w": np.float32([[1, 2], [3, -1]])}
CONSTANTS |= {"zero": np.int64([0]), "first": np.int64([1]), "last": np.int64([-1]), "back": np.int64([-(2**40)])}
CONSTANTS |= {"far": np.int64([2**40]), "three": np.int64([3]), "flat": np.int64([-1, 4]), "sides": np.int64([2, 2])}
CONSTANTS |= {"down": np.int64([1, 0, 0, -1, 0, 0]), "right": np.int64([0, 0, 1, 0, 0, -1]), "order": np.int64([1, 0])}
CONSTANTS |= {"ones": np.float32([1, 1]), "wide": np.int64([2, -1]), "rows": np.int64([-1, 2, 2])}
CONSTANTS |= {"means": np.float32([0, 0]), "variances": np.float32([2, 2])}
# Steps from x to y, both [N, 2, 2].
APART = [
    "a = Tanh(x)  y = Mul(a, x)",
    "y = MatMul(x, w)",
    "y = MatMul(x, x)",
    "y = Softmax<axis=1>(x)",
    "y = Transpose<perm=[0, 2, 1]>(x)",
    "a = ReduceMax(x, last)  y = Sub(x, a)",
    "y = Slice(x, last, back, first, last)",
    "y = Slice(x, zero, far, zero)",
    "y = Pad(x, right)",
    "y = Gather<axis=1>(x, order)",
    "a = Reshape(x, flat)  b = Shape(x)  y = Reshape(a, b)",
    "a = Shape<end=1>(x)  b = Concat<axis=0>(a, sides)  y = Reshape(x, b)",
    "a = Shape<start=2>(x)  b = Cast<to=1>(a)  y = Div(x, b)",
]
MIXING = [
    "j = Flatten(i)  i = Abs(x)  a = ReduceMax(j)  b = Max(a, one)  y = Div(x, b)",
    "a = ReduceMax(x)  b = Max(a, six)  y = Div(x, b)",
    "a = ReduceMean(x, zero)  y = Sub(x, a)",
    "y = Softmax<axis=0>(x)",
    "y = Softmax<axis=-3>(x)",
    "y = Slice(x, last, back, zero, last)",
    "y = Pad(x, down)",
    "y = CumSum(x, zero)",
    "a = Shape<end=1>(x)  b = Cast<to=1>(a)  y = Div(x, b)",
    # It mixes nothing below seven rows.
    "a = Shape<end=1>(x)  b = Cast<to=1>(a)  c = Max(b, six)  y = Div(x, c)",
    "a = Flatten(x)  b = Gemm<transB=1>(a, a)  c = MatMul(b, a)  y = Reshape(c, rows)",
    "a = Reshape(x, wide)  b = Transpose(a)  y = Reshape(b, rows)",
    "y, a, b = BatchNormalization<training_mode=1>(x, ones, ones, means, variances)",
]


def front_end(folder, *steps, shape="2, 2"):
    body = ""
    for n, step in enumerate(steps):
        names = {"x": f"v{n}", "y": f"v{n + 1}", "a": f"a{n}", "b": f"b{n}", "c": f"c{n}"}
        body += re.sub(r"\b[xyabc]\b", lambda found, names=names: names[found[0]], step) + "\n"
    text = f"front (float[N, {shape}] v0) => (float[N, {shape}] v{len(steps)}) {{ {body} }}"
    return FrontEnd("x", write_graph(folder / "front.onnx", text, CONSTANTS).read_bytes())


@pytest.mark.parametrize("step", APART + MIXING)
def test_only_steps_that_keep_rows_apart_are_proved(step, tmp_path):
    front, x = front_end(tmp_path, step), seeded(lambda: 10 * torch.randn(9, 2, 2))
    alone = torch.cat([front(row[None]) for row in x])
    assert keeps_rows_apart(front.proto(), (2, 2)) == torch.allclose(front(x), alone, atol=1e-4) == (step in APART)
    torch.testing.assert_close(front.by_row(x), alone)


@settings(max_examples=40)
@given(steps=st.lists(st.sampled_from(APART * 3 + MIXING), min_size=2, max_size=5))
def test_a_chain_is_proved_if_and_only_if_every_step_is(steps, tmp_path_factory):
    front = front_end(tmp_path_factory.mktemp("front"), *steps)
    assert keeps_rows_apart(front.proto(), (2, 2)) == all(step in APART for step in steps)


@pytest.mark.parametrize("where", ["plugin", "mounted", "function"])
def test_a_bright_neighbour_changes_no_vote(where, tmp_path):
    """The front-end divides by the batch's peak once that passes 1, which it does on no trial row."""
    text = "m (float[N, 1] x) => (float[N, 2] y) { z = MatMul(x, w)  y = Add(z, b) }"
    file = write_graph(tmp_path / "m.onnx", text, {"w": np.float32([[0, 1]]), "b": np.float32([0, -0.3])})
    front = front_end(tmp_path, "a = ReduceMax(x)  b = Max(a, one)  y = Div(x, b)", shape="1")
    with served(file, output_kind="logits") as bare:
        Plugin(bare.description.version, front_ends=(front,)).save(plugin := tmp_path / "plugin")
        with served(file, output_kind="logits", plugins=[plugin]) as mounted:
            views = {"plugin": bare.using(plugin), "mounted": mounted}
            model = views.get(where) or bare.behind("x", lambda x: x / x.max().clamp(min=1))
            x, noise = torch.tensor([[0.5], [50.0]]), {"sigma": 0.1, "n": 50, "seed": 0}
            alone, beside = (certify(model, rows, n0=10, **noise) for rows in (x[:1], x))
            assert alone.labels[0] == beside.labels[0] == predict(model, x, **noise)[0] == 1
            assert alone.votes[0] == beside.votes[0] and alone.radii[0] > 0.05


@pytest.mark.parametrize("kinds", [["unet"], pytest.param(["dncnn", "dense"], marks=pytest.mark.full)], ids=str)
def test_the_built_in_networks_are_proved_and_so_run_in_batches(kinds):
    sample = seeded(lambda: torch.rand(4, 9, 9, 3))
    modules = [built(kind, Frame(sample), sample, 0.5) for kind in kinds]
    modules += [Affine(sample), Colour(sample, "hwc"), Prompt(sample)]
    assert keeps_rows_apart(FrontEnd.from_module("x", nn.Sequential(*modules), sample).proto(), (9, 9, 3))
