"""A guess at the axis of each value that holds the rows, in a graph whose batch size is fixed.

Attention and recurrent layers move the rows behind the time steps, and merge them with the heads. With one row the
shapes cannot always tell, so whatever is built on this guess has to be checked.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from .graph import name_of
from .survey import Survey

RECURRENT = ("LSTM", "GRU", "RNN")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

Shape = tuple[int, ...]


class _Place(NamedTuple):
    """Along `axis`, the run of rows comes `repeats` times: that is T for an axis of T × rows."""

    axis: int
    repeats: int = 1


def rows_axes(graph: ir.Graph, facts: Survey) -> dict[ir.Value, int]:
    """For the values that come from the data."""
    places = dict.fromkeys(graph.inputs, _Place(0))

    def shape(value: ir.Value) -> Shape:
        return facts.shape(name_of(value))

    for node in graph:
        moving = [value for value in node.inputs if value is not None and value in places]
        if not moving or node.op_type in ("Shape", "Size"):
            continue
        source = moving[0] if node.op_type in (*_RESHAPES, "Gather") else max(moving, key=lambda x: len(shape(x)))
        for made in node.outputs:
            places[made] = _moved(node, source, places[source], shape(source), shape(made), facts.rows)
    return {value: place.axis for value, place in places.items()}


def _moved(node: ir.Node, source: ir.Value, place: _Place, old: Shape, new: Shape, rows: int) -> _Place:
    axis, growth = place.axis, len(new) - len(old)
    if not old or not new:
        return _Place(0)
    if node.op_type in _RESHAPES:
        return _reshaped(math.prod(old[:axis]) * place.repeats, new, rows)
    if node.op_type in RECURRENT:
        return _Place(len(new) - 2)
    if node.op_type == "Transpose":
        axis = list(node.attributes.get_ints("perm") or reversed(range(len(old)))).index(axis)
    elif node.op_type == "Gather" and source is not node.inputs[0]:
        axis += max(0, node.attributes.get_int("axis", 0))
    elif node.op_type == "Gather":
        axis += growth if axis > node.attributes.get_int("axis", 0) % len(old) else 0
    elif axis:
        axis += growth  # operands broadcast from the right
    return place._replace(axis=min(max(axis, 0), len(new) - 1))


def _reshaped(outside: int, shape: Shape, rows: int) -> _Place:
    """A reshape keeps the order of values, and so the number of times that the run of rows comes."""
    before = 1
    for axis, size in enumerate(shape):
        through = before * size
        # A single row between two axes could be in either. It is taken to lead the second, unless that is the features.
        between = rows == 1 and through == outside > before and axis < len(shape) - 2
        if through >= outside * rows and not between:
            return _Place(axis, max(1, outside // before))
        before = through
    return _Place(0)
