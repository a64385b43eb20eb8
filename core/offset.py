"""What a client adds to the tunable tensors: dense values, and then seeded steps that take a few bytes each."""

import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..protos import oracle_pb2 as pb
from ..protos.codec import decode_named, encode_named, listed
from ..protos.parsing import Lifted
from .description import Description
from .devices import to_device
from .probes import WeightDirections

# What one step costs to expand in each tensor, however small that is, counted in values.
LEAST_STEP_VALUES = 4096
# A step is about as much work as one evaluation, and is free. So by default, a request may hold about so many.
MOST_STEPS = 1024


@dataclass(frozen=True, eq=False)
class Offset:
    """`dense`, or the offset that an oracle holds under the digest `cached`; plus Σ sizes[i] · steps[i].

    Its tensors must not change once it is made, since its digests are worked out once.
    """

    dense: Mapping[str, torch.Tensor] = field(default_factory=dict)
    steps: WeightDirections = field(default_factory=lambda: WeightDirections((), {}))
    sizes: Sequence[float] = ()
    cached: bytes = b""

    def __bool__(self) -> bool:
        return bool(self.dense or self.sizes or self.cached)

    @functools.cached_property
    def digests(self) -> list[bytes]:
        """Of the offset before its first step, and after each. They do not depend on where it was split to be sent."""
        start = hashlib.sha256()
        for name in sorted(self.dense):
            start.update(hashlib.sha256(name.encode()).digest())
            start.update(self.dense[name].float().contiguous().numpy(force=True).astype("<f4", copy=False).data)
        return self._chained([self.cached or start.digest()], self.steps.seeds, self.sizes)

    @property
    def digest(self) -> bytes:
        return self.digests[-1]

    def stepped(self, seeds: Sequence[int], sizes: Sequence[float]) -> "Offset":
        """With more steps, in time that does not grow with the dense values or the hashing of earlier steps."""
        longer = replace(
            self, steps=replace(self.steps, seeds=[*self.steps.seeds, *seeds]), sizes=[*self.sizes, *sizes]
        )
        longer.__dict__["digests"] = self._chained([*self.digests], seeds, sizes)
        return longer

    def since(self, step: int, cached: bytes) -> "Offset":
        """The same offset, for an oracle that holds its first `step` steps under the digest `cached`."""
        return Offset({}, replace(self.steps, seeds=self.steps.seeds[step:]), self.sizes[step:], cached)

    def work(self, model: Description) -> int:
        """The values that expanding the steps produces."""
        if not self.sizes:
            return 0
        shapes = [model.tunable[name].shape for name in self.steps.scales or model.tunable]
        return len(self.sizes) * sum(max(LEAST_STEP_VALUES, self.steps.freedom(shape)) for shape in shapes)

    def expanded(
        self, model: Description, start: Mapping[str, torch.Tensor] | None = None, device: torch.device | str = "cpu"
    ) -> dict[str, torch.Tensor]:
        """As dense values. `start` is what `cached` stands for."""
        values = {name: to_device(x, device) for name, x in (self.dense if start is None else start).items()}
        steps = with_scales(self.steps, model)
        for name in steps.scales if self.sizes else ():
            moved = steps.combined(self.sizes, name, model.tunable[name].shape, torch.device(device))
            values[name] = moved.add_(values[name]) if name in values else moved
        return values

    def to_proto(self) -> pb.Offset:
        steps = directions_to_proto(self.steps) if self.sizes else None
        return pb.Offset(dense=encode_named(self.dense), cached=self.cached, steps=steps, sizes=self.sizes)

    @staticmethod
    def from_proto(message: pb.Offset, lifted: Lifted | None = None) -> "Offset":
        dense = decode_named(message.dense, "the offset of", lifted)
        return Offset(dense, directions_from_proto(message.steps), listed(message.sizes), message.cached)

    def _chained(self, digests: list[bytes], seeds: Sequence[int], sizes: Sequence[float]) -> list[bytes]:
        space = hashlib.sha256(struct.pack("<QQ", self.steps.rank, self.steps.factor_seed))
        for name, scale in sorted(self.steps.scales.items()):
            space.update(hashlib.sha256(name.encode()).digest() + struct.pack("<d", scale))
        for seed, size in zip(seeds, sizes, strict=True):
            digests.append(hashlib.sha256(digests[-1] + space.digest() + struct.pack("<Qd", seed, size)).digest())
        return digests


def with_scales(directions: WeightDirections, model: Description) -> WeightDirections:
    return directions if directions.scales else replace(directions, scales=model.scales)


def directions_to_proto(directions: WeightDirections) -> pb.WeightDirections:
    return pb.WeightDirections(
        seeds=directions.seeds, scales=directions.scales, rank=directions.rank, factor_seed=directions.factor_seed
    )


def directions_from_proto(message: pb.WeightDirections) -> WeightDirections:
    return WeightDirections(
        listed(message.seeds), dict(sorted(message.scales.items())), message.rank, message.factor_seed
    )
