"""Public data, of which only some rows may have labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...core.chunks import at_once
from ...core.description import FREE, Description, Input
from ...protos.errors import InvalidArgument, TooLarge, WrongDtype, WrongLabel, WrongShape
from ..data import Data, DataOptions, Rows, as_rows
from ..data.rows import digest, require_alike
from ..data.sources import Location
from ..data.targets import listed_classes
from ..data.views import require_same_names

UNLABELLED = -1
_LARGEST_BYTES = 16 << 30


@dataclass(frozen=True)
class Public:
    """`x` is [rows, *the input's shape]. `y` is [rows], with UNLABELLED where a row has no label."""

    x: torch.Tensor
    y: torch.Tensor
    feature_names: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: torch.Tensor) -> "Public":
        return replace(self, x=self.x[rows], y=self.y[rows])

    @property
    def labelled(self) -> torch.Tensor:
        return (self.y != UNLABELLED).nonzero()[:, 0]

    @property
    def fingerprint(self) -> str:
        return digest(self.x.numpy(), self.y.numpy())


def classifier(spec: Input, classes: int) -> Description:
    """Enough of a model for data to be fitted to."""
    return Description("", "", (spec,), (classes,), classes, ("cross_entropy",))


def classified_rows(data: Data, spec: Input, class_names: Sequence[str], options: DataOptions) -> Rows:
    """Rows whose labels follow a fixed list, whichever of its classes they hold."""
    return as_rows(data, classifier(spec, len(class_names)), with_classes(options, class_names))


def with_classes(options: DataOptions, class_names: Sequence[str]) -> DataOptions:
    return replace(options, classes=",".join(class_names))


def read_public(data: Data, spec: Input, class_names: Sequence[str], options: DataOptions) -> Public:
    """A row has no label if its label is −1, or if it comes from one of a list of sources that has none."""
    if options.classes not in (None, "sorted"):
        class_names = names_of(str(options.classes), len(class_names))
    # The label −1 is read as one more class, unless it names a real one.
    names = [*class_names, *([] if str(UNLABELLED) in class_names else [str(UNLABELLED)])]
    xs: list[torch.Tensor] = []
    ys, features = [], []
    for part in _parts(data):
        rows = _numbered_or_named(part, spec, names, options)
        first = rows.take(torch.arange(1)).inputs[spec.name]
        require_alike(first.shape[1:], (xs or [first])[0].shape[1:], "x", rows.source, "the data before it")
        if sum(x.nbytes for x in xs) + first.nbytes * len(rows) > _LARGEST_BYTES:
            raise TooLarge(f"public data is held in memory, and this is over the limit of {_LARGEST_BYTES >> 30} GiB")
        features.append((rows.source, rows.feature_names))
        for indices in torch.arange(len(rows)).split(at_once(first.numel())):
            # Paid answers are found again by these rows, so random transforms must give the same ones in every run.
            inputs, y = rows.take(indices, seed=len(xs))
            if y is not None and y.ndim != 1:
                raise WrongLabel(f"{rows.source}: give one label for each row, or -1 for a row that has none")
            xs.append(inputs[spec.name])
            ys.append(
                torch.full((len(indices),), UNLABELLED) if y is None else y.where(y < len(class_names), UNLABELLED)
            )
    require_same_names("features", features)
    return Public(torch.cat(xs), torch.cat(ys), next((names for _, names in features if names), ()))


def names_of(classes: int | str | Sequence[str], count: int | None = None) -> tuple[str, ...]:
    """Class names from their number, from a list, or from text: a number, a list with commas, or a file's path."""
    if isinstance(classes, int) or (isinstance(classes, str) and classes.isdecimal()):
        if not 2 <= int(classes) <= 100_000:
            raise InvalidArgument(f"classes is {classes}; there must be from 2 to 100,000")
        classes = [str(label) for label in range(int(classes))]
    if not isinstance(classes, str) and any("," in str(name) for name in classes):
        raise InvalidArgument("the name of a class cannot hold a comma")
    names = listed_classes(classes if isinstance(classes, str) else ",".join(map(str, classes)), count)
    if len(names) < 2 or any("," in name or not name for name in names):
        raise InvalidArgument("classes needs two names or more, and none that is empty or holds a comma")
    return tuple(names)


def input_of(data: Data, class_names: Sequence[str], options: DataOptions) -> Input:
    """What a model for this data takes: [channels, height, width] for images, and otherwise flat rows."""
    part, names = _parts(data)[0], [*dict.fromkeys([*class_names, str(UNLABELLED)])]
    refusals: list[InvalidArgument] = []
    # Pixels become colour. Floats of another range are taken only in a shape that needs no conversion.
    for shape in ((3, FREE, FREE), (1, FREE, FREE), (FREE, FREE), (FREE,), (FREE, FREE, FREE)):
        try:
            rows = _numbered_or_named(part, Input("x", "float32", shape), names, options)
            break
        except (WrongShape, WrongDtype) as error:
            refusals.append(error)
    else:
        told = next((error for error in refusals if "set the option" in str(error)), refusals[-1])
        raise type(told)(f"{told}; or set input_shape (--input-shape) to the shape of a row")
    x = rows.take(torch.linspace(0, len(rows) - 1, min(len(rows), 64)).long()).inputs["x"]
    grey = not refusals and bool((x == x[:, :1]).all())
    return Input("x", "float32", (1, *x.shape[2:]) if grey else tuple(x.shape[1:]))


def paths_of(data: Data) -> list[Location]:
    """Give the files and folders that the data consists of, or none if it is in memory."""
    parts = data if isinstance(data, list | tuple) else [data]
    paths = [part for part in parts if isinstance(part, str | os.PathLike)]
    return paths if len(paths) == len(parts) else []


def _parts(data: Data) -> Sequence[Data]:
    return paths_of(data) or [data]


def _numbered_or_named(data: Data, spec: Input, names: Sequence[str], options: DataOptions) -> Rows:
    """Labels may be the classes' names, or their places in the list."""
    try:
        return classified_rows(data, spec, names, options)
    except WrongLabel as error:
        numbers = [name if name == str(UNLABELLED) else str(place) for place, name in enumerate(names)]
        if any(name.lstrip("-").isdecimal() for name in names if name != str(UNLABELLED)):
            raise
        try:
            return classified_rows(data, spec, numbers, options)
        except WrongLabel:
            raise error from None
