"""Tiny private models, and a reference for what they should answer."""

import contextlib
import itertools

import numpy as np
import torch
from support import write_graph

from zoracle.client import connect
from zoracle.oracle import bring_teachers, create_data_set, serve
from zoracle.oracle.ledger import Database, DataSets

LINEAR = (
    "g (float[n, 4] x) => (float[n, 3] logits) { h = MatMul(x, v)\n inner = Identity(h)\n logits = MatMul(inner, w) }"
)
X = torch.rand(6, 4, generator=torch.Generator().manual_seed(0))
_folders = itertools.count()


def weights(count=5, seed=0):
    """[teachers, 4, 3]."""
    return np.random.default_rng(seed).normal(size=(count, 4, 3)).astype(np.float32)


def teacher_files(folder, matrices):
    """Each gives x·w, and has x itself times its first weight as the value `inner`."""
    (folder := folder / f"own-{next(_folders)}").mkdir()
    gains = [np.nan_to_num(w[0, 0], nan=1, posinf=1, neginf=1) or np.float32(1) for w in matrices]
    parts = ({"v": np.eye(4, dtype=np.float32) * gain, "w": w / gain} for w, gain in zip(matrices, gains, strict=True))
    return [write_graph(folder / f"{k}.onnx", LINEAR, part) for k, part in enumerate(parts)]


def private_config(folder, matrices=None, *, epsilon=8.0, ledger=None, data_set=None, out=None, **options):
    """The config of teachers that are brought to a data set, by default a new one; and that data set."""
    data_set = data_set or create_data_set(f"d{next(_folders)}", ledger or folder / "ledger", epsilon=epsilon)
    files = teacher_files(folder, weights() if matrices is None else matrices)
    out = out or folder / f"teachers-{next(_folders)}"
    return bring_teachers(files, data_set, out, hint="inner", output_kind="logits", **options), data_set


@contextlib.contextmanager
def asking(config, **options):
    with serve(config, **options) as server, connect(server.address) as model:
        yield model.teachers


def spent(data_set):
    """Σμ², as the ledger has it."""
    with Database(data_set.ledger, create=False) as database:
        return DataSets(database).budget(data_set.id).spent / 1e12


def exact_mean(matrices, x, kind, centre=None, radius=np.inf):
    """Each teacher's whole answer, projected on the ball, and averaged."""
    x, matrices = x.double().numpy(), matrices.astype(np.float64)
    logits = x @ matrices
    answers = {
        "logits": logits,
        "probabilities": np.exp(logits) / np.exp(logits).sum(2, keepdims=True),
        "votes": np.eye(3)[logits.argmax(2)],
        "hints": x * matrices[:, :1, :1],
    }[kind]
    centre = (1 / 3 if kind in ("votes", "probabilities") else 0) if centre is None else centre.double().numpy()
    steps = answers - centre
    return centre + np.mean([step * min(1, radius / np.linalg.norm(step)) for step in steps], 0)
