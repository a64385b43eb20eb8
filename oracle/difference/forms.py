"""A fused chain with no names or sizes, as a function of tensors. One kernel serves all the chains of a form."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from .chains import Step, applied
from .change import Change, Shared, as_float32

Tensor = torch.Tensor
# Lanes that are a multiple of this come as [..., lanes / PACK, PACK], so that the compiler knows that they are.
PACK = 32


class Operand(NamedTuple):
    """A tensor's type, and which of the form's axes it has. It has size 1 along the others, or all their size."""

    dtype: str
    axes: tuple[bool, ...]


class Form(NamedTuple):
    """The first axis is that of the probes. The steps' `bases` are places in `bases`, or −1 where none is read.

    `results` gives the place and the type of each change that leaves. The steps that take a mean do so along the
    `reduced` axes.
    """

    steps: tuple[Step, ...]
    entering: tuple[Operand, ...]
    bases: tuple[Operand, ...]
    results: tuple[tuple[int, str], ...]
    reduced: tuple[int, ...]
    packed: bool
    carry: str
    device: str

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> Self:
        form = cls(*_as_tuples(json.loads(text)))
        return form._replace(
            steps=tuple(Step(*step) for step in form.steps),
            entering=tuple(Operand(*operand) for operand in form.entering),
            bases=tuple(Operand(*operand) for operand in form.bases),
        )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def evaluate(form: Form, steps: Sequence[Step], mu: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The results, from the entering changes and then the bases. `steps` are the form's, with any spare operands."""
    if form.packed:
        tensors = [x.flatten(-2) for x in tensors]
    operands = (*form.entering, *form.bases)
    rank = len(operands[0].axes)
    whole = [
        next(x.shape[axis] for x, o in zip(tensors, operands, strict=True) if o.axes[axis]) for axis in range(rank)
    ]
    mean = [1 if axis in form.reduced else size for axis, size in enumerate(whole)]
    shapes = [mean if "axes" in dict(step.attrs) else whole for step in steps]

    entering = [Change(as_float32(d)) for d in tensors[: len(form.entering)]]
    xs = [*map(as_float32, tensors[len(form.entering) :]), mu.view([1] * rank)]
    changes = applied(steps, shapes, xs, entering, Shared(mu, getattr(torch, form.carry), {}), {}, [])
    return [changes[place].d.to(getattr(torch, dtype)) for place, dtype in form.results]
