"""A baked file must be valid, keep its inputs and outputs, and score in stock ONNX Runtime as the oracle did."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from graphs import EXPORTS, LINEAR, linear, normal, rows_for, stock_losses
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from support import seeded, served, stock_outputs, write_graph
from torch import nn

from zoracle.client import Plugin, export
from zoracle.core.front_end import FrontEnd
from zoracle.oracle import apply, check
from zoracle.protos.errors import BadFile, InvalidArgument, VersionMismatch


def front_end(name, gain, shift, opset=20):
    text = f"""<ir_version: 9, opset_import: ["" : {opset}]> f (float[] x) => (float[] y)
        <float gain = {{{gain}}}, float shift = {{{shift}}}> {{ m = Mul(x, gain)\n y = Add(m, shift) }}"""
    return FrontEnd(name, onnx.parser.parse_model(text).SerializeToString())


def plugin_for(description, size=0.2, fronts=True):
    offset = {name: size * torch.tensor(normal(*tensor.shape, seed=5)) for name, tensor in description.tunable.items()}
    first = description.inputs[0]
    # Two that do not commute, to show their order.
    both = front_end(first.name, 0.5, 0.1), front_end(first.name, 1.5, -0.3)
    return Plugin(description.version, offset, both if fronts and first.dtype.startswith("float") else ())


def baked_and_served(path, size=0.2, fronts=True, **options):
    with served(path, **options) as model:
        plugin, (x, y) = plugin_for(model.description, size, fronts), rows_for(model.description, 12)
        losses = model.using(plugin).loss(x, y).double()
        assert not torch.allclose(losses, model.loss(x, y).double(), rtol=0, atol=1e-5)
    apply(path, plugin, out := path.with_name("baked.onnx"), **options)
    onnx.checker.check_model(out)
    return out, x, y, losses


def interface(path):
    graph = onnx.load(path).graph
    return [
        (info.name, info.type.WhichOneof("value"), info.type.tensor_type.elem_type)
        for info in (*graph.input, *graph.output)
    ]


@pytest.mark.parametrize("name", EXPORTS)
def test_offsets_and_front_ends(name, tmp_path):
    source = EXPORTS[name]
    out, x, y, losses = baked_and_served(path := source.write(tmp_path / "m.onnx"), tunable="*")
    assert interface(out) == interface(path)
    rows = 1 if name.startswith("bare squeeze") else source.rows
    torch.testing.assert_close(stock_losses(out, x, y, source.gives, rows), losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["opset 7", "softmax", "log-softmax", "softmax, spelt out", "[N,C,1,1] softmax"])
@pytest.mark.parametrize("fronts", [True, False])
def test_preprocessing_and_classes(name, fronts, tmp_path):
    source, options = EXPORTS[name], {"scale": 2, "mean": 0.5, "std": 1.5, "classes": [3, 1, 0], "tunable": "*"}
    out, x, y, losses = baked_and_served(path := source.write(tmp_path / "m.onnx"), fronts=fronts, **options)
    assert interface(out) == interface(path)
    torch.testing.assert_close(stock_losses(out, x, y, source.gives, source.rows), losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"classes": [2, 0]}])
def test_a_forest_with_a_zipmap(options, tmp_path):
    table = np.random.default_rng(0).random((60, 6), np.float32)
    forest = RandomForestClassifier(4, random_state=0).fit(table, table[:, :3].argmax(1))
    onnx.save(to_onnx(forest, table[:1], target_opset=12), path := tmp_path / "m.onnx")
    out, x, y, losses = baked_and_served(path, **options)
    assert options or interface(out) == interface(path)
    torch.testing.assert_close(stock_losses(out, x, y, "probabilities"), losses, atol=1e-4, rtol=1e-4)


def test_fp16_keeps_its_types_and_an_offset_below_its_rounding(tmp_path):
    weights = {"w": np.full((64, 2), [1, -1], np.float16), "b": np.array([-64, 64], np.float16)}
    path = write_graph(tmp_path / "m.onnx", "g (float16[N,64] x) => (float16[N,2] y) { y = Gemm(x, w, b) }", weights)
    version = check(path).models[0].description.version
    apply(path, Plugin(version, {"w": torch.full((64, 2), 1e-4)}), out := tmp_path / "baked.onnx")
    onnx.checker.check_model(out, full_check=True)
    assert interface(out) == interface(path)
    np.testing.assert_allclose(stock_outputs(out, np.ones((1, 64), np.float16))[0], 64e-4, rtol=1e-2)


def test_a_baked_file_can_be_tuned_and_baked_again(tmp_path):
    once, *_ = baked_and_served(linear(tmp_path / "m.onnx"), tunable="*", mean=0.5)
    twice, x, y, losses = baked_and_served(once.rename(tmp_path / "once.onnx"), tunable="*", mean=0.5)
    torch.testing.assert_close(stock_losses(twice, x, y), losses, atol=1e-4, rtol=1e-4)


def test_batch_statistics_are_frozen_from_data(tmp_path):
    def build():
        layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 4), nn.BatchNorm1d(4)
        return nn.Sequential(*layers)

    net, x, y = seeded(build), torch.tensor(normal(64, 2, 4, 4)), torch.arange(64) % 4
    path, out = export(net, x, tmp_path / "m.onnx", batch_statistics=True), tmp_path / "baked.onnx"
    with served(path, tunable="*", mean=0.5) as model:
        torch.testing.assert_close(model.loss(x, y), F.cross_entropy(copy.deepcopy(net)(x - 0.5), y, reduction="none"))
        plugin = plugin_for(model.description)
        losses = model.using(plugin).loss(x, y).double()
    with pytest.raises(InvalidArgument, match="--data"):
        apply(path, plugin, out, mean=0.5)
    apply(path, plugin, out, mean=0.5, batches=lambda description: [{description.inputs[0].name: x}])
    onnx.checker.check_model(out, full_check=True)
    torch.testing.assert_close(stock_losses(out, x, y, rows=1), losses, atol=1e-4, rtol=1e-4)


def test_a_plugin_that_does_not_fit_writes_nothing(tmp_path):
    path, out = linear(tmp_path / "m.onnx"), tmp_path / "baked.onnx"
    version, b = check(path).models[0].description.version, torch.tensor(LINEAR["b"])
    for plugin, options, error, cause in (
        (Plugin("0" * 32), {}, VersionMismatch, "made for model version"),
        (Plugin(version), {"mean": 0.5}, VersionMismatch, "other settings"),
        (Plugin(version, {"b": b}), {"tunable": "w"}, BadFile, "not a tunable weight"),
        (Plugin(version, {"b": b[:3]}), {}, BadFile, "fits no weight"),
        (Plugin(version, {"b": b / 0}), {}, BadFile, "infinity"),
        (Plugin(version, front_ends=(front_end("other", 1, 0),)), {}, BadFile, "'other'"),
    ):
        with pytest.raises(error, match=cause):
            apply(path, plugin, out, **options)
        assert not out.exists()
