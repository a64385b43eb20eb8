"""What the tests share: small models, and references that use none of zoracle's code."""

import contextlib
import copy
import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

from zoracle.client import connect
from zoracle.oracle import serve

ZORACLE = str(Path(sys.executable).with_name("zoracle"))
# Settings for a test that needs the same bits twice, and for one that must meet 16 bits whatever the processor.
DETERMINISTIC = {"deterministic": True}
SIXTEEN_BITS = {"precision": "bfloat16"}


def seeded(build, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build()


def small_cnn(seed=0):
    def build():
        layers = [nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 3), nn.Tanh()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 10)).eval()

    return seeded(build, seed)


def write_graph(path, text, weights=(), opset=20):
    """A model from ONNX's text syntax, with `weights` as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]>\n{text}')
    for name, value in dict(weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path


@contextlib.contextmanager
def served(source, **options):
    """A connection to a real server of its own."""
    with serve(source, **options) as server, connect(server.address) as model:
        yield model


def stock_outputs(path, x):
    """What stock ONNX Runtime gives for a batch, or for a dict of them."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = x if isinstance(x, dict) else {session.get_inputs()[0].name: x}
    return session.run(None, {name: np.asarray(value) for name, value in feeds.items()})


@torch.no_grad()
def exact_differences(net, x, y, moves, loss=F.cross_entropy):
    """[probes, rows] in float64, by one whole pass for each move, which is a dict of what to add to parameters."""
    net, x = copy.deepcopy(net).double(), x.double() if x.is_floating_point() else x
    weights = dict(net.named_parameters())

    def losses(move):
        moved = {name: weights[name] + delta for name, delta in move.items()}
        return loss(torch.func.functional_call(net, moved, x), y, reduction="none")

    base = losses({})
    return torch.stack([losses(move) - base for move in moves])


def function_differences(function, values, y, moves):
    """[probes, rows], by one float64 pass of a function of named `values` for each move of some of them."""
    values = {name: value.double() for name, value in values.items()}
    losses = [
        F.cross_entropy(function({n: v + move.get(n, 0) for n, v in values.items()}), y, reduction="none")
        for move in [{}, *moves]
    ]
    return torch.stack(losses[1:]) - losses[0]


def error_of_coordinates(model, function, weights, x, y, coordinates, mu=0.05):
    """The oracle's error against `function`, which takes the weights and "x" by name."""
    found = model.differences(x, y, coordinates=coordinates, mu=mu, per_row=True)
    moves = [
        {name: mu * F.one_hot(torch.tensor(index), weights[name].numel()).view(weights[name].shape).double()}
        for name, indices in coordinates.items()
        for index in indices
    ]
    return relative_error(torch.cat(list(found.values())), function_differences(function, weights | {"x": x}, y, moves))


def coordinate_moves(net, coordinates, mu):
    for name, indices in coordinates.items():
        shape = net.get_parameter(name).shape
        for index in torch.as_tensor(indices).tolist():
            yield {name: mu * F.one_hot(torch.tensor(index), shape.numel()).double().view(shape)}


def relative_error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def example(name, *arguments):
    """Run a script of examples/ in this process, and give its globals."""
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), torch.random.fork_rng([]):
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")


def run_zoracle(*arguments, **options):
    return subprocess.run([ZORACLE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


@contextlib.contextmanager
def serve_process(*arguments, **options):
    """`zoracle serve` as a process of its own, and its address."""
    command = [ZORACLE, "serve", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process, json.loads(process.stdout.readline())["address"]
        finally:
            process.kill()
