"""Made-up batches that a model accepts, for finding out how it behaves."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from .description import FREE, Input

ROWS = 3
_LIKELY_SIZES = (32, 224, 28, 8, 3, 1)


@dataclass(frozen=True)
class Trial:
    """`sized` is `inputs` with a size for each free dimension. `fixed_rows` is any batch size that is baked in."""

    inputs: tuple[Input, ...]
    sized: tuple[Input, ...]
    fixed_rows: int | None

    def batch(self, rows: int | None = None, seed: int = 0) -> dict[str, torch.Tensor]:
        """Floats lie in 0..1. Integers are 0 or 1, which suits tokens and masks alike, or any byte."""
        generator = torch.Generator().manual_seed(seed)
        batch = {}
        for spec in self.sized:
            dtype = getattr(torch, spec.dtype)
            values = torch.rand(rows or self.fixed_rows or ROWS, *spec.shape, generator=generator, dtype=torch.float32)
            values = values if dtype.is_floating_point else values * 255 if dtype == torch.uint8 else values < 0.8
            batch[spec.name] = values.to(dtype)
        return batch

    def scaled(self, names: Collection[str], factor: float) -> "Trial":
        """With the free dimensions of these inputs so many times as long. A size that may be of channels stays."""
        sized = []
        for free, spec in zip(self.inputs, self.sized, strict=True):
            sizes = zip(free.shape, spec.shape, strict=True)
            shape = tuple(int(size * factor) if n == FREE and size > 3 else size for n, size in sizes)
            sized.append(replace(spec, shape=shape) if spec.name in names else spec)
        return replace(self, sized=tuple(sized))

    def wider(self) -> dict[str, torch.Tensor]:
        """Floats lie in −1..2, which moves any range or statistic that is taken over a batch."""
        return {name: 3 * x - 1 if x.is_floating_point() else x for name, x in self.batch(seed=1).items()}

    def around(self, batch: Mapping[str, torch.Tensor], row: int) -> dict[str, torch.Tensor]:
        """One row of a batch, in the same place among others that have a wider range."""
        others = self.wider()
        for name, x in others.items():
            x[row] = batch[name][row]
        return others

    def row_shape(self, output: torch.Tensor) -> tuple[int, ...]:
        """Where inputs have free dimensions, so may an output that is more than a vector."""
        if self.inputs == self.sized or sum(size > 1 for size in output.shape[1:]) <= 1:
            return tuple(output.shape[1:])
        return (FREE,) * (output.ndim - 1)


def sizings(inputs: Sequence[Input]) -> Iterator[tuple[Input, ...]]:
    """Guesses for the free dimensions: all of one size, or so but for the channels of an image."""
    guesses: dict[tuple[Input, ...], None] = {}
    for size in _LIKELY_SIZES:
        for channels in ({}, {0: 3}, {2: 3}, {0: 1}, {2: 1}):
            sized = []
            for spec in inputs:
                special = channels if len(spec.shape) == 3 else {}
                shape = tuple(special.get(axis, size) if n == FREE else n for axis, n in enumerate(spec.shape))
                sized.append(Input(spec.name, spec.dtype, shape))
            guesses[tuple(sized)] = None
    yield from guesses


def agree(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    """Whether the norm of the gap is within `tolerance` of the norm of `b`. Masks and NaNs must match in place."""
    if a.shape == b.shape and a.dtype == b.dtype and torch.equal(a, b):
        return True  # the usual case, for a fraction of the work
    a, b = (x.double().nan_to_num(0).clamp(-1e30, 1e30) for x in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm() + 1e-12)
