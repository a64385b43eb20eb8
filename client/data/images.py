"""Bringing images to the layout, colours and size that a model takes."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from ...core.description import FREE, Input, fits
from ...protos.errors import WrongShape
from .options import DataOptions, option

Layout = Literal["chw", "hwc", "hw"]
_CHANNELS = (1, 3, 4)
# Anything smaller is more likely a row of a table or a short series than a picture.
_SMALLEST_SIDE = 8
LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow and torchvision


def image_layout(spec: Input) -> Layout | None:
    """How a model's input holds an image, or None if its shape is not that of one. Flat rows give None."""
    if not _holds_pixels(spec):
        return None
    if len(spec.shape) == 2:
        return "hw" if spec.shape == (FREE, FREE) or min(spec.shape) >= _SMALLEST_SIDE else None
    return next(iter(_layouts(spec.shape)), None)


def channels_first(x: torch.Tensor, layout: str | None) -> torch.Tensor:
    """A batch of images as [rows, channels, height, width]. Rows with no layout stay as they are."""
    return x[:, None] if layout == "hw" else x.movedim(3, 1) if layout == "hwc" else x


def laid_out(images: torch.Tensor, layout: str | None) -> torch.Tensor:
    """Undo `channels_first`."""
    return images[:, 0] if layout == "hw" else images.movedim(1, 3) if layout == "hwc" else images


@dataclass(frozen=True)
class Frame:
    """The layout and the measures of an image; height and width may be FREE."""

    layout: str
    channels: int
    height: int
    width: int

    @staticmethod
    def of(shape: tuple[int, ...], layout: str) -> "Frame":
        sizes = dict(zip(layout, shape, strict=True))
        return Frame(layout, sizes.get("c", 1), sizes["h"], sizes["w"])

    def axes(self, order: str) -> list[int]:
        return [{"c": self.channels, "h": self.height, "w": self.width}[axis] for axis in order]


