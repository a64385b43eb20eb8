"""All that a benchmark has measured. It lives in `results.json`, from which a later one goes on."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...core.storage import PathLike, locked, replacing
from ...protos.errors import BadFile

FORMAT, FORMAT_VERSION = "zoracle.budgets", 1
FILES = ("results.json", "results.csv", "report.html")
Purpose = Literal["trial", "scored", "superseded"]


class Mark(NamedTuple):
    """A point of a curve. A loss that was not finite is None."""

    evaluations: int
    seconds: float
    loss: float | None
    accuracy: float | None


@dataclass(frozen=True)
class Outcome:
    """One run. `evaluations`, `seconds` and `bytes_sent` include its set-up and leave out its `scoring`.

    `knobs` are the settings that tuning may change. Without a `curve`, `status` says why the method could not run.
    """

    task: str
    method: str
    role: str
    purpose: Purpose
    budget: int
    seed: int
    setting: str
    knobs: dict[str, float]
    simulated: bool
    status: str
    evaluations: int = 0
    scoring: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    retreats: int = 0
    curve: list[Mark] = field(default_factory=list)

    @property
    def place(self) -> tuple[object, ...]:
        return self.task, self.method, self.purpose, self.budget, self.seed

    @property
    def final_loss(self) -> float:
        loss = self.curve[-1].loss if self.curve and self.status == "finished" else None
        return math.inf if loss is None else loss


@dataclass
class Results:
    """`tasks` and `studies` hold plain facts by name."""

    folder: Path
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    runs: list[Outcome] = field(default_factory=list)
    studies: dict[str, Any] = field(default_factory=dict)
    _stored: bytes | None = field(default=None, repr=False, compare=False)  # the file, as it was last seen

    @staticmethod
    def open(folder: PathLike, force: bool = False) -> "Results":
        """Go on from what is in the folder or, with `force`, start afresh."""
        folder = Path(folder)
        try:
            (folder / "work").mkdir(parents=True, exist_ok=True)
            with locked(folder / FILES[0] if force else None):
                for saved in [*(folder / "work").rglob("*")] if force else ():
                    if saved.suffix in (".checkpoint", ".votes", ".journal"):
                        saved.unlink()
            stored = _stored(folder)
        except OSError as error:
            raise BadFile(f"cannot use {folder} as a folder: {error.strerror}") from None
        file, there = folder / FILES[0], [name for name in FILES if (folder / name).exists()]
        if force or not there:
            return Results(folder, _stored=stored)
        try:
            saved = json.loads(stored or b"")
            if saved["format"] != FORMAT:
                raise KeyError("format")
            if (version := saved["version"]) <= FORMAT_VERSION:
                runs = [Outcome(**run | {"curve": [Mark(*mark) for mark in run["curve"]]}) for run in saved["runs"]]
                return Results(folder, dict(saved["tasks"]), runs, dict(saved["studies"]), stored)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise BadFile(
                f"{folder / there[0]} is not from this benchmark; choose another folder, or add --force"
            ) from None
        raise BadFile(f"{file} has format {version}; upgrade zoracle to read it")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other benchmarks out of the folder, and take in what they have measured since it was opened."""
        with locked(self.folder / FILES[0]):
            if _stored(self.folder) not in (self._stored, None):
                vars(self).update(vars(Results.open(self.folder)))
            yield

    def save(self, summary: Any = None) -> None:
        fields = {"format": FORMAT, "version": FORMAT_VERSION, "summary": summary, "tasks": self.tasks}
        fields |= {"studies": self.studies, "runs": [vars(run) for run in self.runs]}
        # JSON has no NaN or infinity.
        plain = json.loads(json.dumps(fields, default=asdict), parse_constant=lambda _: None)
        with replacing(self.folder / FILES[0]) as partial:
            partial.write_bytes(stored := json.dumps(plain).encode())
        self._stored = stored


def _stored(folder: Path) -> bytes | None:
    return (folder / FILES[0]).read_bytes() if (folder / FILES[0]).exists() else None
