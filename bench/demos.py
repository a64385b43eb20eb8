"""Whole jobs on bundled data, with a real server and client."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from ..client import connect, evaluate, export, tune
from ..core.devices import seeded
from ..core.progress import Watcher
from ..defense import certify, defend
from ..oracle import serve
from .classifiers import fitted
from .networks import digits_cnn

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Demo:
    """Accuracies are on rows that the job never saw. `evaluations` is the oracle's own count, scoring included."""

    before: float | None
    after: float | None
    evaluations: int
    seconds: float
    device: str
    path: str


@dataclass(frozen=True)
class DefenseDemo(Demo):
    """Accuracies are certified at `radius`, under noise of `sigma` on pixels from 0 to 1."""

    sigma: float
    radius: float
    psnr: float | None


def digits(seed: int = 0) -> tuple[Pair, Pair]:
    """The handwritten digits that scikit-learn bundles (Alpaydin and Kaynak, UCI): 1,437 to train, 360 to test."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.from_numpy(pixels / 16).float().view(-1, 1, 8, 8), torch.from_numpy(labels).long()
    test, train = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed)).tensor_split([360])
    return (x[train], y[train]), (x[test], y[test])


def tune_demo(budget: int = 4_000_000, seed: int = 0, progress: Watcher | None = None) -> Demo:
    """Train a small CNN from random weights, which stay hidden, by loss queries alone."""
    began = time.monotonic()
    train, test = digits(seed)
    with seeded(seed), tempfile.TemporaryDirectory() as folder:
        server = serve(export(digits_cnn(), train[0], Path(folder, "digits.onnx")), tunable="*")
    with server, connect(server.address) as model:
        before = evaluate(model, test)
        tuned = tune(model, train, budget=budget, held_out=150, seed=seed, progress=progress)
        if tuned.status == "interrupted":
            raise KeyboardInterrupt
        after, about = evaluate(model.using(tuned.plugin), test), model.description
        return Demo(before.accuracy, after.accuracy, server.spent, time.monotonic() - began, about.device, about.path)


def digits_classifier(path: Path, seed: int = 0) -> Path:
    """A CNN that was trained on the clean digits, as an owner would."""
    with seeded(seed):
        x, y = digits(seed)[0]
        return export(fitted(digits_cnn(), x, y, steps=400, rate=2e-2), x, path)


def defend_demo(budget: int = 300_000, seed: int = 0, progress: Watcher | None = None) -> Demo:
    """Learn a denoiser for a hidden CNN, without labels, and certify the CNN with it and without."""
    began, sigma, radius = time.monotonic(), 0.5, 0.25
    (train, _), test = digits(seed)
    with tempfile.TemporaryDirectory() as folder:
        server = serve(digits_classifier(Path(folder, "digits.onnx"), seed))
    with server, connect(server.address) as model:
        defended = defend(model, train, sigma=sigma, budget=budget, seed=seed, progress=progress)
        if defended.status == "interrupted":
            raise KeyboardInterrupt
        before, after = (
            certify(view, test, sigma=sigma, n=1000, radius=radius, sequential=True, seed=seed).accuracy(radius)
            for view in (model, model.using(defended.plugin))
        )
        ran = server.spent, time.monotonic() - began, model.description.device, model.description.path
        return DefenseDemo(before, after, *ran, sigma, radius, defended.fidelity.denoised)
