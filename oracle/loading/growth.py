"""How a graph's tensors grow with the free dimensions of its inputs, from runs at three sizes."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...core.trial import Trial

Batch = Mapping[str, torch.Tensor]
Shapes = Mapping[str, Sequence[int]]

# Each is tried with twice and four times itself, as factors on the trial's lengths. A large trial goes down first.
_STARTS = (1, 0.5, 0.25)
_FEW_VALUES = 1 << 13


class RowSizes(NamedTuple):
    """The values that one row makes in a pass: in its largest tensor, and in all.

    `growth` is how many times the trial's size its inputs have. `excess` is the part of `total` that comes from growing
    faster than that, as attention does.
    """

    largest: int
    total: int
    growth: float
    excess: int


class _Term(NamedTuple):
    """The tensors whose sizes are their inputs' growth to this `power`, times these numbers of values a row."""

    power: float
    largest: float
    total: float


@dataclass(frozen=True)
class Growth:
    """How tensors grow with some inputs, which have these `sizes` in a row of the trial, while the others stay."""

    sizes: Mapping[str, int]
    terms: tuple[_Term, ...]

    def at(self, inputs: Batch) -> RowSizes:
        growth = max(math.prod(inputs[name].shape[1:]) / size for name, size in self.sizes.items())
        largest = max(term.largest * growth**term.power for term in self.terms)
        total = sum(term.total * growth**term.power for term in self.terms)
        excess = sum(term.total * max(0, growth**term.power - growth) for term in self.terms)
        return RowSizes(max(1, math.ceil(largest)), math.ceil(total), growth, math.ceil(excess))


def growths(sizes: Mapping[str, float], trial: Trial, run: Callable[[Batch], Batch]) -> tuple[Growth, ...]:
    """One for each input that can grow alone, and one for those that only grow together, as tokens and their mask do.

    `sizes` are those of a row's tensors in the trial. Where no other size runs, they are taken to grow linearly.
    """
    free = [spec.name for spec in trial.sized if trial.scaled([spec.name], 2) != trial]
    alone = {name: growth for name in free if (growth := _measured([name], sizes, trial, run))}
    others = [name for name in free if name not in alone]
    if together := len(others) > 1 and _measured(others, sizes, trial, run):
        return *alone.values(), together
    rest = {spec.name: math.prod(spec.shape) for spec in trial.sized if spec.name not in alone}
    linear = Growth(rest, (_Term(1, max(sizes.values()), sum(sizes.values())),))
    return (*alone.values(), linear) if rest else tuple(alone.values())


def _measured(
    inputs: Collection[str], names: Collection[str], trial: Trial, run: Callable[[Batch], Batch]
) -> Growth | None:
    sizes = {spec.name: math.prod(spec.shape) for spec in trial.sized if spec.name in inputs}
    rows = trial.fixed_rows or 1

    def shapes(factor: float) -> Shapes:
        values = run(trial.scaled(inputs, factor).batch(rows))
        return {name: values[name].shape for name in names}

    for start in _STARTS if max(sizes.values()) <= _FEW_VALUES else _STARTS[::-1]:
        with contextlib.suppress(Exception):  # the runtime's errors share no class
            return _fitted(sizes, rows, *(shapes(start * factor) for factor in (1, 2, 4)))
    return None


def _fitted(sizes: Mapping[str, int], rows: int, small: Shapes, middle: Shapes, large: Shapes) -> Growth:
    def degree(name: str) -> int:
        return sum(_degree(*lengths) for lengths in zip(small[name], middle[name], large[name], strict=True))

    leading = max(sizes, key=degree)
    growth = math.prod(large[leading]) / rows / sizes[leading]
    by_power: dict[float, list[float]] = {}
    for name, shape in large.items():
        # What did not grow here may still do so in steps, as a sequence does that is padded to whole windows.
        power = max(1, degree(name) / degree(leading))
        by_power.setdefault(power, []).append(math.prod(shape) / rows / (growth**power if degree(name) else 1))
    return Growth(sizes, tuple(_Term(power, max(factors), sum(factors)) for power, factors in by_power.items()))


def _degree(small: int, middle: int, large: int) -> int:
    """Of an axis's length, as a polynomial in a length that doubles twice. Differences leave out borders."""
    if small == middle == large:
        return 0
    first, second = middle - small, large - middle
    if first < 3 or second < 3 * first:  # rounding could explain the rest
        return 1
    return 2 if second < 7 * first else 3
