"""How near a denoiser's output is to the clean row.

A denoiser could earn certificates by drawing one stock picture for each class. PSNR shows that the model still decides.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..client import RemoteModel
from ..client.data import Rows, batches
from ..core.front_end import FrontEnd, mixes_rows
from ..core.noise import Noise
from ..core.pictures import Plotted
from ..protos.errors import InvalidArgument, WrongShape
from .denoisers import layout_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS, _SHOWN = 1000, 8


@dataclass(frozen=True)
class Fidelity(Plotted):
    """PSNR is in dB, with the data's range, `low` to `high`, as the peak. `denoised` is None with no local front-end.

    `examples` holds a few rows, [rows, *row], under "clean", "noisy" and "denoised".
    """

    low: float
    high: float
    noisy: float
    denoised: float | None
    examples: dict[str, torch.Tensor]
    layout: str | None

    def plot(self) -> "Figure":
        """Images as pictures, and other rows as lines."""
        from matplotlib.figure import Figure

        columns, lines = len(self.examples["clean"]), len(self.examples)
        figure = Figure(figsize=(1.25 * columns + 0.8, 1.25 * lines), layout="constrained")
        decibels = {"noisy": self.noisy, "denoised": self.denoised}
        for panels, (kind, rows) in zip(
            figure.subplots(lines, columns, squeeze=False), self.examples.items(), strict=True
        ):
            panels[0].set_ylabel(kind + (f"\n{decibels[kind]:.1f} dB" if kind in decibels else ""))
            for panel, row in zip(panels, (rows - self.low) / (self.high - self.low or 1.0), strict=True):
                panel.set(xticks=[], yticks=[])
                if self.layout:
                    pixels = row.movedim(0, 2) if self.layout == "chw" else row
                    pixels = pixels if pixels.ndim == 2 else pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0]
                    panel.imshow(pixels.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1)
                else:
                    panel.plot(row.flatten().numpy(), linewidth=0.8)
                    panel.set_ylim(-0.5, 1.5)
        return figure


def fidelity(view: RemoteModel, rows: Rows, indices: torch.Tensor, name: str, sigma: float) -> Fidelity:
    """Of the view's own front-ends, on up to 1,000 rows. It makes no queries."""
    indices = indices[torch.linspace(0, len(indices) - 1, min(len(indices), _MOST_ROWS)).long()]

    def three(indices: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = rows.take(indices).inputs
        noisy = Noise(name, sigma, indices).added(inputs[name])[0]
        found = {"clean": inputs[name], "noisy": noisy}
        found |= {"denoised": view.fronted(inputs | {name: noisy})[name]} if name in dict(view.fronts) else {}
        return {kind: x.float() for kind, x in found.items()}

    low, high, errors = math.inf, -math.inf, dict[str, float]()
    for places, _ in batches(rows, indices, view.description):
        found = three(indices[places])
        clean = found.pop("clean")
        low, high = min(low, float(clean.min())), max(high, float(clean.max()))
        for kind, x in found.items():
            errors[kind] = errors.get(kind, 0.0) + float((x - clean).square().mean()) * len(places) / len(indices)
    psnr = {kind: 10 * math.log10(((high - low) or 1.0) ** 2 / max(error, 1e-300)) for kind, error in errors.items()}
    examples = three(indices[torch.linspace(0, len(indices) - 1, min(len(indices), _SHOWN)).long()])
    return Fidelity(low, high, psnr["noisy"], psnr.get("denoised"), examples, layout_of(examples["clean"]))


def require_sound(name: str, module: nn.Module, sample: torch.Tensor) -> None:
    """A caller's denoiser that could not be used in the end must fail before anything is spent."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InvalidArgument("the denoiser has no parameters to learn")
    try:
        with torch.no_grad():
            shape = module.eval()(sample[:2]).shape
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise WrongShape(
            f"the denoiser must map a batch of shape {list(sample[:2].shape)} to one like it: {error}"
        ) from error
    if shape != sample[:2].shape:
        raise WrongShape(f"the denoiser turns rows of shape {list(sample.shape[1:])} into {list(shape[1:])}")
    require_independent(FrontEnd.from_module(name, module, sample), sample)


def require_independent(front: Callable[[torch.Tensor], torch.Tensor], sample: torch.Tensor) -> None:
    if mixes_rows(front, sample):
        raise InvalidArgument("the front-end mixes the rows of a batch or is random, so its votes are not independent")
