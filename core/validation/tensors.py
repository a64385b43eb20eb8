"""A batch's inputs and targets."""

import difflib
import math
from collections.abc import Collection, Mapping

import torch

from ...protos.codec import dtype_name
from ...protos.errors import (
    EmptyBatch,
    InvalidArgument,
    NotFinite,
    UnknownTensor,
    WrongDtype,
    WrongLabel,
    WrongShape,
)
from ..description import Description, Input, fits, shape_text
from ..losses import LOSSES, Targets


def checked_inputs(inputs: Mapping[str, torch.Tensor], model: Description) -> dict[str, torch.Tensor]:
    names = [spec.name for spec in model.inputs]
    for name in inputs:
        require_known(name, names, "input")
    if missing := [name for name in names if name not in inputs]:
        raise UnknownTensor(f"the model also needs the input {missing[0]!r}; its inputs are {', '.join(names)}")
    tensors = {spec.name: _input(inputs[spec.name], spec) for spec in model.inputs}
    rows = {name: tensor.shape[0] for name, tensor in tensors.items()}
    if len(set(rows.values())) > 1:
        raise WrongShape(f"the inputs differ in their numbers of rows: {rows}")
    return tensors


def checked_targets(targets: torch.Tensor | None, rows: int, loss: str, model: Description) -> torch.Tensor:
    if targets is None:
        raise InvalidArgument(f"the loss {loss} needs targets y")
    if targets.shape[:1] != (rows,):
        raise WrongShape(f"y has shape {list(targets.shape)}, but x has {rows} rows")
    kind: Targets = LOSSES[loss].targets if loss in LOSSES else "anything"
    if kind == "labels or distributions":
        kind = "labels" if targets.numel() == rows else "distributions"
    if kind == "labels":
        return _labels(targets, model.classes)
    if kind == "anything":
        return finite_floats(targets, "y") if targets.is_floating_point() else targets.long()
    shape = (model.classes,) if kind == "distributions" else model.output_shape
    if targets.numel() == rows and all(size == 1 for size in shape):
        targets = targets.reshape(rows, *shape)
    if not fits(targets.shape[1:], shape):
        raise WrongShape(f"y has shape {list(targets.shape)}; the loss {loss} takes {shape_text(shape)}")
    targets = finite_floats(targets.float(), "y")
    if kind != "values" and not 0 <= targets.min() <= targets.max() <= 1:
        raise WrongLabel(f"y runs from {targets.min():g} to {targets.max():g}; the loss {loss} takes 0 to 1")
    if kind == "distributions" and (wrong := (targets.sum(1) - 1).abs() > 0.01).any():
        row = first_set(wrong)
        raise WrongLabel(f"row {row} of y sums to {targets[row].sum():g}; a distribution sums to 1")
    return targets


def require_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name[:200], known, 3, 0)
        hint = f"the nearest are {', '.join(close)}" if close else "the owner offers you none"
        raise UnknownTensor(f"the model has no {what} {name[:200]!r}; {hint}")


def finite_floats(tensor: torch.Tensor, what: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if not tensor.is_floating_point():
        hint = " (for pixels, divide by 255)" if tensor.dtype == torch.uint8 else ""
        raise WrongDtype(f"{what} is {dtype_name(tensor)}, but must be floating point{hint}")
    tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
    # A sum is much cheaper than a mask, and is finite unless a value is not or the values are huge.
    if not math.isfinite(tensor.sum().item()) and (wrong := ~tensor.isfinite()).any():
        raise NotFinite(f"{what} holds {tensor[wrong][0].item()} at {wrong.nonzero()[0].tolist()}")
    return tensor


def first_set(mask: torch.Tensor) -> int:
    return int(mask.nonzero()[0, 0])


def _input(tensor: torch.Tensor, spec: Input) -> torch.Tensor:
    what = f"input {spec.name!r}"
    if tensor.shape[:1] == (0,):
        raise EmptyBatch(f"{what} has no rows")
    if tensor.ndim == 0 or not fits(tensor.shape[1:], spec.shape):
        raise WrongShape(f"{what} has shape {list(tensor.shape)}; the model takes {shape_text(spec.shape)}")
    dtype: torch.dtype = getattr(torch, spec.dtype)
    if dtype.is_floating_point:
        return finite_floats(tensor, what, dtype)
    if tensor.is_floating_point() or tensor.is_complex() or not torch.equal(tensor.to(dtype).long(), tensor.long()):
        raise WrongDtype(f"{what} holds {dtype_name(tensor)} values; the model takes {spec.dtype}")
    return tensor.to(dtype)


def _labels(targets: torch.Tensor, classes: int) -> torch.Tensor:
    if targets.numel() != targets.shape[0]:
        raise WrongShape(f"y has shape {list(targets.shape)}; labels have shape [rows]")
    if targets.is_floating_point() or targets.is_complex():
        raise WrongDtype(f"y is {dtype_name(targets)}, but labels must be integers")
    labels = targets.long().flatten()
    # Read as unsigned, a negative label is too large, so one reduction finds both faults.
    if labels.cpu().numpy().view("uint64").max(initial=0) >= classes:
        row = first_set((labels < 0) | (labels >= classes))
        raise WrongLabel(f"row {row} has label {int(labels[row])}; the model's classes are 0 to {classes - 1}")
    return labels
