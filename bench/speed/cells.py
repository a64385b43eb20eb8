"""What is timed."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...protos.errors import InvalidArgument

Kind = Literal["mix", "coordinates", "directions", "central", "inputs", "losses", "votes", "private"]


@dataclass(frozen=True)
class Cell:
    """`passes` over the `rows`: probes, noisy draws or teachers. Coordinates are shared out as `tune` does it."""

    model: str
    work: Kind
    rows: int
    passes: int = 1

    @property
    def name(self) -> str:
        return f"{self.model}/{self.work}/{self.rows}"


# On a GPU this cell has all 28,000 probes, which would take a CPU a quarter of an hour.
STANDARD_MIX = Cell("resnet20-batch", "mix", 128, 600)

# The mix comes first, so that it meets a cold cache. The model "trained" is a file that the user gives.
TRAINED = "trained"
CELLS = (
    STANDARD_MIX,
    Cell("resnet20-batch", "coordinates", 16, 256),
    Cell("resnet20-batch", "directions", 128, 2),
    Cell("resnet32-batch", "mix", 96, 300),
    Cell("mlp", "coordinates", 1, 1024),
    Cell("mlp", "coordinates", 128, 4096),
    Cell("mlp", "coordinates", 1024, 256),
    Cell("mlp", "directions", 128, 128),
    Cell("mlp", "private", 1024, 100),
    Cell("cnn", "coordinates", 16, 1024),
    Cell("cnn", "inputs", 16, 192),
    Cell("cnn", "votes", 1, 10_000),
    Cell("cnn", "private", 128, 100),
    Cell("cnn-batch", "coordinates", 128, 256),
    Cell("resnet20", "coordinates", 1, 256),
    Cell("resnet20", "coordinates", 16, 450),
    Cell("resnet20", "coordinates", 1024, 4),
    Cell("resnet20", "directions", 16, 32),
    Cell("resnet20", "central", 16, 16),
    Cell("resnet20", "inputs", 16, 64),
    Cell("resnet20", "losses", 1024),
    Cell("resnet20-int8", "inputs", 16, 64),
    Cell("resnet20-int8", "losses", 1024),
    Cell("resnet56", "coordinates", 16, 256),
    Cell("resnet56", "inputs", 128, 2),
    Cell("resnet56", "votes", 16, 32),
    Cell("resnet50", "coordinates", 1, 256),
    Cell("resnet50", "inputs", 1, 16),
    Cell("resnet50", "losses", 16),
    Cell("mobilenet", "coordinates", 1, 256),
    Cell("mobilenet", "inputs", 16, 4),
    Cell("vit", "coordinates", 1, 256),
    Cell("vit", "losses", 1),
    Cell("distilbert", "coordinates", 1, 256),
    Cell("distilbert", "directions", 16, 2),
    Cell("distilbert", "central", 16, 1),
    Cell(TRAINED, "coordinates", 16, 450),
    Cell(TRAINED, "central", 16, 16),
    Cell(TRAINED, "inputs", 16, 64),
)


def chosen(globs: Sequence[str], *, trained: bool) -> list[Cell]:
    """`trained` says whether there is a file for those cells."""
    cells = [cell for cell in CELLS if trained or cell.model != TRAINED]
    for glob in globs:
        if fnmatch.filter([cell.name for cell in cells], glob):
            continue
        if fnmatch.filter([cell.name for cell in CELLS], glob):
            raise InvalidArgument(f"the cells {glob!r} need a trained model and its data; give --trained and --data")
        raise InvalidArgument(f"no cell matches {glob!r}; try a name like {STANDARD_MIX.name}, or '*/mix/*'")
    return [cell for cell in cells if not globs or any(fnmatch.fnmatch(cell.name, glob) for glob in globs)]
