"""Which way answers a query: the fastest that is exact enough. Speeds are set by the tests, never measured."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import function_differences, relative_error, seeded, served, write_graph

from zoracle.client import MeZO, connect, tune
from zoracle.core.probes import InputBasis, InputCoordinates, InputDirections, WeightDirections
from zoracle.core.query import Query
from zoracle.core.signs import signs
from zoracle.oracle import check, serve
from zoracle.oracle.difference.compiler import compiler
from zoracle.oracle.difference.engine import DifferenceEngine
from zoracle.oracle.hardware import Hardware
from zoracle.oracle.queries import audits, chooser, chunk
from zoracle.oracle.queries.chunk import Way
from zoracle.protos.errors import InvalidArgument


@pytest.fixture(autouse=True)
def speeds(monkeypatch):
    """The seconds that each way takes for an evaluation, on the only clock that the chooser sees."""
    seconds, now, real = Counter({Way.PLAIN: 1, Way.NARROW: 2, Way.FLOAT32: 3}), [0.0], chunk.Chunk._table

    def table(self, part, *others):
        now[0] += seconds[part.way] * self.rows * sum(group.count for group in part.stack)
        return real(self, part, *others)

    def clock():
        now[0] += 1
        return now[0]

    monkeypatch.setattr(chunk.Chunk, "_table", table)
    for module in (audits, chooser, chunk):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(Hardware, "fast_dtype", torch.float32)
    return seconds


class Shifted:
    """A small network that adds `shift` to its hidden layer and takes it off again, which rounds it."""

    def __init__(self, folder, shift=0.0):
        self.weights = seeded(lambda: {"w0": torch.randn(8, 16) / 3, "w1": torch.randn(16, 5) / 4})
        self.x, self.y = seeded(lambda: torch.randn(32, 8), 1), torch.arange(32) % 5
        text = """g (float[N, 8] x) => (float[N, 5] y) {
            h = MatMul(x, w0) up = Add(h, shift) back = Sub(up, shift) r = Tanh(back) y = MatMul(r, w1) }"""
        self.file = write_graph(folder / "m.onnx", text, self.weights | {"shift": torch.tensor(shift)})

    def __call__(self, ask, **options):
        """What `ask` gives for a connection, and the share of its evaluations that each way answered."""
        with serve(self.file, tunable="w*", device="cpu", **options) as server, connect(server.address) as model:
            return ask(model), server.models["m"].chooser.shares

    def exact(self, moves):
        values = self.weights | {"x": self.x}
        return function_differences(lambda v: (v["x"] @ v["w0"]).tanh() @ v["w1"], values, self.y, moves)

    def directions(self, seeds, mu, moved=None):
        moved = moved or self.weights
        return [{n: mu * signs([s], n, v.numel()).view(v.shape).double() for n, v in moved.items()} for s in seeds]


@pytest.mark.parametrize(
    ("mu", "shift", "tolerance", "options", "way"),
    [
        (0.05, 0.0, 0, {}, Way.PLAIN),
        (1e-5, 0.0, 0, {}, Way.FLOAT32),
        (1e-5, 0.0, 0.3, {}, Way.PLAIN),
        (0.02, 6e3, 0, {}, Way.FLOAT32),
        (0.05, 0.0, 0, {"path": "difference"}, Way.FLOAT32),
        (0.05, 0.0, 0, {"precision": "float32"}, Way.FLOAT32),
        (0.05, 0.0, 0, {"deterministic": True}, Way.FLOAT32),
        (0.05, 0.0, 0, {"precision": "bfloat16"}, Way.NARROW),
        (0.05, 0.0, 1e-3, {"precision": "bfloat16"}, Way.FLOAT32),
    ],
)
@pytest.mark.parametrize("probed", ["weights", "input"])
def test_a_fast_way_answers_only_where_it_is_exact_enough(probed, mu, shift, tolerance, options, way, tmp_path):
    net, seeds = Shifted(tmp_path, shift), range(200)
    asked = {"seeds": seeds} if probed == "weights" else {"probes": InputDirections("x", seeds)}
    found, shares = net(
        lambda model: model.differences(net.x, net.y, mu=mu, per_row=True, tolerance=tolerance, **asked), **options
    )
    exact = net.exact(net.directions(seeds, mu, None if probed == "weights" else {"x": net.x}))
    assert relative_error(found, exact) < (tolerance or (2e-2 if way is Way.NARROW else 1e-3))
    assert shares == {way: 1}


@pytest.mark.parametrize("fastest", [Way.PLAIN, Way.NARROW, Way.FLOAT32])
def test_a_long_job_takes_the_fastest_way_and_spends_little_on_checking(fastest, speeds, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "fast_dtype", torch.bfloat16)
    speeds.update({way: 3 for way in speeds if way is not fastest})
    speeds[fastest], net = 1, Shifted(tmp_path)

    def seconds(model, queries):
        began = chooser.time.perf_counter()
        for _ in range(queries):
            model.differences(net.x, net.y, seeds=range(16), mu=0.05, per_row=True)
        return chooser.time.perf_counter() - began

    def while_other_models_get_kernels(model):
        seconds(model, 30)
        return sum(monkeypatch.setitem(compiler().kernels, number, None) or seconds(model, 15) for number in range(10))

    later, _ = net(while_other_models_get_kernels)
    assert later < 1.05 * 150 * 16 * 32


def test_while_16_bits_wait_for_their_audit_plain_passes_answer_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "fast_dtype", torch.bfloat16)
    net, rows, real = Shifted(tmp_path), [], DifferenceEngine.run
    monkeypatch.setattr(DifferenceEngine, "run", lambda *given: rows.append(len(given[1]["x"])) or real(*given))
    _, shares = net(lambda model: [model.differences(net.x, net.y, seeds=range(2), mu=0.05) for _ in range(10)])
    assert shares == {Way.PLAIN: 1} and set(rows) == {1}


def test_a_small_job_is_not_audited(tmp_path, monkeypatch):
    monkeypatch.setattr(audits.NarrowAudits, "audit", None)
    net = Shifted(tmp_path)
    _, shares = net(lambda model: model.differences(net.x, net.y, coordinates={"w0": range(32)}), precision="bfloat16")
    assert shares == {Way.FLOAT32: 1}


def test_no_directions_at_all_need_no_audit(tmp_path):
    net = Shifted(tmp_path)
    query = Query({"x": net.x}, net.y, want_losses=True, probes=WeightDirections([], {}), mu=0.05)
    answer, shares = net(lambda model: model.ask(query))
    assert len(answer.losses) == 32 and shares == {}


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
@pytest.mark.parametrize("curvature", [False, True])
def test_a_curvature_is_held_to_the_tolerance_as_well_as_its_sides(curvature, precision, tmp_path):
    net, seeds, mu = Shifted(tmp_path), range(200), 1e-4
    probes = WeightDirections(seeds, dict.fromkeys(net.weights, 1.0))
    query = Query({"x": net.x}, net.y, probes=probes, mu=mu, central=True, curvature=curvature, tolerance=0.02)
    answer, shares = net(lambda model: model.ask(query), precision=precision)
    exact = sum(net.exact(net.directions(seeds, side)).mean(1) for side in (mu, -mu))
    if curvature:
        assert relative_error(answer.differences.double().sum((1, 2)), exact) < 0.02
    else:
        assert Way.FLOAT32 not in shares


def test_probes_too_small_for_plain_passes_are_handed_over(tmp_path):
    net, basis = Shifted(tmp_path), 1e-4 * seeded(lambda: torch.randn(6, 8))
    found, shares = net(lambda model: model.differences(net.x, net.y, probes=InputBasis("x", basis), mu=0.05))
    exact = net.exact([{"x": 0.05 * vector.double()} for vector in basis]).mean(1)
    assert relative_error(found, exact) < 1e-4 and shares == {Way.FLOAT32: 1}


@pytest.mark.parametrize("large", ["rows", "columns", "columns inside the model"])
def test_rounding_that_the_first_row_and_probe_do_not_meet_is_seen(large, tmp_path):
    weights, small = seeded(lambda: ({"w": torch.randn(8, 5)}, torch.randn(32, 8)))
    far, y = 1e4 * (torch.arange(8) > 3), torch.arange(32) % 5
    x = small + {"rows": 300.0 * (torch.arange(32) > 0)[:, None], "columns": far}.get(large, 0)
    up, down = {"rows": (0 * far, 0 * far), "columns": (0 * far, far)}.get(large, (far, far))
    text = """g (float[N, 8] x) => (float[N, 5] y) {
        a = Add(x, up) b = Sub(a, down) n = LayerNormalization(b, one) y = MatMul(n, w) }"""
    file = write_graph(tmp_path / "m.onnx", text, weights | {"up": up, "down": down, "one": torch.ones(8)})
    with served(file, device="cpu") as model:
        # An earlier audit, on rows that round less, must not vouch for these.
        for rows in (small + down, x) if large == "rows" else (x,):
            found = model.differences(rows, y, probes=InputCoordinates("x", torch.arange(8)), mu=5e-3, per_row=True)
    moves = [{"x": 5e-3 * step} for step in torch.eye(8).double()]
    exact = function_differences(
        lambda v: F.layer_norm(v["x"] + up - down, (8,)) @ v["w"], weights | {"x": x}, y, moves
    )
    assert relative_error(found, exact) < 1e-3


def test_one_audit_serves_a_query_with_a_probe_or_two_in_each_of_many_tensors(tmp_path):
    weights, x = seeded(lambda: ({f"b{n}": torch.randn(4) / 20 for n in range(100)}, torch.randn(8, 4)))
    text = f"g (float[N, 4] x) => (float[N, 4] y) {{ h = Sum(x, {', '.join(weights)}) y = Tanh(h) }}"
    with serve(write_graph(tmp_path / "m.onnx", text, weights), tunable="*", precision="bfloat16") as server:
        with connect(server.address) as model:
            model.differences(x, torch.arange(8) % 4, coordinates={name: [0, 3] for name in weights})
        assert server.models["m"].chooser.shares == {Way.NARROW: 1}


def test_only_the_tensors_that_16_bits_fail_take_float32(tmp_path):
    """The second layer makes two nearly equal halves, and the third subtracts them."""
    w0, w1, tiny, w2, v, x = seeded(lambda: [torch.randn(s) for s in ((8, 8), (8, 4), (8, 4), (4, 3), (8, 8), (16, 8))])
    weights = {"w0": w0, "w1": torch.cat([w1, w1 + tiny / 300], 1), "w2": 100 * torch.cat([w2, -w2]), "v": v / 8}
    text = """g (float[N, 8] x) => (float[N, 3] y) { a = MatMul(x, w0) b = Tanh(a) c = MatMul(b, w1) d = Relu(c)
        e = MatMul(d, w2) f = MatMul(x, v) g = MatMul(f, v3) y = Add(e, g) }"""
    file = write_graph(tmp_path / "m.onnx", text, weights | {"v3": w1[:, :3].contiguous()})
    coordinates, results = {"v": [*range(64)] * 6, "w0": [*range(64)] * 2}, []
    for precision in ("float32", "bfloat16"):
        with serve(file, tunable=["w0", "v"], precision=precision) as server, connect(server.address) as model:
            results.append(model.differences(x, torch.arange(16) % 3, coordinates=coordinates, mu=1e-3))
            shares = server.models["m"].chooser.shares
    assert shares == {Way.NARROW: 0.75, Way.FLOAT32: 0.25}
    assert relative_error(*(torch.cat([*found.values()]).double() for found in results)) < 2e-2


@pytest.mark.parametrize("tolerance", [0, 1e-3])
def test_an_audit_meets_the_column_that_16_bits_fail_though_the_probes_repeat(tolerance, tmp_path):
    """Odd columns go through two nearly equal halves, which are then subtracted."""
    near, tiny, last, x = seeded(lambda: [torch.randn(shape) for shape in ((4, 4), (4, 4), (4, 3), (16, 4))])
    odd = (torch.arange(4) % 2)[:, None]
    weights = {"w0": torch.cat([near, near + tiny / 300], 1) * odd, "w1": 300 * torch.cat([last, -last])}
    weights["w2"] = last * (1 - odd)
    text = """g (float[N, 4] x) => (float[N, 3] y) {
        h = MatMul(x, w0) a = MatMul(h, w1) b = MatMul(x, w2) y = Add(a, b) }"""
    y, columns = torch.arange(16) % 3, torch.arange(256) % 4
    with served(write_graph(tmp_path / "m.onnx", text, weights), precision="bfloat16") as model:
        found = model.differences(x, y, probes=InputCoordinates("x", columns), per_row=True, tolerance=tolerance)
    moves = [{"x": 5e-3 * step} for step in torch.eye(4).double()]
    exact = function_differences(lambda v: v["x"] @ (v["w0"] @ v["w1"] + v["w2"]), weights | {"x": x}, y, moves)
    assert relative_error(found, exact[columns]) < (tolerance or 2e-2)


def test_a_deterministic_oracle_gives_the_same_bits_whatever_it_has_answered_before(net_file, batch, monkeypatch):
    monkeypatch.setattr(Hardware, "fast_dtype", torch.bfloat16)
    answers = []
    for earlier in (0, 3):
        with served(net_file, tunable="*", deterministic=True) as model:
            for _ in range(earlier + 2):
                answers.append(model.differences(*batch, seeds=range(100), mu=0.01, tolerance=0.1))
    assert all(torch.equal(answer, answers[0]) for answer in answers)
    assert "deterministic" in check(net_file, deterministic=True, precision="float16").problems[0]


def test_tune_asks_for_exact_calibration_and_loose_steps(model, batch, monkeypatch):
    asked, real = [], chooser.Chooser.choice
    monkeypatch.setattr(chooser.Chooser, "choice", lambda own, rows: asked.append(rows.plan.query) or real(own, rows))
    data = tuple(torch.cat([part] * 10) for part in batch)
    tune(model, data, method=MeZO(rows=64), budget=20_000)
    assert all(query.curvature for query in asked)
    assert (asked[0].tolerance, asked[-1].tolerance) == (1e-3, 0.05)


@pytest.mark.parametrize("tolerance", [1e-4, 0.6, -1])
def test_a_tolerance_out_of_range_is_refused(tolerance, model, batch):
    with pytest.raises(InvalidArgument, match="tolerance"):
        model.within(tolerance).differences(*batch, seeds=[0])