@dataclass(frozen=True)
class Conversion:
    """From the data's images to the model's."""

    source: Frame
    target: Frame
    stretch: bool

    def __call__(self, pixels: torch.Tensor, white: float) -> torch.Tensor:
        """Rows of floats in the source's frame, flat or not, to rows in the target's."""
        images = channels_first(pixels.reshape(-1, *self.source.axes(self.source.layout)), self.source.layout)
        return laid_out(self.resized(_recoloured(images, self.target.channels, white)), self.target.layout)

    @property
    def drops_opacity(self) -> bool:
        return self.source.channels == 4 and self.target.channels != 4

    def resized(self, images: torch.Tensor) -> torch.Tensor:
        have, want = self.source.axes("hw"), self.target.axes("hw")
        zoom = max((w / h for h, w in zip(have, want, strict=True) if w != FREE), default=1)
        want = [max(1, round(h * zoom)) if w == FREE else w for h, w in zip(have, want, strict=True)]
        if not self.stretch:
            for axis, h, w in zip((2, 3), have, want, strict=True):
                kept = min(h, max(1, round(w / zoom)))
                images = images.narrow(axis, (h - kept) // 2, kept)
        return (
            images if list(images.shape[2:]) == want else F.interpolate(images, want, mode="bilinear", antialias=True)
        )


def conversion(row: tuple[int, ...], spec: Input, options: DataOptions, what: str) -> Conversion | None:
    """How rows of this shape become the model's images, or None if either side is no image."""
    if not _holds_pixels(spec) or (len(row) == 1 and image_layout(spec) is None):
        return None
    source = _source(row, spec, options, what)
    if source is None or (target := _target(source, spec, options, what)) is None:
        return None
    return Conversion(source, target, options.resize == "stretch")


def square(values: int) -> tuple[int, int] | None:
    """The channels and the side of the square image that has this many values, if there is one."""
    for channels in (1, 3):
        side = math.isqrt(max(values, 0) // channels)
        if side >= _SMALLEST_SIDE and channels * side * side == values:
            return channels, side
    return None


def _holds_pixels(spec: Input) -> bool:
    return spec.dtype == "uint8" or spec.dtype.startswith("float")


def _layouts(shape: tuple[int, ...]) -> list[Layout]:
    if len(shape) == 2:
        return ["hw"]
    ends: dict[Layout, int] = {"chw": 0, "hwc": 2}
    return [layout for layout, axis in ends.items() if len(shape) == 3 and shape[axis] in _CHANNELS]


def _choose(layouts: list[Layout], name: str, options: DataOptions, doubt: str) -> str:
    """The layout that a shape allows, of which the option `name` may have to pick one."""
    given: str | None = getattr(options, name)
    if given in layouts:
        return given
    if len(layouts) > 1:
        raise WrongShape(f"{doubt} could have the channels first or last; set {option(name)} to chw or hwc")
    return layouts[0]


def _frame(spec: Input, options: DataOptions, what: str) -> Frame:
    doubt = f"{what}: the model's images of shape {list(spec.shape)}"
    return Frame.of(spec.shape, _choose(_layouts(spec.shape), "model_layout", options, doubt))


def _source(row: tuple[int, ...], spec: Input, options: DataOptions, what: str) -> Frame | None:
    if len(row) == 1:
        if FREE in spec.shape or math.prod(spec.shape) != row[0]:
            return None
        model = _frame(spec, options, what)
        layouts: list[Layout] = ["hw"] if model.channels == 1 else ["chw", "hwc"]
        layout = _choose(layouts, "layout", options, f"{what}: flat rows of {row[0]} values")
        return Frame(layout, *model.axes("chw"))
    if not (layouts := _layouts(row)):
        return None
    if options.layout not in (None, *layouts):
        raise WrongShape(f"{what}: rows of shape {list(row)} are not {options.layout}, as {option('layout')} says")
    if options.layout is None and fits(row, spec.shape):
        return Frame.of(row, options.model_layout if options.model_layout in layouts else layouts[0])
    return Frame.of(row, _choose(layouts, "layout", options, f"{what}: images of shape {list(row)}"))


def _target(source: Frame, spec: Input, options: DataOptions, what: str) -> Frame | None:
    doubt = f"{what}: the model's input {spec.name!r} of shape {list(spec.shape)}"
    if len(spec.shape) == 1:
        channels, rest = divmod(spec.shape[0], source.height * source.width)
        if not rest and channels in (1, 3, source.channels):
            sides = source.axes("hw")
        elif found := square(spec.shape[0]):
            channels, sides = found[0], [found[1]] * 2
        else:
            return None
        return Frame(
            _choose(["hw"] if channels == 1 else ["chw", "hwc"], "model_layout", options, doubt), channels, *sides
        )
    if image_layout(spec) is None:
        return None
    if options.layout is None and fits(tuple(source.axes(source.layout)), spec.shape):
        frame = Frame.of(spec.shape, source.layout)
    else:
        frame = _frame(spec, options, what)
    if options.size is None:
        return frame
    size = [int(side) for side in (str(options.size).split("x") * 2)[:2]]
    if not fits(tuple(size), (frame.height, frame.width)):
        raise WrongShape(f"{doubt} does not take the {options.size} that {option('size')} asks for")
    return Frame(frame.layout, frame.channels, *size)


def _recoloured(images: torch.Tensor, channels: int, white: float) -> torch.Tensor:
    """[rows, channels, height, width], from images that are grey, RGB or RGBA."""
    if images.shape[1] == channels:
        return images
    if images.shape[1] == 4:
        # The colour under a transparent pixel is arbitrary, so show what a viewer shows: a white page.
        opacity = images[:, 3:] / white
        images = images[:, :3] * opacity + white * (1 - opacity)
    if channels == 1:
        return torch.einsum("nchw,c->nhw", images, images.new_tensor(LUMA))[:, None]
    images = images.expand(-1, 3, -1, -1)
    return F.pad(images, (0, 0, 0, 0, 0, 1), value=white) if channels == 4 else images
