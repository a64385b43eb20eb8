"""A whole query, and the limits of one request."""

import math
from dataclasses import replace

from ...protos import oracle_pb2 as pb
from ...protos.codec import MESSAGE_BYTES
from ...protos.errors import InvalidArgument, TooLarge
from ..description import FREE, Description, Input, Limits
from ..offset import LEAST_STEP_VALUES
from ..permissions import not_offered
from ..query import Query
from .moves import checked_noise, checked_offset, checked_probes
from .tensors import checked_inputs, checked_targets

# One value of these says whether a label is the predicted one.
_TELL_LABELS = ("error_rate", "margin")


def checked(query: Query, model: Description) -> Query:
    """The query with its loss named and its tensors in the model's dtypes; or a typed error."""
    inputs = checked_inputs(query.inputs, model)
    loss = query.loss or model.losses[0]
    if loss not in model.losses:
        raise InvalidArgument(f"the model has no loss {loss[:200]!r}; it offers {', '.join(model.losses)}")
    if query.want_labels and not model.classes:
        raise InvalidArgument("the model is not a classifier, so it has no labels")
    if query.want_outputs and not model.outputs_shared:
        raise not_offered(model, "outputs")
    if (query.wants_base or query.probes is not None) == (voting := query.noise is not None):
        raise InvalidArgument("a query for votes can ask for nothing else" if voting else "the query asks for nothing")
    needs_targets = query.want_losses or query.probes is not None
    tells_labels = query.want_labels or voting or (needs_targets and loss in _TELL_LABELS)
    for kind, asked in (("losses", needs_targets), ("labels", tells_labels)):
        if asked and kind not in model.queries:
            raise not_offered(model, kind)
    return replace(
        query,
        inputs=inputs,
        loss=loss,
        targets=checked_targets(query.targets, query.rows, loss, model) if needs_targets else None,
        offset=checked_offset(query.offset, model),
        probes=None if query.probes is None else checked_probes(query.probes, replace(query, inputs=inputs), model),
        noise=None if query.noise is None else checked_noise(query.noise, query.rows, model),
        label_draws=model.label_draws,
    )


def require_within_limits(query: Query, model: Description) -> None:
    """For one request. The client splits a larger query by itself."""
    row_values = query.rows * (query.draws + query.want_outputs * abs(math.prod(model.output_shape)))
    _require_at_most(
        ("rows", query.rows, model.limits.rows),
        ("pixels or positions in a row", _area(query, model), model.limits.area),
        ("probes", query.differences_shape[0], model.limits.probes),
        ("draws", query.draws, model.limits.probes),
        ("values in its answer", math.prod(query.differences_shape) + row_values, model.limits.reply_values),
        ("values in its offset's steps", query.offset.work(model), model.limits.step_values),
    )


def require_few_seeds(request: pb.QueryRequest, model: Description) -> None:
    """Before a request is decoded, since a seed takes five times the memory in Python that it does on the wire."""
    probes = max(len(request.weight_directions.seeds), len(request.input_probes.directions.seeds))
    steps = max(len(request.offset.steps.seeds), len(request.offset.sizes))
    _require_at_most(
        ("probes", probes, model.limits.probes),
        ("values in its offset's steps, at least", steps * LEAST_STEP_VALUES, model.limits.step_values),
    )


def seed_bytes(limits: Limits) -> int:
    """The most that the seeds of a request's probes, and the seeds and sizes of its steps, can take."""
    return 8 * limits.probes + 16 * (limits.step_values // LEAST_STEP_VALUES)


def _area(query: Query, model: Description) -> int:
    def of(spec: Input) -> int:
        sizes = zip(query.inputs[spec.name].shape[1:], spec.shape, strict=True)
        return math.prod(sorted(size for size, declared in sizes if declared == FREE)[-2:])

    return max((of(spec) for spec in model.inputs if FREE in spec.shape), default=1)


def _require_at_most(*amounts: tuple[str, int, int]) -> None:
    for what, amount, limit in amounts:
        if amount > limit:
            raise TooLarge(f"the query has {amount:,} {what}; the limit is {limit:,}")


def is_quick(query: Query, model: Description) -> bool:
    """Whether the answer is sure to fit in the one message of a QuickQuery."""
    outputs = query.draws + query.want_outputs * math.prod(model.output_shape)
    unknown = query.want_outputs and FREE in model.output_shape
    return not unknown and 4 * (math.prod(query.differences_shape) + query.rows * (4 + outputs)) <= MESSAGE_BYTES
