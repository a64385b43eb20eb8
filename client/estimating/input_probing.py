"""Along which vectors an input is probed."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from ...core.description import Description
from ...core.probes import InputBasis, InputCoordinates, InputCosines, InputDirections, InputProbes
from ...core.signs import derive_seed
from ...protos.errors import InvalidArgument
from ..data import image_layout

Kind = Literal["coordinates", "directions", "cosines"]


@dataclass(frozen=True)
class InputProbing:
    """How `backward()` probes. What is left out is chosen from the model, and `mu` and `central` by a few queries.

    `kind` is "cosines" (the lowest DCT frequencies) for an image of more than `count` values, "coordinates" for a
    smaller input and "directions" for a larger one; or give a `basis`, [probes, *row], of orthogonal vectors.
    Coordinates are multiplied by `units`, [*row], where values of a row differ in scale. Where rows affect one another,
    only directions, which differ by row, can tell their gradients apart, and they are always used.
    """

    kind: Kind | None = None
    count: int = 192
    basis: torch.Tensor | None = None
    mu: float | None = None
    central: bool | None = None
    units: torch.Tensor | None = None
    seed: int = 0

    def probes(self, model: Description, name: str, x: torch.Tensor, step: int) -> InputProbes:
        spec = next(spec for spec in model.inputs if spec.name == name)
        size, layout = x[0].numel(), image_layout(replace(spec, shape=tuple(x.shape[1:])))
        kind = self.kind or ("coordinates" if size <= self.count else "cosines" if layout else "directions")
        if not model.independent_rows:
            kind = "directions"
        elif self.basis is not None:
            return InputBasis(spec.name, self.basis)
        if kind == "coordinates" and self.units is not None:
            return InputBasis(spec.name, self.units.flatten().diag().view(size, *x.shape[1:]))
        if kind == "coordinates":
            return InputCoordinates(spec.name, torch.arange(size))
        if kind == "directions":
            return InputDirections(spec.name, [derive_seed(self.seed, f"{step}/{n}") for n in range(self.count)])
        if kind != "cosines":
            raise InvalidArgument(f"probes of kind {kind!r} do not exist; use coordinates, directions or cosines")
        names = layout or "s" * (x.ndim - 1)
        axes = dict(zip(names, x.shape[1:], strict=True))
        side = max(1, int((self.count / axes.get("c", 1)) ** (1 / (x.ndim - 1 - ("c" in axes))) + 1e-9))
        return InputCosines(
            spec.name, [n if a == "c" else min(n, side) for a, n in zip(names, x.shape[1:], strict=True)]
        )

    def evaluations(self, model: Description, name: str, x: torch.Tensor) -> int:
        """The most that one `backward()` costs for each row, beside the calibration."""
        return len(self.probes(model, name, x, 0)) * (1 if self.central is False else 2)
