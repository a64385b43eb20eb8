"""What the engine does to save time changes no answer: shared stacks, reused memory and rewrites."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import error_of_coordinates, seeded, served, write_graph

from zoracle.client import connect
from zoracle.oracle import hardware, serve
from zoracle.oracle.difference.passes import Float64Pass
from zoracle.oracle.difference.running import Runner
from zoracle.oracle.engine import Group, stacks


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 12)), max_size=8))
def test_stacks_hold_every_probe_once_and_in_order_and_are_never_too_large(sizes):
    groups = [Group((str(number),), count, torch.arange(count)) for number, (count, _) in enumerate(sizes)]
    found = list(stacks(groups, lambda group: sizes[int(group.names[0])][1]))
    flat = [(part.names, index) for stack in found for part in stack for index in part.coordinates.tolist()]
    assert flat == [(group.names, index) for group in groups for index in range(group.count)]
    assert all(sum(p.count for p in stack) <= sizes[int(part.names[0])][1] for stack in found for part in stack)


OPERATORS = {
    "Add({a}, {b})": lambda a, b, w, v: a + b,
    "Sub({a}, {b})": lambda a, b, w, v: a - b,
    "Mul({a}, {b})": lambda a, b, w, v: a * b,
    "Add({a}, {v})": lambda a, b, w, v: a + v,
    "Sub({v}, {a})": lambda a, b, w, v: v - a,
    "Mul({v}, {a})": lambda a, b, w, v: v * a,
    "MatMul({a}, {w})": lambda a, b, w, v: a @ w,
    "Relu({a})": lambda a, b, w, v: a.relu(),
    "Tanh({a})": lambda a, b, w, v: a.tanh(),
    "Flatten({a})": lambda a, b, w, v: a,
    "LayerNormalization({a}, {v})": lambda a, b, w, v: F.layer_norm(a, (6,)) * v,
}


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_that_reuse_values_and_weights_match_float64(seed, tmp_path, monkeypatch):
    """Rules overwrite changes that nothing else needs, and probes of different tensors part and join on their way."""
    draw, forms = random.Random(seed), [*OPERATORS]
    steps = [
        (draw.choice(forms), draw.randrange(max(0, n - 2), n + 1), draw.randrange(n + 1), draw.randrange(3))
        for n in range(14)
    ]
    nodes = [
        f"h{n + 1} = " + f.format(a=f"h{a}", b=f"h{b}", w=f"w{k}", v=f"v{k}") for n, (f, a, b, k) in enumerate(steps)
    ]
    last = [draw.randrange(14) for _ in range(2)]
    text = f"""g (float[N, 6] x) => (float[N, 6] y) {{
        h0 = MatMul(x, w0) {" ".join(nodes)} y = Sum(h14, h{last[0]}, h{last[1]}) }}"""

    def function(given):
        h = [given["x"] @ given["w0"]]
        for form, a, b, k in steps:
            h.append(OPERATORS[form](h[a], h[b], given[f"w{k}"], given[f"v{k}"]))
        return h[14] + h[last[0]] + h[last[1]]

    shapes = {f"{kind}{k}": shape for kind, shape in (("w", (6, 6)), ("v", (6,))) for k in range(3)}
    weights, x = seeded(lambda: ({n: 0.4 * torch.randn(s) for n, s in shapes.items()}, torch.randn(7, 6)), seed)
    monkeypatch.setattr(hardware, "_CPU_VALUES", 42 * draw.choice([1, 3, 8, 100]))
    options = {"tunable": "*", "output_kind": "logits", "path": "difference", "precision": "float32"}
    with served(write_graph(tmp_path / "m.onnx", text, weights), **options) as model:
        names = draw.sample([*model.description.tunable], len(model.description.tunable))
        coordinates = {name: draw.sample(range(weights[name].numel()), draw.randint(1, 6)) for name in names}
        assert error_of_coordinates(model, function, weights, x, torch.arange(7) % 6, coordinates) < 1e-3


def test_probes_of_different_tensors_share_their_later_products(tmp_path, monkeypatch):
    weights, x = seeded(lambda: ({f"w{n}": torch.randn(5, 5) / 2 for n in range(8)}, torch.randn(3, 5)))
    nodes = " ".join(f"m{n} = MatMul(v{n}, w{n}) v{n + 1} = Tanh(m{n})" for n in range(8))
    file = write_graph(tmp_path / "m.onnx", f"g (float[N, 5] v0) => (float[N, 5] v8) {{ {nodes} }}", weights)
    sizes, run = [], Runner.run

    def counted(runner, segment, changes, *others):
        sizes.append(len(changes[0].d))
        return run(runner, segment, changes, *others)

    monkeypatch.setattr(Runner, "run", counted)
    with served(file, tunable="*", output_kind="logits", precision="float32") as model:
        model.differences(x, [0, 1, 2], coordinates={name: [7] for name in weights})
    # Each is alone in its own layer and, still pinned, in the next. Apart, they would take 36 runs.
    assert Counter(sizes) == Counter([1] * (8 + 7) + [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize(
    ("token", "also_pooled", "cut"), [(0, False, True), (-1, False, True), (1, False, False), (0, True, False)]
)
def test_only_the_token_that_is_read_goes_through_the_last_layers(token, also_pooled, cut, tmp_path):
    text = f"""g (float[N, T, 6] x) => (float[N, 6] y) {{
        h = MatMul(x, w0)
        mixed = Softmax<axis = 1>(h)
        sum = Add(mixed, h)
        norm = LayerNormalization(sum, v)
        wide = MatMul(norm, w1)
        gated = Gelu(wide)
        out = Add(gated, sum)
        token = Constant<value_int = {token}>()
        one = Gather<axis = 1>(out, token)
        axes = Constant<value_ints = [1]>()
        mean = ReduceMean<keepdims = 0>({"out" if also_pooled else "h"}, axes)
        y = Add(one, mean)
    }}"""

    def function(given):
        h = given["x"] @ given["w0"]
        total = h.softmax(1) + h
        out = F.gelu(F.layer_norm(total, (6,)) * given["v"] @ given["w1"]) + total
        return out[:, token] + (out if also_pooled else h).mean(1)

    weights = seeded(lambda: {"w0": torch.randn(6, 6), "w1": torch.randn(6, 6), "v": torch.randn(6)})
    file = write_graph(tmp_path / "m.onnx", text, weights)
    with serve(file, tunable="*", precision="float32") as server, connect(server.address) as model:
        assert any(node.op == "Slice" for node in server.models["m"].difference.program.nodes) == cut
        for tokens in (2, 9):
            x, coordinates = seeded(lambda: torch.randn(4, tokens, 6)), {name: range(6) for name in weights}  # noqa: B023
            assert error_of_coordinates(model, function, weights, x, torch.arange(4), coordinates) < 1e-4


MASK = torch.tensor([False, True, True, False, True, True])


@pytest.mark.parametrize(
    ("nodes", "function", "k"),
    [
        ("z = Where(mask, h, k)", lambda h, k: h.where(MASK, k), -20.0),
        ("z = Sigmoid(h)", lambda h, k: h.sigmoid(), 0.0),
        ("z = Tanh(h)", lambda h, k: h.tanh(), 0.0),
        ("z = Softmax(h)", lambda h, k: h.softmax(1), 0.0),
        ("m = Where(mask, zero, k) s = Add(h, m) z = Relu(s)", lambda h, k: (h + k.where(~MASK, 0)).relu(), -torch.inf),
        (
            "m = Where(mask, zero, k) s = Add(h, m) z = Clip(s, zero, one)",
            lambda h, k: (h + k.where(~MASK, 0)).clamp(0, 1),
            3.4e38,
        ),
    ],
    ids=["mask", "sigmoid", "tanh", "softmax", "relu", "clip"],
)
def test_masks_and_an_outlying_row_cost_no_digits(nodes, function, k, tmp_path, monkeypatch):
    weights, x = seeded(lambda: ({"w": torch.randn(4, 6)}, torch.randn(9, 4)))
    constants = {"k": torch.tensor(k), "zero": torch.tensor(0.0), "one": torch.tensor(1.0), "mask": MASK}
    text, x[0, 0] = f"g (float[N, 4] x) => (float[N, 6] y) {{ h = MatMul(x, w) {nodes} y = Neg(z) }}", -1e7 * (not k)
    monkeypatch.setattr(Float64Pass, "probed", None)
    with served(write_graph(tmp_path / "m.onnx", text, weights | constants), tunable="w", precision="float32") as model:
        given = lambda v: -function(v["x"] @ v["w"], constants["k"].double())  # noqa: E731
        assert error_of_coordinates(model, given, weights, x, torch.arange(9) % 6, {"w": range(24)}, 1e-5) < 1e-4
