"""The losses that a model offers: the built-in ones, and the owner's own Python functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core.functions import function_at
from ..core.losses import LOSSES, Head, Loss, LossFunction, losses_for
from ..protos.errors import BadModel, ModelFailed
from .settings import ModelSettings


def offered_losses(head: Head, settings: ModelSettings) -> dict[str, Loss]:
    """The default comes first."""
    if taken := [name for name in settings.losses if name in LOSSES]:
        raise BadModel(f"losses.{taken[0]}: that name is built in; choose another")
    own = {
        name: _OwnersLoss(_by_row(name, _function(name, where)), "anything", of_outputs=True)
        for name, where in settings.losses.items()
    }
    losses = losses_for(head) | own
    if settings.loss is not None and settings.loss not in losses:
        raise BadModel(f"loss is {settings.loss!r}, but this model has {', '.join(losses)}")
    return ({settings.loss: losses[settings.loss]} if settings.loss else {}) | losses


class _OwnersLoss(Loss):
    """Nothing is known of the targets that it accepts, and on a GPU a label out of range would end the device.

    So the unprobed outputs, which are always scored before any probe's, are first scored on the CPU.
    """

    def __call__(self, head: Head, computed: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if computed.is_cuda and computed.ndim == 1 + len(head.shape):
            with _OnCpu():
                super().__call__(head, computed.cpu(), targets.cpu())
        return super().__call__(head, computed, targets)


class _OnCpu(TorchFunctionMode):
    """Gives every call copies on the CPU, since the owner's function may keep tensors of its own on the GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_copied(args), **{name: _copied(value) for name, value in (kwargs or {}).items()})


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _by_row(name: str, function: Callable[..., Any]) -> LossFunction:
    def loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # Copies, since later probes read the same tensors, and the function may work in place.
        losses = torch.as_tensor(function(outputs.clone(), targets.clone()), device=outputs.device)
        if losses.shape not in ((len(outputs),), (len(outputs), 1)):
            raise ModelFailed(f"the owner's loss {name} must give one number for each row, with no mean over rows")
        return losses.double().flatten()

    return loss


def _function(name: str, where: str | Callable[..., Any]) -> Callable[..., Any]:
    """`where` is the function, "file.py:function" or "package.module:function"."""
    if callable(where):
        return where
    try:
        return function_at(where)
    except BadModel as error:
        raise BadModel(f"losses.{name}: {error}") from error
