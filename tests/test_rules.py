"""Every rule, through a real server, against one float64 pass for each probe."""

import copy
import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from rule_cases import CASES
from support import coordinate_moves, exact_differences, relative_error, seeded, write_graph
from torch import nn

from zoracle.client import connect
from zoracle.core.probes import InputDirections
from zoracle.core.signs import signs
from zoracle.oracle import serve
from zoracle.oracle.difference import products
from zoracle.oracle.difference.lowering import LOWERINGS
from zoracle.oracle.difference.rules import RULES
from zoracle.oracle.queries import chooser
from zoracle.oracle.queries.chunk import Way

pytestmark = pytest.mark.usefixtures("short_jobs")
TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
ROWS, CLASSES = 6, 5


class Harness(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        shapes = {"w0": (4, 2, 3, 3), "b0": (4,), **case.weights}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(0.3 * torch.randn(shape)))
        width = self.features(torch.randn(2, 2, 6, 6)).shape[1]
        self.w1 = nn.Parameter(torch.randn(width, CLASSES) / width**0.5)

    def features(self, x):
        weights = {name: getattr(self, name) for name in self.case.weights}
        return self.case.reference(F.conv2d(x, self.w0, self.b0, padding=1), weights | {"x": x}).flatten(1)

    def forward(self, x):
        return self.features(x) @ self.w1

    def write(self, path):
        text = f"""g (float[N, 2, 6, 6] x) => (float[N, {CLASSES}] y) {{
            h = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
            {self.case.nodes}
            flat = Flatten(z)
            y = MatMul(flat, w1)
        }}"""
        return write_graph(path, text, {n: w.detach() for n, w in self.named_parameters()}, self.case.opset)


SEEDS = range(8)


@functools.cache
def harness(name):
    """The network, a batch, and some coordinates of each tensor."""
    net = seeded(lambda: Harness(CASES[name]))
    x, y = seeded(lambda: (torch.randn(ROWS, 2, 6, 6), torch.randint(CLASSES, (ROWS,))), 1)
    weights = dict(net.named_parameters())
    coordinates = seeded(lambda: {n: torch.randperm(w.numel())[: 72 if n == "w0" else 24] for n, w in weights.items()})
    return net, x, y, coordinates


def direction_size(mu):
    """All weights move at once, so a step of 0.5 would leave the range of the model's own floats."""
    return min(mu, 0.05)


@functools.cache
@torch.no_grad()
def exact(name, mu):
    net, x, y, coordinates = harness(name)
    weights, net64, size = dict(net.named_parameters()), copy.deepcopy(net).double(), direction_size(mu)
    directions = [
        {n: size * signs([s], n, w.numel()).view(w.shape).double() for n, w in weights.items()} for s in SEEDS
    ]
    moves = signs(SEEDS, "x", x.numel()).view(-1, *x.shape).double()
    losses = [F.cross_entropy(net64(x.double() + mu * u), y, reduction="none") for u in [0, *moves]]
    return {
        "coordinates": exact_differences(net, x, y, coordinate_moves(net, coordinates, mu)),
        "directions": exact_differences(net, x, y, directions),
        "input": torch.stack(losses[1:]) - losses[0],
    }


def errors(name, folder, mus, **options):
    """The worst relative error, over each tensor's coordinates, seeded directions and probes of the input."""
    (net, x, y, coordinates), found = harness(name), {}
    with serve(net.write(folder / "case.onnx"), tunable="*", **options) as server, connect(server.address) as model:
        asked = functools.partial(model.differences, x, y, per_row=True)
        for mu in mus:
            ours = {
                "coordinates": torch.cat(list(asked(coordinates=coordinates, mu=mu).values())),
                "directions": asked(seeds=SEEDS, mu=direction_size(mu)),
                "input": asked(probes=InputDirections("x", SEEDS), mu=mu),
            }
            found |= {(mu, kind): relative_error(ours[kind], exact(name, mu)[kind]) for kind in ours}
        return found, server.models["case"]


