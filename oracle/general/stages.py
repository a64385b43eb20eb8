"""A graph cut into stages, one wherever a tunable tensor meets the data.

Only values that come from the data cross a cut. What depends on weights or shapes alone is worked out again in each
stage that needs it, so that a stage can run on any number of rows.
"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir
import torch

from ..loading.graph import ONNX_DTYPES, downstream, name_of, operands, upstream
from ..loading.session import Session
from ..loading.survey import Survey


@dataclass(frozen=True)
class Stage:
    """`stackable`: all that it takes from the data has rows first, so several probes can be one batch."""

    session: Session
    weights: frozenset[str]
    stackable: bool


def cut(
    model: ir.Model, tunable: Collection[str], facts: Survey, device: torch.device, *, pads: bool, whole: bool = False
) -> list[Stage]:
    """`whole` makes one stage, which is fed all the tunable tensors. With `pads`, a GPU may pad batches."""
    graph = model.graph
    weights = [graph.initializers[name] for name in tunable]
    from_data = downstream(graph, graph.inputs)
    from_weights = downstream(graph, weights) - from_data
    nodes = [node for node in graph if not from_data.isdisjoint(node.outputs)]
    # Sequences and strings cannot be held between stages.
    opaque = {value for value in from_data if name_of(value) not in facts.values and value.uses()}
    place = {node: number for number, node in enumerate(nodes)}
    last_read = {value: place[node] for node in nodes for value in operands(node) if value in opaque}
    spans = [(place[node], end) for value, end in last_read.items() if (node := value.producer()) is not None]

    runs: list[list[ir.Node]] = []
    for number, node in enumerate(nodes):
        meets = not from_weights.isdisjoint(operands(node)) and not any(a < number <= b for a, b in spans)
        if not runs or (meets and not whole):
            runs.append([])
        runs[-1].append(node)

    stages, wanted, earlier = [], set(graph.outputs), set(from_data)
    for run in reversed(runs):
        made = [value for node in run for value in node.outputs]
        earlier.difference_update(made)
        outputs = [value for value in made if value in wanted]
        read = dict.fromkeys(value for node in upstream(graph, outputs, earlier) for value in operands(node))
        taken = [value for value in read if value in earlier]
        wanted.update(taken)
        for value in taken:
            value.type = ir.TensorType(ONNX_DTYPES[facts.values[name_of(value)].dtype])
        if outputs:
            stackable = facts.by_row.issuperset(map(name_of, (*taken, *outputs)))
            by_row = [*map(name_of, taken)] if pads and stackable and facts.independent_rows else []
            session = Session(model, [*taken, *weights], outputs, device=device, by_row=by_row)
            stages.append(Stage(session, frozenset(session.inputs).intersection(tunable), stackable))
    return stages[::-1]
