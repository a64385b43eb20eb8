"""All that a client is told about a model."""

import functools
import hashlib
import math
from dataclasses import asdict, dataclass, field

from ..protos import oracle_pb2 as pb

FREE = -1


@dataclass(frozen=True)
class Input:
    """One input of a model. `shape` is that of a row, with FREE where any size will do."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Tunable:
    """A tensor that accepts an offset: `rms` is coarse, and `cost` is a probe's share of a forward pass."""

    name: str
    shape: tuple[int, ...]
    rms: float
    cost: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Limits:
    """The most that one request may hold or ask for."""

    request_bytes: int = 1 << 28
    rows: int = 1 << 22
    probes: int = 1 << 20
    reply_values: int = 1 << 28
    step_values: int = 1 << 31
    weight_probe: float = math.inf
    offset: float = math.inf
    area: int = 1 << 21


@dataclass(frozen=True)
class Smoothing:
    """How an owner smooths a model's labels: PREDICT on `n` draws of N(0, σ²) on one input, at level `alpha`."""

    input: str
    sigma: float
    n: int
    alpha: float


@dataclass(frozen=True)
class Description:
    """The fields are those of `Description` in oracle.proto, which explains each."""

    name: str
    version: str
    inputs: tuple[Input, ...]
    output_shape: tuple[int, ...]
    classes: int
    losses: tuple[str, ...]
    tunable: dict[str, Tunable] = field(default_factory=dict)
    weights_shared: bool = False
    independent_rows: bool = True
    repeatable: bool = True
    outputs_shared: bool = False
    device: str = "cpu"
    path: str = "general"
    limits: Limits = Limits()
    queries: tuple[str, ...] = ("labels", "losses")
    replicas: int = 1
    smoothing: Smoothing | None = None
    loss_versions: dict[str, str] = field(default_factory=dict)
    pin: str = ""

    @property
    def revision(self) -> str:
        """The version and the set of tunable tensors, which together fix what a direction without scales means."""
        return f"{self.version}/{_digest_of_names(tuple(self.tunable))}"

    @property
    def scales(self) -> dict[str, float]:
        """The size of each tunable tensor's values: its RMS or, for one of zeros, the smallest RMS of the others."""
        smallest = min((tensor.rms for tensor in self.tunable.values() if tensor.rms), default=1.0)
        return {name: tensor.rms or smallest for name, tensor in self.tunable.items()}

    @property
    def label_draws(self) -> int:
        """The evaluations that one label costs."""
        return self.smoothing.n if self.smoothing else 1

    def to_proto(self) -> pb.Description:
        fields = asdict(self)
        fields["tunable"] = list(fields["tunable"].values())
        return pb.Description(**fields)

    @staticmethod
    def from_proto(message: pb.Description) -> "Description":
        noise = message.smoothing
        return Description(
            name=message.name,
            version=message.version,
            inputs=tuple(Input(item.name, item.dtype, tuple(item.shape)) for item in message.inputs),
            output_shape=tuple(message.output_shape),
            classes=message.classes,
            losses=tuple(message.losses),
            tunable={item.name: Tunable(item.name, tuple(item.shape), item.rms, item.cost) for item in message.tunable},
            weights_shared=message.weights_shared,
            independent_rows=message.independent_rows,
            repeatable=message.repeatable,
            outputs_shared=message.outputs_shared,
            device=message.device,
            path=message.path,
            limits=Limits(**{spec.name: value for spec, value in message.limits.ListFields()}),
            queries=tuple(message.queries),
            replicas=max(1, message.replicas),
            smoothing=Smoothing(noise.input, noise.sigma, noise.n, noise.alpha) if noise.n else None,
            loss_versions=dict(message.loss_versions),
            pin=message.pin,
        )


@functools.lru_cache(maxsize=64)
def _digest_of_names(names: tuple[str, ...]) -> str:
    """It is cached because every request needs it, and a model may have hundreds of tunable tensors."""
    digests = b"".join(hashlib.sha256(name.encode()).digest() for name in sorted(names))
    return hashlib.sha256(digests).hexdigest()[:16]


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether a shape matches one that may have FREE dimensions."""
    return len(shape) == len(wanted) and all(
        w == s or (w == FREE and s > 0) for s, w in zip(shape, wanted, strict=True)
    )


def shape_text(wanted: tuple[int, ...]) -> str:
    """A batch's shape as messages show it: [rows, 3, any, any]."""
    return f"[{', '.join(['rows', *('any' if size == FREE else str(size) for size in wanted)])}]"
