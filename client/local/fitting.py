"""Training a local module by backpropagation, and running one."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from ...core.chunks import rows_to_run
from ...core.devices import chosen_device
from ...protos.errors import InvalidArgument
from ..training import descend
from ..training.optimisers import scheduled_step
from .images import Images

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@contextlib.contextmanager
def placed(module: nn.Module, training: bool) -> Iterator[torch.device]:
    """On a GPU if there is one. Afterwards the module is where it was, and in evaluation mode."""
    tensors = [*module.parameters(), *module.buffers()]
    home = tensors[0].device if tensors else torch.device("cpu")
    device = chosen_device("auto") if home.type == "cpu" else home
    try:
        module.to(device).train(training)
        yield device
    finally:
        module.to(home).eval()


@torch.no_grad()
def outputs(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    rows = 1 << min(max(rows_to_run(x), 8), 1024).bit_length() - 1
    with placed(module, training=False) as device:
        return torch.cat([module(part.to(device)).cpu() for part in x.split(rows)])


def require_classifier(module: nn.Module, x: torch.Tensor, classes: int, what: str) -> None:
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InvalidArgument(f"the {what} has no weights to train")
    try:
        shape = list(outputs(module, x[[0, -1]]).shape)
    except Exception as error:
        raise InvalidArgument(f"the {what} fails on rows of shape {list(x.shape[1:])}: {error}") from error
    if shape != [2, classes]:
        raise InvalidArgument(
            f"the {what} gives {shape} for 2 rows; it must give a logit for each of {classes} classes"
        )


def fit(
    module: nn.Module,
    x: torch.Tensor,
    targets: torch.Tensor,
    steps: int,
    *,
    rate: float = 1e-2,
    rows: int = 64,
    weights: torch.Tensor | None = None,
    images: Images | None = None,
    loss: Loss = F.cross_entropy,
    watcher: Callable[[int], None] | None = None,
) -> None:
    """AdamW, warming up to `rate` and then down. Rows are drawn by their `weights`, and `images` are distorted."""
    if not len(x) or not steps:
        return
    with placed(module, training=True) as device, torch.enable_grad():
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        optimiser = torch.optim.AdamW(trained, rate, weight_decay=0.05, fused=True)

        def batch(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            some = x[chosen].to(device)
            return images.distorted(some, torch.rand(len(some), 1, 1)) if images else some, targets[chosen].to(device)

        def update(step: int) -> None:
            share = (step + 0.5) / steps
            scheduled_step(optimiser, min(share / 0.1, (1 + math.cos(math.pi * share)) / 2))

        backpropagate(module, map(batch, _batches(len(x), steps, rows, weights)), update, loss, watcher)


def backpropagate(
    module: nn.Module,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    update: Callable[[int], object],
    loss: Loss = F.cross_entropy,
    watcher: Callable[[int], None] | None = None,
) -> None:
    """For each batch of inputs and targets, fill the gradients and `update`. `watcher` is told the steps done."""

    def measure(step: int, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        module.zero_grad()
        loss(module(batch[0]), batch[1]).backward()

    for done in descend(batches, measure, lambda step, _: update(step)):
        if watcher:
            watcher(done)


def _batches(count: int, steps: int, rows: int, weights: torch.Tensor | None) -> torch.Tensor:
    """[steps, rows]: each row in turn, as often as its weight says, and shuffled."""
    rows = max(2, min(rows, count))
    shares = (torch.ones(count) if weights is None else weights).double().cumsum(0)
    evenly = (torch.arange(steps * rows) + torch.rand((), dtype=torch.float64)) / (steps * rows) * shares[-1]
    return torch.searchsorted(shares, evenly).clamp(max=count - 1)[torch.randperm(steps * rows)].view(steps, rows)
