"""What zoracle stores opens whole or not at all, and what it prints survives any terminal."""

import io
import json
import random
import sys

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from graphs import LINEAR, normal
from support import served, write_graph

from zoracle.client import Plugin
from zoracle.core.checkpoint import FORMAT_VERSIONS, Checkpoint
from zoracle.core.front_end import FrontEnd
from zoracle.oracle import serve
from zoracle.protos.errors import BadFile

GRAPH = "g (float[N, 6] x) => (float[N, 4] y) { z = MatMul(x, w)  y = Add(z, b) }"
TENSORS = {
    "matrix": torch.arange(1.0, 13).view(3, 4).T,
    "scalar": torch.tensor(7),
    "none": torch.zeros(0, 2),
    "flags": torch.tensor([True, False, True]),
    "half": torch.ones(3, dtype=torch.bfloat16),
}


def stored(kind, path):
    """Write a file of this kind, and give a function that reads all of it."""
    if kind == "plugin":
        Plugin("v1", TENSORS, (FrontEnd("x", b"a graph"),)).save(path)
        return lambda: ((found := Plugin.load(path)).offset, (found.model_version, found.front_ends[0].onnx))
    Checkpoint(TENSORS, {"budget": 1234}, kind).save(path)
    return lambda: ((found := Checkpoint.at(path, kind)).tensors, found.fields)


@pytest.mark.parametrize("kind", ["plugin", *FORMAT_VERSIONS])
def test_a_damaged_file_is_refused_wherever_the_damage_is(kind, tmp_path):
    read = stored(kind, path := tmp_path / "file")
    whole, chance = path.read_bytes(), random.Random(kind)
    torch.testing.assert_close(read()[0], TENSORS, rtol=0, atol=0)
    tenth = len(whole) // 10
    damaged = [whole[:-tenth] + bytes(tenth), whole[:-1], whole.replace(b"checksum", b"checksun")]
    for place in chance.sample(range(len(whole)), 150):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << chance.randrange(8)]) + whole[place + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(BadFile, match="file"):
            read()


def test_a_plugin_is_still_plain_safetensors(tmp_path):
    Plugin("v1", {"w": TENSORS["matrix"]}).save(tmp_path / "plugin")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "plugin")["offset/w"], TENSORS["matrix"])


def test_a_view_keeps_the_offset_that_it_was_given_though_that_goes_on_learning(tmp_path):
    x = torch.tensor(normal(5, 6))
    with served(write_graph(tmp_path / "m.onnx", GRAPH, LINEAR), tunable="*", share_outputs=True) as model:
        offset = model.zero_offset()
        views = []
        for _ in range(3):
            offset["b"].data += 1
            views.append(model.using(Plugin(model.description.version, offset)))
            assert views[-1].plugin_digest
        for step, view in reversed([*enumerate(views, 1)]):
            np.testing.assert_allclose(view.outputs(x), x.numpy() @ LINEAR["w"] + LINEAR["b"] + step, atol=1e-5)
            assert view.plugin.offset["b"].tolist() == [step] * 4


def test_a_result_is_printed_whatever_stdout_can_encode_and_names_stay_as_they_are(zoracle, tmp_path, monkeypatch):
    np.savez(tmp_path / "d.npz", x=normal(3, 6), y=[0, 1, 2])
    with serve(write_graph(tmp_path / "模型_1.onnx", GRAPH, LINEAR)) as server:
        command = "certify", server.address, "--data", tmp_path / "d.npz", "--sigma", 0.5, "--n", 100
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
            assert zoracle(*command, "--out", tmp_path / "first_try")[0] == 0
            assert rb"\u6a21\u578b_1, version" in printed.getvalue()
        assert "first_try" in zoracle(*command, "--baseline", tmp_path / "first_try")[1]
        assert "evaluations left" in zoracle("describe", server.address)[1]
        assert json.loads(zoracle("describe", server.address, "--json")[1])["name"] == "模型_1"
