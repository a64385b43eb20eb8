"""The labels that a converted scikit-learn or LightGBM classifier gives its columns."""

from collections.abc import Sequence

import onnx_ir as ir

from ...protos.errors import BadModel

Labels = Sequence[int | float | str]

_LISTS = ("classlabels_int64s", "classlabels_ints", "classlabels_strings")
_SHOWN = 12


def class_labels(graph: ir.Graph) -> Labels:
    """From a ZipMap, from a table that an ArgMax looks up, or from the classifier's own node. Empty if it has none."""
    for node in reversed(graph):
        for name in _LISTS:
            if name in node.attributes and node.attributes[name].value:
                return list(node.attributes[name].value)
        if node.op_type in ("ArrayFeatureExtractor", "Gather"):
            table, index = node.inputs
            chooser = index.producer() if index is not None else None
            tensor = ir.convenience.get_const_tensor(table) if table is not None else None
            if tensor is not None and len(tensor.shape) == 1 and chooser is not None and chooser.op_type == "ArgMax":
                return [item.decode() if isinstance(item, bytes) else item for item in tensor.numpy().tolist()]
    return []


def labels_note(labels: Labels, columns: int, classes: Sequence[int] | None) -> str | None:
    """Callers' labels are column numbers. Other numbers would be taken for those, so the owner must agree to it."""
    if len(labels) != columns or list(labels) == list(range(columns)):
        return None
    served = [labels[column] for column in classes or range(columns)]
    listed = ", ".join(map(str, served[:_SHOWN])) + ", ..." * (len(served) > _SHOWN)
    meaning = f"callers' labels 0 to {len(served) - 1} stand for the model's {listed}"
    if classes is None and not isinstance(labels[0], str):
        raise BadModel(
            f"the model's labels are {listed}, but callers' labels are column numbers, from 0; "
            f"set classes = {list(range(columns))} to serve it so, and tell callers the order"
        )
    return meaning
