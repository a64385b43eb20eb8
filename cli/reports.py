"""A model's description, for people and for JSON."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from . import output

if TYPE_CHECKING:
    from ..core.description import Description
    from ..oracle.check import ModelReport

_LISTED = 12


def description_fields(model: "Description") -> dict[str, Any]:
    return asdict(model) | {"tunable": [asdict(tensor) for tensor in model.tunable.values()]}


def description_text(model: "Description", **more: Any) -> str:
    from ..core.description import shape_text

    tensors = list(model.tunable.values())
    lines = {
        "model": f"{model.name}, version {model.version}",
        "input": "; ".join(f"{spec.name}: {spec.dtype} {shape_text(spec.shape)}" for spec in model.inputs),
        "output": f"{model.classes:,} classes" if model.classes else f"values {shape_text(model.output_shape)}",
        "losses": ", ".join(model.losses),
        "answers": ", ".join(
            [*model.queries, *["outputs"] * model.outputs_shared, *["weights"] * model.weights_shared]
        ),
        "runs_on": f"{model.device}, by the {model.path} path",
        **more,
        "tunable": f"{sum(tensor.size for tensor in tensors):,} values in {len(tensors)} tensors"
        if tensors
        else "none",
    }
    listed = [f"  {tensor.name} {list(tensor.shape)}" for tensor in tensors[:_LISTED]]
    rest = [f"  and {len(tensors) - _LISTED} more, which --json lists"] if len(tensors) > _LISTED else []
    return "\n".join([output.table(lines), *listed, *rest])


def report_fields(report: "ModelReport") -> dict[str, Any]:
    return description_fields(report.description) | {k: v for k, v in asdict(report).items() if k != "description"}


def report_text(report: "ModelReport") -> str:
    text = description_text(report.description, output_kind=report.output_kind, precision=report.precision)
    return "\n".join([text, *(f"note: {note}" for note in report.notes), *(f"exposed by {e}" for e in report.exposes)])
