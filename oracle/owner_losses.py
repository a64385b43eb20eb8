"""The losses that a model offers: the built-in ones, and the owner's own Python functions."""

import ast
import contextlib
import functools
import hashlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..core.functions import function_at
from ..core.losses import LOSSES, Head, Loss, LossFunction, losses_for
from ..protos.errors import BadModel, ModelFailed
from .settings import ModelSettings

# A reload meets a module's function again, though its file may have changed and its variables moved on.
_VERSIONS: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()


def offered_losses(head: Head, settings: ModelSettings) -> dict[str, Loss]:
    """The default comes first."""
    if taken := [name for name in settings.losses if name in LOSSES]:
        raise BadModel(f"losses.{taken[0]}: that name is built in; choose another")
    own = {name: _owners_loss(name, where) for name, where in settings.losses.items()}
    losses = losses_for(head) | own
    if settings.loss is not None and settings.loss not in losses:
        raise BadModel(f"loss is {settings.loss!r}, but this model has {', '.join(losses)}")
    return ({settings.loss: losses[settings.loss]} if settings.loss else {}) | losses


def loss_versions(losses: Mapping[str, Loss]) -> dict[str, str]:
    return {name: loss.version for name, loss in losses.items() if isinstance(loss, _OwnersLoss)}


@dataclass(frozen=True)
class _OwnersLoss(Loss):
    """Nothing is known of the targets that it accepts, and on a GPU a label out of range would end the device.

    So the unprobed outputs, which are always scored before any probe's, are first scored on the CPU.
    """

    version: str = ""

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


def _owners_loss(name: str, where: str | Callable[..., Any]) -> _OwnersLoss:
    function = _function(name, where)
    version = _version(function, where)
    with contextlib.suppress(TypeError):  # not every callable can be a key
        version = _VERSIONS.setdefault(function, version)
    return _OwnersLoss(_by_row(name, function), "anything", of_outputs=True, version=version)


def _version(function: Callable[..., Any], where: str | Callable[..., Any]) -> str:
    """A digest of the loss's code and of the numbers that it reads. Every replica must find the same.

    A file that the settings name counts whole, but for its comments and layout. A function that was handed over
    counts alone, since its file is the owner's whole program.
    """
    code = getattr(function, "__qualname__", type(function).__qualname__)
    with contextlib.suppress(
        OSError, TypeError, SyntaxError, LookupError, AttributeError
    ):  # it is compiled, or was typed at a prompt
        if callable(where):
            code += inspect.getsource(function)
        else:
            source, _, attribute = where.rpartition(":")
            # A module may only pass on a function of another, or wrap it in a partial.
            modules = dict.fromkeys([source, getattr(function, "func", function).__module__])
            files = [source] if source.endswith(".py") else [inspect.getfile(sys.modules[name]) for name in modules]
            code += attribute + "".join(ast.unparse(ast.parse(Path(file).read_bytes())) for file in files)
    digest = hashlib.sha256(code.encode())
    for numbers in _numbers(function, frozenset()):
        digest.update(numbers)
    return digest.hexdigest()[:16]


def _numbers(value: Any, within: frozenset[int]) -> Iterator[bytes]:
    """Those that a value holds or a function reads, such as weights from a file. Text may name a path or a host."""
    inner: Any = ()
    if isinstance(value, int | float | np.number):
        yield f"{value},".encode()
    elif isinstance(value, torch.Tensor):
        yield value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, torch.nn.Module):
        inner = value.state_dict(), {name: each for name, each in vars(value).items() if name[0] != "_"}
    elif inspect.isfunction(value) and not (value.__module__ or "").startswith(("torch.", "numpy.")):
        read = inspect.getclosurevars(value)
        inner = value.__defaults__, value.__kwdefaults__, sorted({**read.globals, **read.nonlocals}.items())
    for item in () if id(value) in within else inner:
        yield from _numbers(item, within | {id(value)})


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
