"""A private query, what a client is told of a private model, and checking the one against the other."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..protos import codec
from ..protos import private_pb2 as pb
from ..protos.errors import InvalidArgument, NotFinite, NotPermitted, TooLarge, WrongShape
from .choices import ANSWER_KINDS
from .description import Description
from .privacy import MU_RANGE, epsilon_of
from .validation import checked_inputs

ON_SIMPLEX = ("votes", "probabilities")
RADIUS_RANGE = (1e-9, 1e12)


@dataclass(frozen=True)
class PrivateDescription:
    """The fields are those of `PrivateDescription` in private.proto, which explains each."""

    model: Description
    data_set: str
    delta: float
    teachers: int
    class_names: tuple[str, ...]
    hint_shape: tuple[int, ...] = ()
    training_mu: float = 0.0

    @property
    def training_epsilon(self) -> float:
        return epsilon_of(self.training_mu, self.delta)

    def row_shape(self, kind: str) -> tuple[int, ...]:
        return self.hint_shape if kind == "hints" else (self.model.classes,)

    def most_rows(self, kind: str) -> int:
        """In one query, leaving room in the request for a centre."""
        limits, values = self.model.limits, math.prod(self.row_shape(kind))
        sizes = (abs(math.prod(spec.shape)) * getattr(torch, spec.dtype).itemsize for spec in self.model.inputs)
        by_bytes = (limits.request_bytes - 2048) // (sum(sizes) + 4 * values)
        return max(1, min(limits.rows, limits.reply_values // values, by_bytes))

    def to_proto(self) -> pb.PrivateDescription:
        fields = dict(vars(self))
        return pb.PrivateDescription(model=fields.pop("model").to_proto(), **fields)

    @staticmethod
    def from_proto(message: pb.PrivateDescription) -> "PrivateDescription":
        model, names, hint = Description.from_proto(message.model), message.class_names, message.hint_shape
        return PrivateDescription(
            model, message.data_set, message.delta, message.teachers, tuple(names), tuple(hint), message.training_mu
        )


@dataclass(frozen=True)
class PrivateQuery:
    """The fields are those of `PrivateRequest` in private.proto."""

    inputs: Mapping[str, torch.Tensor]
    kind: str
    mu: float
    radius: float | None = None
    centre: torch.Tensor | None = None

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())))

    def to_proto(self) -> pb.PrivateRequest:
        centre = None if self.centre is None else codec.encode(self.centre)
        inputs = codec.encode_named(self.inputs)
        return pb.PrivateRequest(inputs=inputs, kind=self.kind, mu=self.mu, radius=self.radius, centre=centre)

    @staticmethod
    def from_proto(message: pb.PrivateRequest) -> "PrivateQuery":
        radius = message.radius if message.HasField("radius") else None
        centre = codec.decode(message.centre, "the centre") if message.HasField("centre") else None
        return PrivateQuery(codec.decode_named(message.inputs, "input"), message.kind, message.mu, radius, centre)


@dataclass(frozen=True)
class PrivateAnswer:
    """`values` is the teachers' mean, [rows, classes] or [rows, *hint_shape], with noise of this `sd` in each."""

    values: torch.Tensor
    sd: float

    def to_proto(self) -> pb.PrivateReply:
        return pb.PrivateReply(values=codec.encode(self.values), sd=self.sd)

    @staticmethod
    def from_proto(message: pb.PrivateReply) -> "PrivateAnswer":
        return PrivateAnswer(codec.decode(message.values, "the answer"), message.sd)


def onto_simplex(values: torch.Tensor) -> torch.Tensor:
    """The nearest distribution to each row of finite [rows, classes] (Duchi et al., 2008)."""
    values = values - values.amax(1, keepdim=True)
    ordered = values.sort(1, descending=True).values
    excess = (ordered.cumsum(1) - 1) / torch.arange(1, values.shape[1] + 1)
    return (values - excess.amax(1, keepdim=True)).clamp(min=0)


def checked_private(query: PrivateQuery, about: PrivateDescription) -> PrivateQuery:
    """The query in the model's dtypes, or a typed error. No teacher is seen here, so no error can depend on one."""
    if query.kind not in ANSWER_KINDS:
        raise InvalidArgument(
            f"there are no answers of the kind {query.kind[:50]!r}; there are {', '.join(ANSWER_KINDS)}"
        )
    if query.kind not in about.model.queries:
        raise NotPermitted(f"the owner does not offer {query.kind}, only {', '.join(about.model.queries)}")
    query = replace(query, inputs=checked_inputs(query.inputs, about.model))
    shape, limits = (query.rows, *about.row_shape(query.kind)), about.model.limits
    for what, amount, limit in (("rows", query.rows, limits.rows), ("values", math.prod(shape), limits.reply_values)):
        if amount > limit:
            raise TooLarge(f"the answer would have {amount:,} {what}; the limit is {limit:,}")
    if about.training_mu:
        if query.mu or query.radius is not None or query.centre is not None:
            raise InvalidArgument("a teacher that DP-SGD trained answers without noise; give no mu, radius or centre")
        return query
    if not MU_RANGE[0] <= query.mu <= MU_RANGE[1]:
        raise InvalidArgument(f"mu is {query.mu}; it must lie from {MU_RANGE[0]:g} to {MU_RANGE[1]:g}")
    if query.radius is None and query.kind not in ON_SIMPLEX:
        raise InvalidArgument(f"{query.kind} have no bound of their own; give a radius to clip them to")
    if query.radius is not None and not RADIUS_RANGE[0] <= query.radius <= RADIUS_RANGE[1]:
        raise InvalidArgument(
            f"the radius is {query.radius}; it must lie from {RADIUS_RANGE[0]} to {RADIUS_RANGE[1]:g}"
        )
    if query.centre is None:
        return query
    if query.centre.shape != shape:
        raise WrongShape(f"the centre has shape {list(query.centre.shape)}; the answer has {list(shape)}")
    if not (centre := query.centre.float()).isfinite().all():
        raise NotFinite("the centre holds a NaN or an infinity")
    return replace(query, centre=centre)


def centre_of(query: PrivateQuery, about: PrivateDescription) -> torch.Tensor:
    """float64 [rows, values], and on the simplex if the answers are."""
    given = torch.zeros(query.rows, *about.row_shape(query.kind)) if query.centre is None else query.centre
    centre = given.double().reshape(query.rows, -1)
    return onto_simplex(centre) if query.kind in ON_SIMPLEX else centre
