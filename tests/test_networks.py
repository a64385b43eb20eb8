"""Whole networks, fresh and trained, exported and served, against one float64 pass for each probe."""

import functools
import os

import pytest
import torch
import torch.nn.functional as F
from support import coordinate_moves, exact_differences, relative_error, seeded, serve_process, write_graph
from torch import nn

from zoracle.bench.demos import digits
from zoracle.bench.networks import ResNet
from zoracle.client import connect, export
from zoracle.oracle import check, serve
from zoracle.oracle.queries import chooser
from zoracle.oracle.queries.chunk import Way

pytestmark = pytest.mark.usefixtures("short_jobs")
TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}


class Mobile(nn.Module):
    """An inverted residual with squeeze-and-excitation, and a branch that is concatenated."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.Hardswish())
        self.wide = nn.Sequential(nn.Conv2d(8, 16, 1), nn.ReLU6(), nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.SiLU())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.narrow = nn.Sequential(nn.Conv2d(16, 8, 1, groups=2), nn.GroupNorm(2, 8))
        self.head = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Dropout(), nn.Linear(256, 10))

    def forward(self, x):
        x = self.stem(x)
        wide = self.wide(x)
        return self.head(torch.cat([x + self.narrow(wide * self.gate(wide)), F.avg_pool2d(x, 3, 1, 1)], 1))


class Transformer(nn.Module):
    """Tokens in, padding masked, and the embedding tied to the head."""

    def __init__(self):
        super().__init__()
        self.embedding, self.places = nn.Embedding(17, 16), nn.Parameter(torch.randn(16, 16))
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.places
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, (tokens > 0)[:, None, None]).transpose(1, 2).flatten(2)
        return (self.norm(x + self.mlp(x)).mean(1) @ self.embedding.weight.T)[:, :10]


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


NETWORKS = {"resnet": lambda: ResNet(8), "mobile": Mobile, "mlp": mlp, "transformer": Transformer}


@functools.cache
def network(name, trained, folder):
    """The network, in the mode that it is served in; its file; a batch; and 256 or more coordinates."""
    (x, y), _ = digits()
    x = (x.flatten(1)[:, 2::4] * 16).long() if name == "transformer" else x.expand(-1, 3, -1, -1)
    net = seeded(NETWORKS[name])

    def train():
        optimiser = torch.optim.Adam(net.parameters(), 0.01)
        for rows in torch.randint(len(x), (80 * trained, 32)):
            optimiser.zero_grad()
            F.cross_entropy(net(x[rows]), y[rows]).backward()
            optimiser.step()

    seeded(train)
    net.train(name == "resnet")
    file = export(net, x, folder / f"{name}{trained}.onnx", batch_statistics=net.training)
    weights = dict(net.named_parameters())
    each = next(n for n in range(1, 257) if sum(min(n, w.numel()) for w in weights.values()) >= 256)
    coordinates = seeded(lambda: {n: torch.randperm(w.numel())[:each] for n, w in weights.items()})
    return net, file, x[:12], y[:12], coordinates


@functools.cache
def exact(name, trained, folder, mu):
    net, _, x, y, coordinates = network(name, trained, folder)
    return exact_differences(net, x, y, coordinate_moves(net, coordinates, mu)).mean(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("networks")


def asked(model, x, y, coordinates, mu):
    return torch.cat(list(model.differences(x, y, coordinates=coordinates, mu=mu).values()))


@pytest.mark.parametrize("way", [*TOLERANCE, "general"])
@pytest.mark.parametrize(
    ("trained", "device"),
    [
        pytest.param(False, "cpu", id="fresh-cpu", marks=pytest.mark.full),
        pytest.param(True, "cpu", id="trained-cpu"),
        pytest.param(False, "cuda", id="fresh-cuda", marks=pytest.mark.gpu),
        pytest.param(True, "cuda", id="trained-cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_float64(name, trained, way, device, folder, record_property):
    _, file, x, y, coordinates = network(name, trained, folder)
    options = {"path": "general"} if way == "general" else {"path": "difference", "precision": way}
    with serve(file, tunable="*", device=device, **options) as server, connect(server.address) as model:
        assert model.description.independent_rows == (name != "resnet")
        for mu in (5e-3, 0.5) if way == "general" else (1e-4, 5e-3, 0.5):
            error = relative_error(asked(model, x, y, coordinates, mu), exact(name, trained, folder, mu))
            record_property("error", error)
            assert error < TOLERANCE.get(way, 5e-5 / mu)
        if way.endswith("16"):
            assert next(iter(server.models.values())).chooser.shares[Way.NARROW] > 0.5


def test_little_memory_changes_neither_answers_nor_charge(folder):
    _, file, x, y, coordinates = network("mobile", True, folder)
    x, y = x.repeat(4, 1, 1, 1), y.repeat(4)
    with serve(file, tunable="*", memory="1MiB", precision="float32") as server, connect(server.address) as model:
        some = {name: indices[:2] for name, indices in coordinates.items()}
        found = asked(model, x, y, some, 5e-3)
        assert server.spent == len(x) * len(found)
    first = torch.cat([torch.arange(len(indices)) < 2 for indices in coordinates.values()])
    assert relative_error(found, exact("mobile", True, folder, 5e-3)[first]) < 1e-4


def chain(path, *matrices):
    nodes = " ".join(f"m{n} = MatMul(v{n}, w{n}) v{n + 1} = LeakyRelu<alpha = 0.5>(m{n})" for n in range(len(matrices)))
    text = f"g (float[N, {len(matrices[0])}] v0) => (float[N, {matrices[-1].shape[1]}] v{len(matrices)}) {{ {nodes} }}"
    return write_graph(path, text, {f"w{n}": matrix for n, matrix in enumerate(matrices)})


@pytest.fixture
def audited_at_once(monkeypatch):
    monkeypatch.setattr(chooser, "_FIRST_CHECK", 0)


@pytest.mark.parametrize("scale", [1e-7, 1e9])
def test_float16_is_scaled_into_its_range(scale, tmp_path, audited_at_once):
    w0, w1, w2, x = seeded(lambda: [torch.randn(shape) for shape in ((8, 8), (8, 8), (8, 3), (16, 8))])
    file = chain(tmp_path / "m.onnx", w0 / scale, w1 / 3, w2 / 3)
    with serve(file, tunable="w0", precision="float16") as server, connect(server.address) as model:
        found = asked(model, x * scale, torch.arange(16) % 3, {"w0": range(64)}, 1e-2 / scale)
        assert server.models["m"].chooser.shares == {Way.NARROW: 1}
    with serve(file, tunable="w0", precision="float32") as server, connect(server.address) as model:
        assert (
            relative_error(found, asked(model, x * scale, torch.arange(16) % 3, {"w0": range(64)}, 1e-2 / scale)) < 5e-3
        )


def test_an_overflow_after_the_audit_is_repeated_in_float32(tmp_path, audited_at_once):
    w0, w1, w2, x = seeded(lambda: [torch.randn(shape) for shape in ((8, 8), (8, 8), (8, 3), (16, 8))])
    file, y, results = chain(tmp_path / "m.onnx", w0, w1, w2), torch.arange(16) % 3, []
    for precision in ("float32", "float16"):
        with serve(file, tunable="w*", precision=precision) as server, connect(server.address) as model:
            asked(model, x, y, {"w0": range(64)}, 1e-3)
            server.models["m"].chooser.answered.clear()
            results.append(asked(model.at({"w1": 1e4 * w1}), x, y, {"w0": range(64)}, 1e-3))
            assert server.models["m"].chooser.shares == {Way.FLOAT32: 1}
    torch.testing.assert_close(*results)


def test_a_model_that_16_bits_fail_is_carried_in_float32(tmp_path, audited_at_once):
    """Its second layer makes two nearly equal halves, and its third subtracts them."""
    w0, w1, tiny, w2, x = seeded(lambda: [torch.randn(shape) for shape in ((8, 8), (8, 4), (8, 4), (4, 3), (16, 8))])
    file = chain(tmp_path / "m.onnx", w0, torch.cat([w1, w1 + tiny / 300], 1), torch.cat([w2, -w2]) * 30)
    results = []
    for precision in ("float32", "bfloat16"):
        with serve(file, tunable="w0", precision=precision) as server, connect(server.address) as model:
            results.append(asked(model, x, torch.arange(16) % 3, {"w0": range(64)}, 1e-3))
            assert server.models["m"].chooser.shares == {Way.FLOAT32: 1}
    torch.testing.assert_close(*results)


def test_a_machine_without_a_compiler_still_answers(folder, tmp_path):
    _, file, x, y, coordinates = network("resnet", True, folder)
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    arguments = file, "--tunable", "*", "--compile", "always", "--precision", "float32", "--device", "cpu"
    with (
        (tmp_path / "log").open("w") as log,
        serve_process(*arguments, env=environment, stderr=log) as (_, address),
        connect(address) as model,
    ):
        for _ in range(2):
            assert relative_error(asked(model, x, y, coordinates, 5e-3), exact("resnet", True, folder, 5e-3)) < 1e-3
    assert (tmp_path / "log").read_text().count("running without torch.compile") == 1


def test_an_operator_that_torch_lacks_takes_the_general_path(tmp_path):
    weight, x = seeded(lambda: (torch.randn(3, 2, 1, 1), torch.randn(5, 2, 1, 1)))
    text = (
        "g (float[N, 2, 1, 1] x) => (float[N, 3] y) { c = Conv(x, w) n = LRN<size = 3, alpha = 2.0>(c) y = Flatten(n) }"
    )
    file, y = write_graph(tmp_path / "m.onnx", text, {"w": weight}), torch.arange(5) % 3
    (report,) = check(file, tunable="w").models
    assert report.description.path == "general" and "LRN" in " ".join(report.notes)
    assert "LRN" in check(file, path="difference").problems[0]

    net = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.LocalResponseNorm(3, 2.0), nn.Flatten())
    net[0].weight.data = weight
    with serve(file, tunable="w") as server, connect(server.address) as model:
        found = asked(model, x, y, {"w": range(6)}, 0.1)
    assert (
        relative_error(found, exact_differences(net, x, y, coordinate_moves(net, {"0.weight": range(6)}, 0.1)).mean(1))
        < 1e-4
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_cuda_without_a_gpu_is_an_error(net_file):
    (problem,) = check(net_file, device="cuda").problems
    assert "cuda" in problem and "0 GPUs" in problem
    assert check(net_file).models[0].description.device == "cpu"


def both_paths(folder, nodes, **weights):
    """The served model's description and differences by default, and those of the general path."""
    w0, x = seeded(lambda: (torch.randn(4, 6), torch.randn(16, 4)))
    text = f"g (float[N, 4] x) => (float[N, 6] y) {{ h = MatMul(x, w0) {nodes} y = Add(z, h) }}"
    file, results = write_graph(folder / "m.onnx", text, {"w0": w0, **weights}), []
    for path in ("general", "auto"):
        with serve(file, tunable="*", path=path) as server, connect(server.address) as model:
            results.append(asked(model, x, torch.arange(16) % 6, {"w0": range(24)}, 0.3))
    return model.description, results[1], results[0].double()


@pytest.mark.parametrize(
    ("nodes", "constant"),
    [
        ("s = Add(h, k) z = Softmax(s)", -3.4e38),
        ("m = Mul(h, k) e = Exp(m) s = Add(e, k) z = Reciprocal(s)", 100.0),
    ],
    ids=["all masked", "through infinity"],
)
def test_masks_and_infinities_give_what_real_passes_give(nodes, constant, tmp_path):
    about, found, passes = both_paths(tmp_path, nodes, k=torch.tensor(constant), a=torch.tensor([1]))
    assert about.path == "difference" and relative_error(found, passes) < 1e-4


def test_rows_that_only_an_offset_would_mix_count_as_mixed(tmp_path):
    about, _, _ = both_paths(
        tmp_path, "m = ReduceMean(h, a) z = Mul(m, gate)", gate=torch.zeros(6), a=torch.tensor([0])
    )
    assert not about.independent_rows
