"""A student, and what can be said of it from public data alone."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.export import to_onnx
from ...core.storage import PathLike, replacing
from ..local.runtime import OnnxFile, seconds_a_row


@dataclass(frozen=True)
class Accuracy:
    """`by_class` has None for a class with no rows."""

    overall: float | None
    by_class: dict[str, float | None]
    rows: int

    @staticmethod
    def of(predicted: torch.Tensor, labels: torch.Tensor, class_names: Sequence[str]) -> "Accuracy":
        counts, hits = (y.bincount(minlength=len(class_names)).tolist() for y in (labels, labels[predicted == labels]))
        by_class = {name: hit / n if n else None for name, hit, n in zip(class_names, hits, counts, strict=True)}
        return Accuracy(sum(hits) / len(labels) if len(labels) else None, by_class, len(labels))


@dataclass(frozen=True)
class Distilled:
    """The student is (`epsilon`, `delta`)-private. Together with all else that the data set has released, to any
    caller, it is (`data_set_epsilon`, `delta`)-private at the time of the run.

    `accuracy` is on held-out public rows. `reused` of the `queries` came from the file `answers`, at no new cost.
    """

    student: nn.Module = field(repr=False)
    example: torch.Tensor = field(repr=False)
    method: str
    epsilon: float
    delta: float
    data_set_epsilon: float
    queries: int
    reused: int
    rows: int
    answers: Path | None
    accuracy: Accuracy
    notes: tuple[str, ...]

    @functools.cached_property
    def onnx(self) -> bytes:
        import onnx_ir as ir

        return bytes(ir.serde.serialize_model(to_onnx(self.student, self.example)).SerializeToString())

    def save(self, path: PathLike) -> None:
        """Write the student as ONNX."""
        with replacing(path) as partial:
            partial.write_bytes(self.onnx)

    def report(self) -> dict[str, Any]:
        """For JSON. `latency` is the seconds that one row takes in ONNX Runtime, on one thread of this machine."""
        plain = {one.name: getattr(self, one.name) for one in fields(self) if one.repr}
        return plain | {
            "answers": self.answers and str(self.answers),
            "accuracy": self.accuracy.overall,
            "accuracy_by_class": self.accuracy.by_class,
            "held_out_rows": self.accuracy.rows,
            "parameters": sum(weight.numel() for weight in self.student.parameters()),
            "bytes": len(self.onnx),
            "latency": seconds_a_row(OnnxFile(self.onnx, threads=1), self.example[:1]),
        }