@pytest.fixture
def unaudited(monkeypatch):
    """Have the audit only set the scale, so that it cannot hide a rule's own error behind float32."""
    monkeypatch.setattr(chooser, "_FIRST_CHECK", 0)
    monkeypatch.setattr(chooser, "_NARROW_MARGIN", 1e9)


def test_every_rule_and_lowering_has_a_case():
    used = {op for case in CASES.values() for op in re.findall(r"= (\w+)[<(]", case.nodes)} | set(CASES)
    assert {*RULES, *LOWERINGS} - used == {"Square", "Drift", "Recentre"}  # which normalisations are lowered to


@pytest.mark.parametrize(
    ("name", "carried"),
    [
        # A CPU only emulates float16, slowly, by the same rules as for bfloat16.
        pytest.param(name, carried, marks=[pytest.mark.full] if carried == "float16" and number % 4 else [])
        for number, name in enumerate(CASES)
        for carried in TOLERANCE
    ],
)
def test_rule_matches_float64(name, carried, tmp_path, unaudited, record_property):
    mus = (1e-4, 5e-3, 0.5) if carried == "float32" else (1e-4, 0.5)
    found, model = errors(name, tmp_path, mus, path="difference", precision=carried)
    record_property("error", max(found.values()))
    assert {key: error for key, error in found.items() if not error < TOLERANCE[carried]} == {}
    if CASES[name].jumps:
        assert Way.NARROW not in model.chooser.shares
    else:
        assert model.chooser.shares[Way.FLOAT32 if carried == "float32" else Way.NARROW] > 0.9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_general_path_matches_to_float32_rounding(name, device, tmp_path, record_property):
    found, model = errors(name, tmp_path, (5e-3, 0.5), path="general", device=device)
    assert model.description.device.startswith(device)
    record_property("error", max(error for (mu, _), error in found.items() if mu == 0.5))
    # Rounding a loss of about 1 to 1e-7 is a share of the difference that grows as μ shrinks.
    assert {key: error for key, error in found.items() if not error < 2e-5 / key[0]} == {}


@pytest.mark.parametrize("name", ["BatchNormalization by the batch", pytest.param("Softmax", marks=pytest.mark.full)])
def test_compiled_rules_are_as_exact(name, tmp_path, caplog):
    found, model = errors(name, tmp_path, (1e-4, 0.5), path="difference", precision="float32", compile="always")
    assert max(found.values()) < TOLERANCE["float32"]
    assert model.difference.kernels.compiled_runs > 0
    assert "without torch.compile" not in caplog.text


def test_the_architecture_pages_rule_is_used_and_exact(tmp_path):
    page, defined = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(), {}
    with mock.patch.dict(RULES):
        exec(re.search(r"### A difference rule\n.*?```python\n(.*?)```", page, re.DOTALL)[1], defined)
        RULES["Sin"] = RULES["Sin"]._replace(apply=(used := mock.Mock(wraps=RULES["Sin"].apply)))
        found, _ = errors("Sin", tmp_path, (1e-4, 0.5), path="difference", precision="float32")
    assert used.called and max(found.values()) < 1e-5


@pytest.mark.parametrize("channels", [(3, 16), (16, 16), (5, 2)])
def test_folding_pixels_into_channels_changes_nothing(channels):
    x, weight = seeded(lambda: (torch.randn(3, channels[0], 5, 8), torch.randn(*channels[::-1], 3, 3)))
    assert products.can_fold(x, weight, pads=(1, 1, 1, 1))
    assert not products.can_fold(x, weight, pads=(1, 1, 1, 1), strides=(2, 2))
    stacked = torch.vmap(products.folded_convolve, (0, None))(torch.stack([x, -x]), weight)
    torch.testing.assert_close(stacked[0], F.conv2d(x, weight, padding=1), atol=1e-4, rtol=1e-5)
