"""The one loop that trains a local module, and running one."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ...core.devices import chosen_device
from ...protos.errors import InvalidArgument
from .images import Images

_VALUES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Stage:
    """Progress: `done` of the `total` parts of the stage called `name` are done."""

    name: str
    done: int = 0
    total: int = 0


Watcher = Callable[[Stage], None]
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Modules draw from torch's own generator, to start and to drop out. The caller's is left as it was."""
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed % (1 << 63))
        yield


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
    rows = 1 << min(max(_VALUES_AT_ONCE // x[0].numel(), 8), 1024).bit_length() - 1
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
        for step, chosen in enumerate(_batches(len(x), steps, rows, weights)):
            share = (step + 0.5) / steps
            optimiser.param_groups[0]["lr"] = rate * min(share / 0.1, (1 + math.cos(math.pi * share)) / 2)
            batch = x[chosen].to(device)
            batch = images.distorted(batch, torch.rand(len(batch), 1, 1)) if images else batch
            optimiser.zero_grad()
            loss(module(batch), targets[chosen].to(device)).backward()
            optimiser.step()
            if watcher and (step + 1) % 50 == 0:
                watcher(step + 1)


def _batches(count: int, steps: int, rows: int, weights: torch.Tensor | None) -> torch.Tensor:
    """[steps, rows]: each row in turn, as often as its weight says, and shuffled."""
    rows = max(2, min(rows, count))
    shares = (torch.ones(count) if weights is None else weights).double().cumsum(0)
    evenly = (torch.arange(steps * rows) + torch.rand((), dtype=torch.float64)) / (steps * rows) * shares[-1]
    return torch.searchsorted(shares, evenly).clamp(max=count - 1)[torch.randperm(steps * rows)].view(steps, rows)
