"""A model's description, for people and for JSON."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from . import output

if TYPE_CHECKING:
    from ..client import RemoteModel
    from ..core.description import Description
    from ..core.privacy import PrivateBudget
    from ..core.private_query import PrivateDescription
    from ..oracle.server.check import ModelReport

_LISTED = 12


def description_fields(model: "Description") -> dict[str, Any]:
    return asdict(model) | {"tunable": [asdict(tensor) for tensor in model.tunable.values()]}


def description_text(model: "Description", **more: Any) -> str:
    from ..core.description import shape_text

    tensors = list(model.tunable.values())
    lines = {
        "model": f"{model.name}, version {model.version}",
        "input": _inputs(model),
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
    return "\n".join([output.table(output.spaced(lines)), *listed, *rest])


def described(model: "RemoteModel") -> tuple[dict[str, Any], str]:
    """A connected model and what is left to spend on it, for JSON and for people."""
    from ..client.backends.private import Teachers

    left = model.remaining
    more: dict[str, Any] = {"evaluations_left": "no limit" if left is None else left}
    if isinstance(model.backend, Teachers):
        about, budget = model.backend.about, model.backend.budget
        return private_fields(about, budget) | {"remaining": left}, private_text(about, budget, **more)
    return description_fields(model.description) | {"remaining": left}, description_text(model.description, **more)


def report_fields(report: "ModelReport") -> dict[str, Any]:
    return description_fields(report.description) | {k: v for k, v in asdict(report).items() if k != "description"}


def report_text(report: "ModelReport") -> str:
    text = description_text(report.description, output_kind=report.output_kind, precision=report.precision)
    return "\n".join([text, *(f"note: {note}" for note in report.notes), *(f"exposed by {e}" for e in report.exposes)])


def private_fields(about: "PrivateDescription", budget: "PrivateBudget") -> dict[str, Any]:
    spending = {name: getattr(budget, name) for name in ("delta", "epsilon", "epsilon_spent", "epsilon_remaining")}
    private = {name: value for name, value in vars(about).items() if name not in ("model", "training_mu")}
    return description_fields(about.model) | private | spending | {"training_epsilon": about.training_epsilon or None}


def private_text(about: "PrivateDescription", budget: "PrivateBudget", notes: tuple[str, ...] = (), **more: Any) -> str:
    from ..core.privacy import rounded_down

    model = about.model
    lines = {
        "private_model": f"{model.name}, version {model.version}",
        "input": _inputs(model),
        "output": f"{model.classes:,} classes",
        "answers": ", ".join(model.queries),
        "teachers": f"1, by DP-SGD at epsilon {about.training_epsilon:.3g}" if about.training_mu else about.teachers,
        "budget": f"epsilon {budget.epsilon:.3g} at delta {budget.delta:g}, for the whole data set",
        "epsilon_spent": budget.epsilon_spent,
        "epsilon_remaining": rounded_down(budget.epsilon_remaining),
    }
    return "\n".join([output.table(output.spaced(lines | more)), *(f"note: {note}" for note in notes)])


def _inputs(model: "Description") -> str:
    from ..core.description import shape_text

    return "; ".join(f"{spec.name}: {spec.dtype} {shape_text(spec.shape)}" for spec in model.inputs)
