"""Graphs that jump, tie or grow steep, and operators whose geometry is easy to get wrong: no difference is wrong."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import (
    coordinate_moves,
    error_of_coordinates,
    exact_differences,
    function_differences,
    relative_error,
    seeded,
    served,
    stock_outputs,
    write_graph,
)
from torch import nn

from zoracle.client import connect, export
from zoracle.core.probes import InputDirections
from zoracle.core.signs import signs
from zoracle.oracle import serve
from zoracle.oracle.difference import operators
from zoracle.oracle.queries.chunk import Way
from zoracle.protos.errors import ZoracleError

pytestmark = pytest.mark.usefixtures("short_jobs")
PROMISES = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
CONSTANTS = {
    "zero": torch.tensor(0.0),
    "one": torch.tensor(1.0),
    "tiny": torch.tensor(1e-12),
    "small": torch.tensor(1e-2),
    "huge": torch.tensor(1e6),
    "low": torch.tensor(-1e9),
    "across": torch.tensor([1]),
}


def at_peak(h):
    return h == h.amax(1, keepdim=True)


# Each is the nodes from h to z, and the same function in torch.
JUMPS = {
    "tie with the largest": (
        "m = ReduceMax(h, across) e = Equal(h, m) f = Cast<to = 1>(e) z = Mul(h, f)",
        lambda h: h * at_peak(h),
    ),
    "peaks of a heat map": (
        "u = Unsqueeze(h, across) p = MaxPool<kernel_shape = [3], pads = [1, 1]>(u) m = Flatten(p) "
        "e = Equal(h, m) z = Where(e, h, zero)",
        lambda h: h * (h == F.max_pool1d(h[:, None], 3, 1, 1)[:, 0]),
    ),
    "top-1 gate": (
        "p = Softmax(h) m = ReduceMax(p, across) e = GreaterOrEqual(p, m) z = Where(e, p, zero)",
        lambda h: h.softmax(1) * at_peak(h),
    ),
    "over the count of non-zeros": (
        "r = Relu(h) e = Cast<to = 9>(r) f = Cast<to = 1>(e) n = ReduceSum(f, across) c = Max(n, one) z = Div(r, c)",
        lambda h: h.relu() / (h > 0).sum(1, keepdim=True).clamp(min=1),
    ),
    "sign of a ReLU": ("r = Relu(h) s = Sign(r) z = Add(s, h)", lambda h: h.relu().sign() + h),
    "ceiling of a clamp": ("c = Clip(h, zero, one) s = Ceil(c) z = Add(s, h)", lambda h: h.clamp(0, 1).ceil() + h),
    "first of tied zeros": (
        "r = Relu(h) i = ArgMax<axis = 1>(r) g = GatherElements<axis = 1>(h, i) z = Mul(h, g)",
        lambda h: h * h.gather(1, h.relu().argmax(1, keepdim=True)),
    ),
    "root of a ReLU": ("r = Relu(h) z = Sqrt(r)", lambda h: h.relu().sqrt()),
    "logarithm of a ReLU": ("r = Relu(h) s = Add(r, tiny) z = Log(s)", lambda h: (h.relu() + 1e-12).log()),
    "a ReLU over itself": ("r = Relu(h) s = Add(r, tiny) z = Div(r, s)", lambda h: h.relu() / (h.relu() + 1e-12)),
    "a clamp as a step": (
        "r = Relu(h) m = Mul(r, huge) c = Clip(m, zero, one) z = Add(c, h)",
        lambda h: (1e6 * h).clamp(0, 1) + h,
    ),
    "tanh as a step": ("r = Relu(h) m = Mul(r, huge) t = Tanh(m) z = Add(t, h)", lambda h: (1e6 * h.relu()).tanh() + h),
    "moving mask": (
        "m = ReduceMean(h, across) c = Greater(h, m) s = Where(c, h, low) p = Softmax(s) z = Add(p, h)",
        lambda h: h.where(h > h.mean(1, keepdim=True), -1e9).softmax(1) + h,
    ),
    "a clamp to the width": (
        "s = Shape(h) w1 = Gather(s, across) n = Cast<to = 1>(w1) d = Div(h, n) r = Relu(d) q = Sqrt(r) "
        "m = Neg(n) z = Clip(q, m, n)",
        lambda h: (h / 3).relu().sqrt().clamp(-3, 3),
    ),
    "the largest along no axis": ("z = ReduceMax<noop_with_empty_axes = 1>(h)", lambda h: h),
    "an empty slice": ("e = Slice(h, across, across, across) s = Sigmoid(e) z = Concat<axis = 1>(h, s)", lambda h: h),
    "masked NaN": ("c = Greater(h, zero) r = Sqrt(h) z = Where(c, r, zero)", lambda h: h.sqrt().where(h > 0, 0)),
}


@pytest.mark.parametrize("precision", ["auto", "float32", "float16"])
@pytest.mark.parametrize("name", JUMPS)
def test_jumps_and_ties_fall_as_in_float64(name, precision, tmp_path):
    nodes, function = JUMPS[name]
    weights, x = seeded(lambda: ({"w": torch.randn(4, 3) / 2, "b": torch.randn(3) / 2}, torch.randn(256, 4)))
    text = f"g (float[N, 4] x) => (float[N, 3] z) {{ h = Gemm(x, w, b) {nodes} }}"
    file, y = write_graph(tmp_path / "m.onnx", text, weights | CONSTANTS), torch.arange(256) % 3
    moves = signs(range(16), "x", x.numel()).view(-1, *x.shape).double()

    def whole(given):
        return function(given["x"] @ given["w"] + given["b"])

    options = {"tunable": ["w", "b"], "output_kind": "logits", "precision": precision}
    with serve(file, **options) as server, connect(server.address) as model:
        assert model.description.path == "difference"
        promise = PROMISES[str(server.models["m"].chooser.narrow).removeprefix("torch.")]
        for mu in (5e-3, 0.3):
            coordinates = {"w": [*range(12)] * 16, "b": range(3)}
            assert error_of_coordinates(model, whole, weights, x, y, coordinates, mu) < promise
            found = model.differences(x, y, probes=InputDirections("x", range(16)), mu=mu, per_row=True)
            exact = function_differences(whole, weights | {"x": x}, y, [{"x": mu * move} for move in moves])
            assert relative_error(found, exact) < promise


# Each gives a value `o` from the earlier values `a` and `b`, by way of `s` and `t`.
STEPS = {
    "{o} = MatMul({a}, {w})": lambda a, b, w: a @ w,
    "{o} = Add({a}, {b})": lambda a, b, w: a + b,
    "{o} = Sub({a}, {b})": lambda a, b, w: a - b,
    "{o} = Mul({a}, {b})": lambda a, b, w: a * b,
    "{o} = Max({a}, {b})": lambda a, b, w: a.maximum(b),
    "{o} = Relu({a})": lambda a, b, w: a.relu(),
    "{o} = Clip({a}, zero, one)": lambda a, b, w: a.clamp(0, 1),
    "{o} = Sign({a})": lambda a, b, w: a.sign(),
    "{o} = Floor({a})": lambda a, b, w: a.floor(),
    "{s} = Greater({a}, {b}) {o} = Where({s}, {a}, one)": lambda a, b, w: a.where(a > b, 1),
    "{s} = Equal({a}, {b}) {o} = Cast<to = 1>({s})": lambda a, b, w: (a == b).double(),
    "{s} = ReduceMax({a}, across) {t} = Equal({a}, {s}) {o} = Where({t}, {b}, zero)": lambda a, b, w: b * at_peak(a),
    "{s} = ReduceMax({a}, across) {o} = Sub({a}, {s})": lambda a, b, w: a - a.amax(1, keepdim=True),
    "{s} = Relu({a}) {o} = Sqrt({s})": lambda a, b, w: a.relu().sqrt(),
    "{s} = Abs({a}) {t} = Add({s}, small) {o} = Log({t})": lambda a, b, w: (a.abs() + 1e-2).log(),
    "{s} = Relu({b}) {t} = Add({s}, one) {o} = Div({a}, {t})": lambda a, b, w: a / (b.relu() + 1),
}


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_comparisons_ties_clamps_logarithms_and_roots_match_float64(seed, tmp_path):
    draw, length = random.Random(seed), 8
    steps = [(draw.choice([*STEPS]), draw.randint(max(0, n - 1), n), draw.randint(0, n)) for n in range(length)]
    nodes = [
        form.format(o=f"h{n + 1}", a=f"h{a}", b=f"h{b}", s=f"s{n}", t=f"t{n}", w="v")
        for n, (form, a, b) in enumerate(steps)
    ]
    text = f"g (float[N, 5] x) => (float[N, 5] y) {{ h0 = MatMul(x, w) {' '.join(nodes)} y = Add(h{length}, h0) }}"

    def function(given):
        h = [given["x"] @ given["w"]]
        for form, a, b in steps:
            h.append(STEPS[form](h[a], h[b], given["v"]))
        return h[-1] + h[0]

    weights, x = seeded(lambda: ({name: torch.randn(5, 5) / 2 for name in "wv"}, torch.randn(64, 5)), seed)
    file = write_graph(tmp_path / "m.onnx", text, weights | CONSTANTS)
    with served(file, tunable="[wv]", output_kind="logits", precision="float32") as model:
        assert model.description.path == "difference"
        coordinates = {name: range(25) for name in model.description.tunable}
        for mu in (5e-3, 0.3):
            assert error_of_coordinates(model, function, weights, x, torch.arange(64) % 5, coordinates, mu) < 1e-3


def test_a_comparison_that_is_far_from_a_tie_costs_no_plain_pass(tmp_path):
    weights, x = seeded(lambda: ({"w": torch.randn(4, 3)}, torch.randn(64, 4)))
    text = "g (float[N, 4] x) => (float[N, 3] y) { h = MatMul(x, w) c = Greater(h, zero) y = Where(c, h, one) }"
    with serve(write_graph(tmp_path / "m.onnx", text, weights | CONSTANTS), tunable="w") as server:
        with connect(server.address) as model:
            model.differences(x, torch.arange(64) % 3, coordinates={"w": range(12)}, mu=0.3)
        assert server.models["m"].chooser.shares == {Way.FLOAT32: 1}


def test_a_probe_that_moves_an_index_out_of_range_is_an_error_and_the_server_lives(tmp_path):
    weights = {"w": torch.ones(1, 1), "table": torch.eye(3)}
    text = """g (float[N, 1] x) => (float[N, 3] y) {
        h = MatMul(x, w) i = Cast<to = 7>(h) rows = Gather(table, i) y = Flatten(rows) }"""
    x, y = torch.tensor([[0.5], [1.5]]), [0, 1]
    with served(write_graph(tmp_path / "m.onnx", text, weights), tunable="w", output_kind="logits") as model:
        with pytest.raises(ZoracleError):
            model.differences(x, y, coordinates={"w": [0]}, mu=5.0)
        found = model.differences(x, y, coordinates={"w": [0]}, mu=0.5, per_row=True)["w"]
    torch.testing.assert_close(found, torch.tensor([[0.0, 1.0]]))


def stock_differences(file, x, y, moves):
    losses = [F.cross_entropy(torch.tensor(stock_outputs(file, x + u)[0]).double(), y, reduction="none") for u in moves]
    return torch.stack(losses[1:]) - losses[0]


def geometry_error(nodes, sizes, folder, way=Way.FLOAT32):
    """Large probes of inputs of several sizes, against stock ONNX Runtime."""
    text = f"""g (float[N, 2, H, W] x) => (float[N, 2] y) {{
        {nodes} s = Mul(z, z) c = CumSum(s, last) m = GlobalAveragePool(c) y = Flatten(m) }}"""
    file, errors = write_graph(folder / "m.onnx", text, {"last": torch.tensor(3)}), []
    with serve(file, output_kind="logits", path="difference", precision="float32") as server:
        with connect(server.address) as model:
            for size in sizes:
                x, y = seeded(lambda: torch.randn(3, 2, *size)) / 2, torch.arange(3) % 2  # noqa: B023
                moves = [0, *(0.3 * signs(range(4), "x", x.numel()).view(-1, *x.shape))]
                found = model.differences(x, y, probes=InputDirections("x", range(4)), mu=0.3, per_row=True)
                errors.append(relative_error(found, stock_differences(file, x, y, moves)))
        assert server.models["m"].chooser.shares == {way: 1}
    return max(errors)


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape = [3, 2], dilations = [2, 3]",
        "AveragePool<kernel_shape = [3, 2], dilations = [2, 3]",
        "AveragePool<kernel_shape = [2, 1], strides = [4, 4]",
    ],
)
def test_same_pools_agree_with_the_runtime_at_every_size(pool, side, tmp_path):
    nodes = f'z = {pool}, auto_pad = "{side}">(x)'
    assert geometry_error(nodes, [(9, 10), (11, 12), (12, 9), (10, 11)], tmp_path) < 1e-4


RESIZES = [
    *itertools.product(["nearest", "linear", "cubic"], ["half_pixel", "asymmetric", "align_corners"], ["floor"]),
    *itertools.product(["nearest"], ["pytorch_half_pixel"], ["ceil", "round_prefer_floor", "round_prefer_ceil"]),
]


@pytest.mark.parametrize(("mode", "coordinates", "rounding"), RESIZES)
def test_resizes_agree_with_the_runtime_at_every_size(mode, coordinates, rounding, tmp_path):
    attrs = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    nodes = f"k = Constant<value = float[4] {{1, 1, 2, 0.7}}>() z = Resize<{attrs}>(x, , k)"
    assert geometry_error(nodes, [(5, 10), (7, 13)], tmp_path) < 1e-4


def test_rows_of_a_size_that_torch_gets_wrong_take_plain_passes(tmp_path, monkeypatch):
    pool = operators.OPERATORS["MaxPool"]
    monkeypatch.setitem(operators.OPERATORS, "MaxPool", lambda x, **attrs: pool(x, **attrs) * (1 + x.shape[-1] % 2))
    assert geometry_error("z = MaxPool<kernel_shape = [2, 2]>(x)", [(7, 9)], tmp_path, Way.PLAIN) < 1e-4


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 8, 3, padding=1)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(12, 5, 1)

    def forward(self, x):
        fine = self.down(x).relu()
        value, gate = self.middle(F.max_pool2d(fine, 2)).chunk(2, 1)
        coarse = value * gate.sigmoid()
        larger = F.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        return self.head(torch.cat([fine, self.up(coarse), larger], 1)).relu().mean((2, 3))


def swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([2, 2], 8, [2], [2], [4, 4], stochastic_depth_prob=0, num_classes=5)


@pytest.mark.parametrize("build", [UNet, swin])
def test_u_nets_and_swin_take_the_difference_path(build, tmp_path):
    net, x, y = seeded(build).eval(), seeded(lambda: torch.randn(4, 3, 16, 16)), torch.arange(4)
    with served(export(net, x, tmp_path / "m.onnx"), tunable="*", precision="float32") as model:
        assert model.description.path == "difference"
        coordinates = {name: [0, tensor.size - 1] for name, tensor in model.description.tunable.items()}
        for mu in (5e-3, 0.3):
            found = torch.cat([*model.differences(x, y, coordinates=coordinates, mu=mu, per_row=True).values()])
            assert relative_error(found, exact_differences(net, x, y, coordinate_moves(net, coordinates, mu))) < 1e-3
