"""What reading a row does to distances, which a certificate must allow for."""

import functools
import math
from dataclasses import dataclass

import torch

from .images import LUMA, Conversion

# Resampling and colour conversion leave floats a little outside 0 to 1.
SLACK = 1e-3
# Dividing, laying over white and mixing colours round a value at most so often.
_ROUNDINGS = 8


@dataclass(frozen=True)
class Distortion:
    """How a row became a float input: by a `conversion`, if any, and divided by `divisor`.

    `cast` is the dtype that it was then rounded to, or None if that holds every value of the data's own.
    """

    conversion: Conversion | None = None
    divisor: float = 1.0
    cast: torch.dtype | None = None

    @property
    def unit(self) -> float:
        """The difference between two of the data's values that counts as a distance of 1."""
        return max(1.0, self.divisor)

    @property
    def stretch(self) -> float:
        """The most that a distance can grow, and at least 1: a radius divided by this holds before and after."""
        return max(1.0, (_lipschitz(self.conversion) if self.conversion else 1.0) * self.unit / self.divisor)

    @property
    def rounding(self) -> float:
        """A bound on the relative error of each value that the model gets."""
        steps = 0.0 if self.conversion is None and self.divisor == 1 else _ROUNDINGS
        if self.conversion:  # a resized pixel sums those within twice its own width, along each axis
            sides = zip(self.conversion.source.axes("hw"), self.conversion.target.axes("hw"), strict=True)
            steps += sum(2 * have / want for have, want in sides if want > 0)
        return (steps * torch.finfo(torch.float32).eps + (torch.finfo(self.cast).eps if self.cast else 0)) / 2


@functools.lru_cache(maxsize=4096)
def _lipschitz(conversion: Conversion) -> float:
    """An ℓ₂ Lipschitz constant of the conversion, for values from 0 to 1."""
    have, want = conversion.source.channels, conversion.target.channels
    colours = 1.0
    if conversion.drops_opacity:
        # A colour c at opacity a shows as 1 − a(1 − c), whose slopes are a and c − 1, both at most 1 in size.
        colours = (math.hypot(*LUMA, 1) if want == 1 else 2.0) * (1 + SLACK)
    elif have != want:
        colours = math.sqrt(3) if have == 1 else math.hypot(*LUMA) if want == 1 else 1.0
    # A resized pixel is a weighted mean. By Jensen's inequality, a squared distance then grows at most by the largest
    # total weight of a source pixel, and those totals are the gradient of the resized image's sum.
    with torch.inference_mode(False), torch.enable_grad():
        image = torch.zeros(1, 1, *conversion.source.axes("hw"), dtype=torch.float32, device="cpu", requires_grad=True)
        (totals,) = torch.autograd.grad(conversion.resized(image).sum(), image)
    return colours * math.sqrt(totals.max())
