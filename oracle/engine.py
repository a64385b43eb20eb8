"""What the two engines have in common: how they are asked, and the hardware that they share."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from ..core.probes import Probes, WeightCoordinates, WeightDirections

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Group:
    """Probes that move the same tensors, and so take the same way through the graph.

    Either `coordinates` holds flat indices into the one tensor, or `vectors` gives [probes, *shape] for each tensor.
    """

    names: tuple[str, ...]
    count: int
    coordinates: torch.Tensor | None = None
    vectors: Callable[[slice, str, torch.Tensor], torch.Tensor] | None = None


@dataclass(frozen=True)
class Scorer:
    """Turns probed outputs, [probes, rows, ...], into the differences that were asked for, [probes, rows or 1].

    Scorers with equal `kind` are about equally sensitive to an error in the outputs.
    """

    differences: Callable[[torch.Tensor], torch.Tensor]
    kind: Hashable


class Pass(Protocol):
    """One batch, run at one offset, with whatever probes can reuse."""

    @property
    def output(self) -> torch.Tensor: ...

    def stack(self, group: Group) -> int:
        """How many of the group's probes to run at once."""

    def differences(self, group: Group, probes: slice, mu: float, scorer: Scorer) -> torch.Tensor:
        """Score one stack of probes, of size `mu`, which may be negative."""


class Engine(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def kept_per_row(self) -> int:
        """How many values a pass keeps for probes, for each row of the size that the model was tried on."""

    def run(self, inputs: Tensors, offset: Tensors, probes: Probes | None) -> Pass:
        """The tensors are on the engine's device. `probes` are those to come."""


def groups(probes: Probes, first_row: int) -> Iterator[Group]:
    """A query's probes in order, for its rows from `first_row`."""
    if isinstance(probes, WeightCoordinates):
        for name, indices in probes.indices.items():
            yield Group((name,), len(indices), coordinates=indices)
    elif isinstance(probes, WeightDirections):
        names = tuple(probes.scales)
        yield Group(names, len(probes), vectors=lambda some, name, x: probes.vectors(some, name, x.shape, x.device))
    else:
        yield Group(
            (probes.input,),
            len(probes),
            vectors=lambda some, _, x: probes.vectors(some, x, first_row).expand(-1, *x.shape),
        )
