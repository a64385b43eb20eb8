"""What `certify` gives: a label and a radius for each row, with the terms under which they hold."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pydantic import TypeAdapter, ValidationError

from ..core.cells import write_csv
from ..core.losses import NO_LABEL
from ..core.pictures import Plotted
from ..core.storage import PathLike, replacing
from ..protos.errors import BadFile, InvalidArgument

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT, FORMAT_VERSION = "zoracle.certificates", 1
_COLUMNS = ("labels", "radii", "rows", "votes", "draws", "targets")


@dataclass(frozen=True)
class Terms:
    """`version` covers any mounted plugin, and `plugin` is the digest of the caller's own. `data` is that of the rows.

    `radii` are those that were asked about; a `sequential` run's certificates are tight only near them.
    """

    model: str
    version: str
    plugin: str | None
    input: str
    units: str
    sigma: float
    n: int
    n0: int
    alpha: float
    radii: tuple[float, ...]
    sequential: bool
    data: str


@dataclass(frozen=True)
class Certificates(Plotted):
    """`labels` is −1, and `radii` 0, where the smoothed model abstains. The chosen class had `votes` of `draws`.

    `rows` are their numbers in the data, and `targets` its labels, if any. `secret` gives the same noise again.
    """

    labels: torch.Tensor
    radii: torch.Tensor
    rows: torch.Tensor = field(repr=False)
    votes: torch.Tensor = field(repr=False)
    draws: torch.Tensor = field(repr=False)
    targets: torch.Tensor | None = field(repr=False)
    terms: Terms
    secret: str = field(repr=False)

    @property
    def evaluations(self) -> int:
        return int((self.draws + self.terms.n0).sum())

    @property
    def abstained(self) -> float:
        return float((self.labels == NO_LABEL).double().mean())

    def certified(self, radius: float = 0.0) -> float:
        """The share of rows that are certified at `radius`, whatever their label."""
        return float(((self.labels != NO_LABEL) & (self.radii >= radius)).double().mean())

    def accuracy(self, radius: float = 0.0) -> float:
        """The share of rows that are certified at `radius` with the right label."""
        if self.targets is None:
            raise InvalidArgument("the data had no labels, so there is no accuracy; see `certified`")
        return float(((self.labels == self.targets) & (self.radii >= radius)).double().mean())

    def save(self, path: PathLike) -> None:
        """As JSON."""
        columns = {name: None if (x := getattr(self, name)) is None else x.tolist() for name in _COLUMNS}
        whole = {"format": FORMAT, "version": FORMAT_VERSION, "terms": asdict(self.terms), "secret": self.secret}
        with replacing(path) as partial:
            partial.write_text(json.dumps(whole | columns))

    @staticmethod
    def load(path: PathLike) -> "Certificates":
        try:
            whole = json.loads(Path(path).read_bytes())
            if whole["format"] != FORMAT or whole["version"] > FORMAT_VERSION:
                raise BadFile(f"{path} is no file of certificates that this version of zoracle can read")
            terms = TypeAdapter(Terms).validate_python(whole["terms"])
            labels, rows, votes, draws = (torch.tensor(whole[name]) for name in ("labels", "rows", "votes", "draws"))
            targets = None if whole["targets"] is None else torch.tensor(whole["targets"])
            radii = torch.tensor(whole["radii"], dtype=torch.float64)
            if len({x.shape for x in (labels, radii, rows, votes, draws, targets) if x is not None}) > 1:
                raise ValueError("its columns differ in length")
            return Certificates(labels, radii, rows, votes, draws, targets, terms, whole["secret"])
        except BadFile:
            raise
        except ValidationError as error:
            first = error.errors()[0]
            raise BadFile(
                f"cannot read {path} as certificates: {'.'.join(map(str, first['loc']))}: {first['msg']}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadFile(f"cannot read {path} as certificates: {getattr(error, 'strerror', None) or error}") from None

    def write_csv(self, path: PathLike) -> None:
        targets = [None] * len(self.labels) if self.targets is None else self.targets.tolist()
        columns = [x.tolist() for x in (self.rows, self.labels, self.radii, self.votes, self.draws)]
        lines = [
            [row, target, label, radius, None if target is None else int(label == target), votes, draws]
            for target, row, label, radius, votes, draws in zip(targets, *columns, strict=True)
        ]
        write_csv(path, [["row", "target", "label", "radius", "correct", "votes", "draws"], *lines])

    def plot(self, baselines: Mapping[str, "Certificates"] | None = None, name: str = "this model") -> "Figure":
        """Certified accuracy against the radius; without labels, the share of rows that are certified."""
        from matplotlib.figure import Figure

        curves = [(name, self), *(baselines or {}).items()]
        labelled = all(each.targets is not None for _, each in curves)
        figure = Figure(figsize=(5.6, 3.6), layout="constrained")
        panel = figure.subplots()
        for called, each in curves:
            good = each.labels == each.targets if labelled else each.labels != NO_LABEL
            radii = [0.0, *each.radii[good].sort().values.tolist()]
            shares = [count / len(each.labels) for count in reversed(range(len(radii)))]
            label = f"{called}, σ = {each.terms.sigma:g}".replace("$", r"\$").lstrip("_")
            (line,) = panel.step(radii, shares, where="post", label=label, alpha=0.4 if each.terms.sequential else 1)
            if each.terms.sequential:
                score = each.accuracy if labelled else each.certified
                panel.plot(
                    each.terms.radii, [*map(score, each.terms.radii)], "o", color=line.get_color(), clip_on=False
                )
        panel.set(xlabel="ℓ₂ radius", ylabel="certified accuracy" if labelled else "certified", xlim=0, ylim=(0, 1))
        panel.legend(frameon=False)
        return figure
