"""What running a graph shows: the type and shape of every value, and whether rows and runs affect one another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir
import torch

from ...core.trial import ROWS, Trial, agree
from .graph import TORCH_DTYPES, downstream, name_of
from .growth import Batch, Growth, RowSizes, growths
from .session import Session

# These mix rows, though a trial batch may happen not to show it.
_MIXING = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_RECURRENT = ("DynamicQuantizeLSTM", "GRU", "LSTM", "Loop", "RNN", "Scan")


class Fact(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Survey:
    """`values` are at `rows` rows. `by_row` names those whose first axis is the batch's.

    `weights` is a count. A `recurrent` graph may read them again for each position of a row, with no value to show it.
    """

    rows: int
    values: Mapping[str, Fact]
    by_row: frozenset[str]
    growths: tuple[Growth, ...]
    weights: int
    recurrent: bool
    independent_rows: bool
    repeatable: bool

    def row_sizes(self, inputs: Batch) -> RowSizes:
        """For rows of these shapes, which may differ from those surveyed where inputs have free dimensions."""
        return RowSizes(*(max(column) for column in zip(*(one.at(inputs) for one in self.growths), strict=True)))

    def shape(self, name: str) -> tuple[int, ...]:
        return self.values[name].shape if name in self.values else ()

    def size(self, name: str) -> int:
        return math.prod(self.values[name].shape) if name in self.values else 0


def mixes_rows(graph: ir.Graph) -> bool:
    return any(node.op_type in _MIXING for node in graph.all_nodes())


def survey(model: ir.Model, trial: Trial) -> Survey:
    """Every value is compared, not only the output, which may be saturated on made-up rows."""
    graph = model.graph
    session = Session(model, outputs=[value for node in graph for value in node.outputs if value.name], optimise=False)

    def run(batch: Batch) -> Batch:
        return {**batch, **session(batch)}

    batch, rows = trial.batch(), trial.fixed_rows or ROWS
    first = run(batch)
    facts = {name: Fact(value.dtype, tuple(value.shape)) for name, value in first.items()}
    for name, value in graph.initializers.items():
        if (tensor := value.const_value) is not None and tensor.dtype in TORCH_DTYPES:
            facts[name] = Fact(TORCH_DTYPES[tensor.dtype], tuple(tensor.shape.numpy()))
    from_data = {name_of(value) for value in downstream(graph, graph.inputs)} & first.keys()
    by_row = {name for name in from_data if first[name].shape[:1] == (rows,)}

    repeatable = all(agree(value, first[name], 1e-6) for name, value in run(batch).items())
    independent = rows == 1 or (repeatable and not mixes_rows(graph))  # a row that is run alone has no neighbours
    pooled: set[str] = set()
    if not trial.fixed_rows:
        fewer = run({name: x[: rows - 1] for name, x in batch.items()})
        by_row = {name for name in by_row if fewer[name].shape == (rows - 1, *first[name].shape[1:])}
        # Another batch size may round another way, and in an int8 model that can be a whole step.
        independent = independent and all(agree(fewer[name], first[name][:-1], 0.05) for name in by_row)
        pooled = {name for name in from_data if fewer[name].shape == first[name].shape}
        del fewer
    if rows > 1 and independent:
        among_others = run(trial.around(batch, 1))
        compared = [name_of(graph.outputs[0])] if trial.fixed_rows else by_row
        independent = all(agree(among_others[name][1], first[name][1], 1e-5) for name in compared)
        # A value that pools the rows may be multiplied by a weight that is 0 now, and that an offset moves.
        independent = independent and all(agree(among_others[name], first[name], 1e-5) for name in pooled)
    sizes = {name: first[name].numel() / rows for name in from_data}
    weights = sum(math.prod(facts[name].shape) for name in graph.initializers if name in facts)
    del first
    return Survey(
        rows=rows,
        values=facts,
        by_row=frozenset(by_row),
        growths=growths(sizes, trial, run),
        weights=weights,
        recurrent=any(node.op_type in _RECURRENT for node in graph.all_nodes()),
        independent_rows=independent,
        repeatable=repeatable,
    )
