"""What a caller may say about data, where the data and the model leave it open."""

import codecs
import math
import re
from dataclasses import dataclass, field, replace

from ...protos.errors import InvalidArgument

_CHOICES = {
    "layout": ("chw", "hwc", "hw"),
    "model_layout": ("chw", "hwc"),
    "resize": ("crop", "stretch"),
    "decimal": (".", ","),
}


@dataclass(frozen=True)
class DataOptions:
    """Each field is also a command-line option, and None leaves it to the data. Lists are separated by commas."""

    label: str | None = None
    """The column, array or key with the targets; "none" reads the data without any."""
    features: str | None = None
    """The columns, arrays or keys that feed the model, in its order."""
    classes: str | None = None
    """The class names in the model's order: a list, a file with one a line, or "sorted"."""
    scale: float | None = None
    """What to divide values by: 255 for pixels from 0 to 255, or 1 to keep them."""
    layout: str | None = None
    """The axes of the data's images: chw, hwc or hw."""
    model_layout: str | None = None
    """The axes of the model's images, where its shape does not tell: chw or hwc."""
    size: str | None = None
    """The size of images for a model that takes any: 224, or height by width as in 240x320."""
    resize: str | None = None
    """How an image of other proportions is fitted: crop (the default) or stretch."""
    header: bool | None = None
    """Whether a CSV file's first row names its columns."""
    delimiter: str | None = None
    """The character between a CSV file's cells, or "tab"."""
    decimal: str | None = None
    """A CSV file's decimal mark: a point or a comma."""
    encoding: str | None = None
    """A CSV file's text encoding; UTF-8 by default."""
    root: str | None = None
    """The folder of torchvision's data sets; ~/.cache/zoracle/data by default."""
    download: bool | None = None
    """Whether torchvision may download a data set that is missing."""
    # A fingerprint holds these options' repr, and covers the columns that were read anyway.
    ignore: str | None = field(default=None, repr=False)
    """Columns, arrays, keys, or names at the top of a folder of images, to pass over where the data has them."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InvalidArgument(f"{option(name)} is {value!r}; use {' or '.join(map(repr, choices))}")
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise InvalidArgument(f"{option('scale')} is {self.scale}; it must be a positive number")
        if self.size is not None and not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)?", str(self.size)):
            raise InvalidArgument(f"{option('size')} is {self.size!r}; write it as 224 or 240x320")
        if self.delimiter not in (None, "tab") and len(self.delimiter or "") != 1:
            raise InvalidArgument(f"{option('delimiter')} is {self.delimiter!r}; use one character, or 'tab'")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InvalidArgument(f"{option('encoding')} is {self.encoding!r}; try cp1252 or utf-16") from None

    @property
    def unlabelled(self) -> bool:
        return self.label == "none"

    def without_labels(self) -> "DataOptions":
        """For a job that needs none. A label that is named stays, since it tells which column is no feature."""
        return replace(self, label=self.label or "none")


def option(name: str) -> str:
    """An option as messages name it, for callers of the library and of the command line alike."""
    return f"the option {name} (--{name.replace('_', '-')})"


def listed(text: str) -> list[str]:
    return [part.strip() for part in str(text).split(",")]


def some(names: list[str]) -> str:
    """Names for a message, which must stay short however many there are."""
    return ", ".join(map(repr, names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
