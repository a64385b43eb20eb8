"""Small ONNX files in the shapes that exporters give them, and a reference loss from stock ONNX Runtime."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import torch
from scipy.special import log_softmax
from support import stock_outputs, write_graph


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


LINEAR = {"w": normal(6, 4), "b": normal(4)}
CONV = {"k": normal(4, 2, 3, 3), "w": normal(16, 4) / 4}


def linear(path, ending="y = Identity(z)", rows="N", opset=20, weights=LINEAR):
    """Six features to four scores `z`, and then `ending`."""
    text = f"g (float[{rows},6] x) => (float[{rows},?] y) {{ z = Gemm(x, w, b)\n {ending} }}"
    return write_graph(path, text, weights, opset)


@dataclass(frozen=True)
class Export:
    """`rows` is any batch size that the file insists on, and `gives` what its output holds."""

    text: str
    weights: dict = field(default_factory=lambda: LINEAR)
    rows: int | None = None
    gives: str = "logits"
    opset: int = 20
    path: str = "difference"
    freed: bool = True

    def write(self, path):
        return write_graph(path, self.text, self.weights, self.opset)


def log_probabilities(path, x, gives="logits", rows=None):
    """[rows, classes] in float64, from the file as it is, run at the batch size that it insists on."""
    x = x if isinstance(x, dict) else {onnx.load(path).graph.input[0].name: x}
    total = len(next(iter(x.values())))
    size, parts = rows or total, []
    for start in range(0, total, size):
        taken = np.arange(start, start + size) % total
        output = stock_outputs(path, {name: np.asarray(value)[taken] for name, value in x.items()})[-1]
        output = [list(row.values()) for row in output] if isinstance(output, list) else output
        parts.append(np.array(output, np.float64).reshape(size, -1))
    scores = np.concatenate(parts)[:total]
    return torch.from_numpy(np.log(scores.clip(1e-7)) if gives == "probabilities" else log_softmax(scores, 1))


def stock_losses(path, x, y, gives="logits", rows=None):
    return -log_probabilities(path, x, gives, rows)[torch.arange(len(y)), y]


def rows_for(description, rows, free=5, seed=0):
    """Inputs by name, and labels. Integers are 0 or 1 in a mask, and below 7 elsewhere."""
    generator, x = torch.Generator().manual_seed(seed), {}
    for spec in description.inputs:
        shape, dtype = (rows, *(free if size < 0 else size for size in spec.shape)), getattr(torch, spec.dtype)
        values = torch.rand(shape, generator=generator)
        x[spec.name] = (values if dtype.is_floating_point else values < 0.7 if "mask" in spec.name else values * 7).to(
            dtype
        )
    return x, torch.randint(description.classes, (rows,), generator=generator)


_TEXT = {"table": normal(7, 6), "last": ints(2), "over": ints(1), **LINEAR}
_POOLED = "m = Cast<to=1>(kept)\n u = Unsqueeze(m, last)\n e = Gather(table, ids)\n p = Mul(e, u)\n" + (
    "s = ReduceSum<keepdims=0>(p, over)\n y = Gemm(s, w, b)"
)
_IMAGE = "c = Conv(x, k)\n r = Relu(c)\n f = Reshape(r, flat)\n y = MatMul(f, w)"

EXPORTS = {
    "batch of 1": Export(f"g (float[1,2,4,4] x) => (float[1,4] y) {{ {_IMAGE} }}", CONV | {"flat": ints(1, 16)}, 1),
    "batch of 4": Export(f"g (float[4,2,4,4] x) => (float[4,4] y) {{ {_IMAGE} }}", CONV | {"flat": ints(4, 16)}, 4),
    "said to be free, but 1": Export(
        f"g (float[N,2,4,4] x) => (float[N,4] y) {{ {_IMAGE} }}", CONV | {"flat": ints(1, 16)}, 1
    ),
    "opset 7": Export(
        f"g (float[1,2,4,4] x) => (float[1,4] y) {{ {_IMAGE} }}", CONV | {"flat": ints(1, 16)}, 1, opset=7
    ),
    "class token": Export(
        """g (float[2,3,6] x) => (float[2,4] y) { c = Concat<axis=1>(token, x)\n t = Tanh(c)
           s = ReduceSum<keepdims=0>(t, over)\n y = Gemm(s, w, b) }""",
        {"token": normal(1, 1, 6).repeat(2, 0), "over": ints(1), **LINEAR},
        2,
    ),
    **{
        f"rows second, batch of {n}": Export(
            f"""g (float[{n},2,3] x) => (float[{n},4] y) {{ t = Transpose<perm=[1,0,2]>(x)\n f = Reshape(t, flat)
               a = Tanh(f)\n u = Reshape(a, back)\n v = Transpose<perm=[1,0,2]>(u)
               r = Flatten(v)\n y = Gemm(r, w, b) }}""",
            {"flat": ints(2 * n, 3), "back": ints(2, n, 3), **LINEAR},
            n,
        )
        for n in (1, 3)
    },
    **{
        f"{n} at a time": Export(
            f"g (float[{n},6] x) => (float[{n},4] y) {{ s = Slice(x, first, end)\n y = Gemm(s, w, b) }}",
            {"first": ints(0), "end": ints(n), **LINEAR},
            n,
            freed=False,
        )
        for n in (1, 3)
    },
    "LSTM": Export(
        """g (float[1,5,2] x) => (float[1,4] y) { t = Transpose<perm=[1,0,2]>(x)
           all, h = LSTM<hidden_size=6>(t, u, r, , , zeros, zeros)\n f = Reshape(h, flat)\n y = Gemm(f, w, b) }""",
        {"u": normal(1, 24, 2), "r": normal(1, 24, 6), "zeros": 0 * normal(1, 1, 6), "flat": ints(1, 6), **LINEAR},
        1,
        path="general",
    ),
    "batch of 1, any length": Export(
        """g (float[1,T,6] x) => (float[1,4] y) { h = Reshape(x, heads)\n t = Tanh(h)
           s = ReduceMean<keepdims=0>(t, over)\n f = Flatten(s)\n y = Gemm(f, w, b) }""",
        {"heads": ints(1, -1, 2, 3), "over": ints(1), **LINEAR},
        1,
    ),
    **{
        f"bare squeeze, rows {n}": Export(
            f"g (float[{n},2,3,3] x) => (float[?] y) {{ c = Conv(x, k)\n y = Squeeze(c) }}",
            {"k": CONV["k"]},
            None if n == "N" else n,
        )
        for n in ("N", 1)
    },
    "NHWC": Export(
        f"g (float[N,4,4,2] i) => (float[N,4] y) {{ x = Transpose<perm=[0,3,1,2]>(i)\n {_IMAGE} }}",
        CONV | {"flat": ints(-1, 16)},
    ),
    "softmax": Export(
        "g (float[N,6] x) => (float[N,4] y) { z = Gemm(x, w, b)\n y = Softmax(z) }", gives="probabilities"
    ),
    "log-softmax": Export("g (float[N,6] x) => (float[N,4] y) { z = Gemm(x, w, b)\n y = LogSoftmax(z) }"),
    "softmax, spelt out": Export(
        """g (float[N,6] x) => (float[N,4] y) { z = Gemm(x, w, b)
           e = Exp(z)\n s = ReduceSum(e, over)\n y = Div(e, s) }""",
        {"over": ints(1), **LINEAR},
        gives="probabilities",
    ),
    "[N,C,1,1] softmax": Export(
        "g (float[N,2,3,3] x) => (float[N,4,1,1] y) { c = Conv(x, k)\n y = Softmax(c) }",
        {"k": CONV["k"] / 3},
        gives="probabilities",
        opset=11,
    ),
    "tokens and a mask": Export(
        f"""g (int64[N,T] ids, int32[N,T] mask, int64[N,T] unused) => (float[N,4] y)
            {{ kept = Identity(mask)\n {_POOLED} }}""",
        _TEXT,
    ),
    "mask indexed by row": Export(
        f"g (int64[1,5] ids, int64[1,5] mask) => (float[1,4] y) {{ kept = GatherND(mask, at)\n {_POOLED} }}",
        {"at": np.array([[[0, n] for n in range(5)]]), **_TEXT},
        1,
    ),
    "float64": Export(
        "g (double[N,6] x) => (double[N,4] y) { z = Gemm(x, w, b)\n y = Tanh(z) }",
        {name: value.astype(np.float64) for name, value in LINEAR.items()},
        path="general",
    ),
    "tied weights": Export(
        "g (float[N,4] x) => (float[N,4] y) { h = Gemm<transB=1>(x, w)\n t = Tanh(h)\n y = Gemm(t, w, b) }"
    ),
    "If": Export(
        """g (float[N,6] x) => (float[N,4] y) { y = If(yes) <
             then_branch = a () => (float[N,4] p) { p = Gemm(x, w, b) },
             else_branch = c () => (float[N,4] q) { q = MatMul(x, w) } > }""",
        {"yes": np.array(True), **LINEAR},
        path="general",
    ),
    "Loop": Export(
        """g (float[N,6] x) => (float[N,4] y) { z = Gemm(x, w, b)\n y = Loop(times, yes, z) <
             body = a (int64 i, bool go, float[N,4] h) => (bool on, float[N,4] next)
               { on = Identity(go)\n t = Tanh(h)\n next = Add(t, b) } > }""",
        {"times": np.array(3), "yes": np.array(True), **LINEAR},
        path="general",
    ),
}
