"""Refusing sensitive data that is also given as public, and so would be in the auxiliary teacher without any noise."""

import hashlib
import itertools
from collections import Counter
from pathlib import Path

import torch

from ...protos.errors import InvalidArgument
from ..data import Data
from ..data.rows import Array
from ..local.public import paths_of

# A row with this many different values, such as an image, is no other person's by chance.
_DISTINCTIVE = 16
# Of plainer rows, how unlikely the number that is shared must be, if both sets are samples of one population.
_BY_CHANCE = 1e-4
_REMEDY = "public rows are not protected, so give each row as one or the other"


def require_other_files(public: Data, sensitive: Data) -> None:
    """Refuse one object, file or folder as both, and a sensitive one that is given twice."""
    if public is sensitive:
        raise InvalidArgument(f"the same data is given as public and as sensitive; {_REMEDY}")
    known, hidden = ([Path(path).expanduser() for path in paths_of(data)] for data in (public, sensitive))
    for one, other in itertools.product(known, hidden):
        if _same_or_nested(one, other):
            raise InvalidArgument(f"the public {one} and the sensitive {other} hold the same rows; {_REMEDY}")
    for one, other in itertools.combinations(hidden, 2):
        if _same_or_nested(one, other):
            raise InvalidArgument(f"the sensitive {one} and {other} hold the same rows; give each row once")


def _same_or_nested(one: Path, other: Path) -> bool:
    if not (one.exists() and other.exists()):
        return one == other
    if one.is_dir() and other.is_dir():
        one, other = one.resolve(), other.resolve()
        return one.is_relative_to(other) or other.is_relative_to(one)
    return one.samefile(other)


def row_digests(x: Array) -> list[str]:
    """Hash each row's values. Adding 0 turns −0.0 into 0.0, since a table's cell -0 may be read as either."""
    return [hashlib.sha256((row + 0).tobytes()).hexdigest()[:32] for row in x]


class Overlap:
    """It is shown the sensitive rows as they are read, and compares them with the `public` ones."""

    def __init__(self, public: torch.Tensor, rows: int) -> None:
        self._public = Counter(row_digests(public.numpy()))
        self._sensitive = [""] * rows

    def add(self, indices: torch.Tensor, x: torch.Tensor) -> None:
        for place, (row, digest) in enumerate(zip(indices.tolist(), row_digests(x.numpy()), strict=True)):
            self._sensitive[row] = digest
            if digest in self._public and len(x[place].unique()) >= _DISTINCTIVE:
                raise InvalidArgument(f"sensitive row {row} is in the public data too; {_REMEDY}")

    def require_none(self) -> None:
        """Once all rows are added, refuse more equal rows than different people have by chance.

        If both sets are samples of one population, the two copies of a row that occurs twice fall on either side
        independently. Then pairs within each set say how many to expect across them.
        """
        from scipy.special import bdtrc

        sensitive = Counter(self._sensitive)
        pairs = [digest for digest, count in (self._public + sensitive).items() if count == 2]
        across = sum(self._public[digest] == 1 for digest in pairs)
        share = self._public.total() / (self._public.total() + sensitive.total())
        if sensitive == self._public or bdtrc(across - 1, len(pairs), 2 * share * (1 - share)) < _BY_CHANCE:
            shared = [row for row, digest in enumerate(self._sensitive) if digest in self._public]
            raise InvalidArgument(
                f"{len(shared):,} sensitive rows, such as row {shared[0]}, are in the public data too; {_REMEDY}"
            )
