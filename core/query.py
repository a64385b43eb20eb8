"""A query and its answer, and their forms on the wire."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..protos import oracle_pb2 as pb
from ..protos.codec import decode, decode_named, encode, encode_named, listed
from ..protos.errors import InvalidArgument
from ..protos.parsing import Lifted
from .noise import Noise
from .offset import Offset, directions_from_proto, directions_to_proto
from .probes import (
    InputBasis,
    InputCoordinates,
    InputCosines,
    InputDirections,
    Probes,
    WeightCoordinates,
    WeightDirections,
)

UNPROBED_FIELDS = ("labels", "losses", "outputs")
ANSWER_FIELDS = (*UNPROBED_FIELDS, "differences", "votes")
# Queries share it, so that its digest is worked out once.
_NO_OFFSET = Offset()


@dataclass(frozen=True)
class Query:
    """One batch, and what is asked about it. `QueryRequest` in oracle.proto explains the fields.

    `label_draws` does not travel: each end takes it from the model's description.
    """

    inputs: Mapping[str, torch.Tensor]
    targets: torch.Tensor | None = None
    loss: str = ""
    offset: Offset = _NO_OFFSET
    want_labels: bool = False
    want_losses: bool = False
    want_outputs: bool = False
    probes: Probes | None = None
    mu: float = 0.0
    central: bool = False
    per_row: bool = False
    noise: Noise | None = None
    tolerance: float = 0.0
    curvature: bool = False
    label_draws: int = 1

    @property
    def rows(self) -> int:
        return next(iter(self.inputs.values())).shape[0]

    @property
    def wants_base(self) -> bool:
        return self.want_labels or self.want_losses or self.want_outputs

    @property
    def differences_shape(self) -> tuple[int, int, int]:
        """Probes, sides and rows."""
        return 0 if self.probes is None else len(self.probes), 1 + self.central, self.rows if self.per_row else 1

    @property
    def draws(self) -> int:
        return 0 if self.noise is None else self.noise.draws

    @property
    def evaluations(self) -> int:
        """The charge: rows × probed or noisy passes, and the rows once more if the unprobed pass is asked for."""
        probed = 0 if self.probes is None else len(self.probes) * (1 + self.central)
        return self.rows * (probed + self.draws + self.wants_base * self.label_draws)

    def to_proto(self) -> pb.QueryRequest:
        request = pb.QueryRequest(
            inputs=encode_named(self.inputs),
            targets=None if self.targets is None else encode(self.targets),
            loss=self.loss,
            offset=self.offset.to_proto() if self.offset else None,
            want_labels=self.want_labels,
            want_losses=self.want_losses,
            want_outputs=self.want_outputs,
            mu=self.mu,
            central=self.central,
            per_row=self.per_row,
            noise=None if self.noise is None else _noise_to_proto(self.noise),
            tolerance=self.tolerance,
            curvature=self.curvature,
        )
        if self.probes is not None:
            request.MergeFrom(_probes_to_proto(self.probes))
        return request

    @staticmethod
    def from_proto(request: pb.QueryRequest, lifted: Lifted | None = None) -> "Query":
        return Query(
            inputs=decode_named(request.inputs, "input", lifted),
            targets=decode(request.targets, "y", lifted) if request.HasField("targets") else None,
            loss=request.loss,
            offset=Offset.from_proto(request.offset, lifted) if request.HasField("offset") else _NO_OFFSET,
            want_labels=request.want_labels,
            want_losses=request.want_losses,
            want_outputs=request.want_outputs,
            probes=_probes_from_proto(request, lifted),
            mu=request.mu,
            central=request.central,
            per_row=request.per_row,
            noise=_noise_from_proto(request.noise, lifted) if request.HasField("noise") else None,
            tolerance=request.tolerance,
            curvature=request.curvature,
        )


@dataclass(frozen=True)
class Answer:
    """An answer, or a block of one from `first_row` and `first_probe`. `QueryReply` gives the shapes."""

    labels: torch.Tensor | None = None
    losses: torch.Tensor | None = None
    outputs: torch.Tensor | None = None
    differences: torch.Tensor | None = None
    first_row: int = 0
    first_probe: int = 0
    votes: torch.Tensor | None = None

    def across(self) -> torch.Tensor:
        """[probes, rows or 1]: the difference from the unprobed loss or, for central probes, from that at −μ."""
        assert self.differences is not None
        plus, *minus = self.differences.unbind(1)
        return plus - minus[0] if minus else plus

    def to_proto(self) -> pb.QueryReply:
        tensors = {name: encode(tensor) for name in ANSWER_FIELDS if (tensor := getattr(self, name)) is not None}
        return pb.QueryReply(first_row=self.first_row, first_probe=self.first_probe, **tensors)  # type: ignore[arg-type]

    @staticmethod
    def from_proto(reply: pb.QueryReply) -> "Answer":
        tensors = {name: decode(getattr(reply, name), name) for name in ANSWER_FIELDS if reply.HasField(name)}
        return Answer(first_row=reply.first_row, first_probe=reply.first_probe, **tensors)


def _noise_to_proto(noise: Noise) -> pb.Noise:
    seeds = encode(noise.seeds)
    return pb.Noise(input=noise.input, sigma=noise.sigma, seeds=seeds, first_draw=noise.first_draw, draws=noise.draws)


def _noise_from_proto(noise: pb.Noise, lifted: Lifted | None) -> Noise:
    return Noise(
        noise.input, noise.sigma, decode(noise.seeds, "the noise's seeds", lifted), noise.draws, noise.first_draw
    )


def _probes_to_proto(probes: Probes) -> pb.QueryRequest:
    match probes:
        case WeightCoordinates(indices):
            return pb.QueryRequest(weight_coordinates=pb.WeightCoordinates(indices=encode_named(indices)))
        case WeightDirections():
            return pb.QueryRequest(weight_directions=directions_to_proto(probes))
        case InputCoordinates(name, index):
            message = pb.InputProbes(input=name, coordinates=encode(index))
        case InputDirections(name, seeds, first_row):
            message = pb.InputProbes(input=name, directions=pb.InputProbes.Seeds(seeds=seeds, first_row=first_row))
        case InputCosines(name, frequencies):
            message = pb.InputProbes(input=name, cosines=pb.InputProbes.Cosines(frequencies=frequencies))
        case InputBasis(name, basis):
            message = pb.InputProbes(input=name, basis=encode(basis))
    return pb.QueryRequest(input_probes=message)


def _probes_from_proto(request: pb.QueryRequest, lifted: Lifted | None) -> Probes | None:
    message = request.input_probes
    match request.WhichOneof("probes"), message.WhichOneof("kind"):
        case None, _:
            return None
        case "weight_coordinates", _:
            return WeightCoordinates(decode_named(request.weight_coordinates.indices, "the coordinates of", lifted))
        case "weight_directions", _:
            return directions_from_proto(request.weight_directions)
        case _, "coordinates":
            return InputCoordinates(message.input, decode(message.coordinates, "the coordinates", lifted))
        case _, "directions":
            return InputDirections(message.input, listed(message.directions.seeds), message.directions.first_row)
        case _, "cosines":
            return InputCosines(message.input, list(message.cosines.frequencies))
        case _, "basis":
            return InputBasis(message.input, decode(message.basis, "the basis", lifted))
    raise InvalidArgument("input probes need coordinates, directions, cosines or a basis")
