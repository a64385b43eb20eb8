"""From a radius at the model's input, where the noise is added, to one that holds for the data as it was given."""

from collections.abc import Sequence

import torch

from ..client.data.distances import Distortion
from ..protos.errors import InvalidArgument


class Units:
    """For each row, how far the way to the model's `input` may have stretched its distances and rounded its values."""

    def __init__(self, input: str) -> None:
        self.input = input
        self._units: set[float] = set()
        self._stretch: list[float] = []
        self._rounding: list[float] = []
        self._norms: list[float] = []
        self._low, self._high, self._dtype = torch.inf, -torch.inf, torch.float32

    def add(self, x: torch.Tensor, distortions: Sequence[Distortion]) -> None:
        """Take in the next rows, as the model gets them."""
        self._units.update(each.unit for each in distortions)
        self._stretch += [each.stretch for each in distortions]
        self._rounding += [each.rounding for each in distortions]
        # Below the smallest normal number, the error of rounding no longer shrinks with the value.
        self._norms += x.reshape(len(x), -1).double().abs().clamp(min=torch.finfo(x.dtype).tiny).norm(dim=1).tolist()
        self._low, self._high = min(self._low, float(x.min())), max(self._high, float(x.max()))
        self._dtype = x.dtype

    @property
    def least_stretch(self) -> float:
        return min(self._stretch)

    def radii(self, at_input: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """The radii in the data's units of the rows at `places`, which may be negative.

        Rounding after the noise is part of the classifier. Rounding before it moves both the row and its neighbour.
        """
        stretch, rounding, norms = (
            torch.tensor([column[place] for place in places.tolist()], dtype=torch.float64)
            for column in (self._stretch, self._rounding, self._norms)
        )
        return (at_input - 2 * rounding * norms) / (stretch * (1 + rounding))

    def require_precision(self, sigma: float) -> None:
        largest = max(-self._low, self._high)
        errors = (2 * rounding * norm for rounding, norm in zip(self._rounding, self._norms, strict=True))
        if (error := max(largest * torch.finfo(self._dtype).eps, *errors)) >= sigma:
            dtype = str(self._dtype).removeprefix("torch.")
            raise InvalidArgument(
                f"input {self.input!r} is {dtype} and holds values as large as {largest:.3g}, so "
                f"rounding can move rows {error:.3g} apart, and sigma is only {sigma:g}; raise sigma, or use a model "
                "that takes smaller values or a wider float"
            )

    def __str__(self) -> str:
        span = f"{self._low:g} to {self._high:g} here"
        sentences = [f"those of input {self.input!r} as you give it, before any front-end or preprocessing: {span}"]
        if self._units != {1}:
            sentences.append("Values count after division by " + " or ".join(f"{u:,g}" for u in sorted(self._units)))
        if max(self._stretch) > 1:
            times = " to ".join(dict.fromkeys(f"{each:.3g}" for each in (min(self._stretch), max(self._stretch))))
            sentences.append("Radii are at your rows' own size and colours")
            sentences.append(f"Sigma applies after their conversion, which stretches distances {times} times")
        return ". ".join(sentences)
