"""A hidden model, as a client holds it."""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from ..core.description import Description
from ..core.offset import Offset
from ..core.plugin import Plugin, summed
from ..core.probes import InputProbes, Probes, WeightCoordinates, WeightDirections, WeightProbes
from ..core.query import Answer, Query
from ..core.storage import PathLike
from ..core.validation import checked, checked_offset
from ..protos.errors import InvalidArgument
from .arguments import Array, Inputs, as_tensor, named_inputs
from .backends.backend import Backend
from .backends.passes import by_draws, by_passes
from .backends.paying import Tag
from .backends.private import Teachers
from .estimating.input_gradient import InputGradient, with_gradient
from .estimating.input_probing import InputProbing

Front = tuple[str, Callable[[torch.Tensor], torch.Tensor]]


@dataclass(frozen=True, eq=False)
class RemoteModel:
    """`x` is a batch in the model's own layout, or a mapping of them by input name. Results are torch tensors.

    `using`, `at`, `behind`, `probing`, `within` and `tagged` give views, which share the connection and its spending.
    """

    backend: Backend
    plugin: Plugin | None = None
    offset: Offset = field(default_factory=Offset)
    fronts: tuple[Front, ...] = ()
    gradient: InputGradient = field(default_factory=InputGradient)
    tag: Tag | None = None
    tolerance: float = 0.0

    @property
    def description(self) -> Description:
        return self.backend.description

    @property
    def spent(self) -> int:
        """Evaluations charged to this connection."""
        return self.backend.meter.spent

    @property
    def remaining(self) -> int | None:
        """Evaluations left under both the owner's budget and the caller's own; None if there is neither."""
        return min((n for n in (self.backend.remaining(), self.backend.meter.remaining) if n is not None), default=None)

    @property
    def teachers(self) -> Teachers:
        """Of a private model: its noisy queries, and what is left of its privacy budget."""
        if not isinstance(self.backend, Teachers):
            raise InvalidArgument(f"{self.description.name} is not a private model, so it has no teachers to ask")
        return self.backend

    @property
    def sends_passes(self) -> bool:
        """Whether each probed or noisy row must travel, because the server cannot make it."""
        return bool(self.fronts) or not self.backend.expands_probes

    @property
    def is_plain_or_plugged(self) -> bool:
        """Whether a plugin could hold all that this view adds to the model."""
        return not self.offset.sizes and len(self.fronts) == len(self.plugin.front_ends if self.plugin else ())

    @property
    def plugin_digest(self) -> str:
        """Of this view's offset and its plugin's front-ends."""
        fronts = [front.onnx for front in self.plugin.front_ends] if self.plugin else []
        return hashlib.sha256(b"".join([self.offset.digest, *fronts])).hexdigest()

    def loss(self, x: Inputs, y: Array, *, loss: str = "") -> torch.Tensor:
        """A loss for each row. If `x` needs a gradient, `backward()` estimates it by probes, and pays for them then."""
        query = self._query(x, y, loss, want_losses=True)
        return with_gradient(self, query, _present(self.ask(query).losses).float())

    def predict(self, x: Inputs) -> torch.Tensor:
        """A label for each row: −1 where the output holds a NaN, or where a model that is served smoothed abstains."""
        return _present(self.ask(self._query(x, want_labels=True)).labels)

    def outputs(self, x: Inputs) -> torch.Tensor:
        """Logits, probabilities or values, as the model gives them, if its owner shares them."""
        return _present(self.ask(self._query(x, want_outputs=True)).outputs)

    def differences(
        self,
        x: Inputs,
        y: Array,
        *,
        coordinates: Mapping[str, Array] | None = None,
        seeds: Sequence[int] | None = None,
        probes: Probes | None = None,
        mu: float = 5e-3,
        central: bool = False,
        per_row: bool = False,
        loss: str = "",
        tolerance: float = 0.0,
    ) -> Any:
        """loss(w + μu) − loss(w), or with `central` loss(w + μu) − loss(w − μu): [probes], or [probes, rows].

        Give one of: flat `coordinates` by tensor, for a result by tensor; `seeds`, for ±1 directions through all
        tunable tensors; or any `probes` of `zoracle.core.probes`, those of inputs among them. `tolerance` is the
        relative error that you can bear, from 0.001 to 0.5; by default it is what the oracle's precision promises.
        """
        if sum(given is not None for given in (coordinates, seeds, probes)) != 1:
            raise InvalidArgument("give exactly one of coordinates, seeds and probes")
        if coordinates is not None:
            probes = WeightCoordinates({name: as_tensor(index, "coordinates") for name, index in coordinates.items()})
        elif seeds is not None:
            seeds = [seed.item() if isinstance(seed, np.generic | torch.Tensor) else seed for seed in seeds]
            probes = WeightDirections(seeds, dict.fromkeys(self.description.tunable, 1.0))
        query = self._query(x, y, loss, probes=probes, mu=mu, central=central, per_row=per_row, tolerance=tolerance)
        result = self.ask(query).across()
        result = result if per_row else result[:, 0]
        return probes.by_tensor(result) if isinstance(probes, WeightCoordinates) else result

    def objective(self, x: Inputs, y: Array, *, loss: str = "") -> "BatchLoss":
        """The mean loss of a batch as a function of the offset, for an estimator."""
        return BatchLoss(self, self._query(x, y, loss, want_losses=True))

    def zero_offset(self) -> dict[str, torch.nn.Parameter]:
        """Parameters for an estimator and an optimiser: an offset for each tunable tensor."""
        tensors = self.description.tunable
        return {name: torch.nn.Parameter(torch.zeros(tensors[name].shape, dtype=torch.float32)) for name in tensors}

    def weights(self) -> dict[str, torch.Tensor]:
        """The tunable tensors' own values, with no offset, if the owner shares them."""
        return self.backend.weights()

    def using(self, plugin: Plugin | PathLike) -> Self:
        """The model with a plugin, in place of any that this view has. Later changes to its tensors have no effect."""
        plugin = replace(plugin, offset=_copied(plugin.offset)) if isinstance(plugin, Plugin) else Plugin.load(plugin)
        plugin.require_version(self.description.version)
        offset = checked_offset(Offset(plugin.offset), self.description)
        return replace(self, plugin=plugin, offset=offset, fronts=tuple((f.input, f) for f in plugin.front_ends))

    def at(self, offset: Mapping[str, torch.Tensor] | Offset) -> Self:
        """The model with more added to its tunable tensors; or, given an `Offset`, with exactly that."""
        if not isinstance(offset, Offset):
            more = checked_offset(Offset(_copied(offset)), self.description)
            offset = Offset(summed(self.offset.dense, more.dense), self.offset.steps, self.offset.sizes)
        return replace(self, offset=offset)

    def behind(self, name: str, front: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """The model with the input `name` passed through a local function first."""
        return replace(self, fronts=((name, front), *self.fronts))

    def probing(self, settings: InputProbing) -> Self:
        """The model with these probes behind `backward()`, in place of those that it would calibrate."""
        return replace(self, gradient=InputGradient(settings))

    def within(self, tolerance: float) -> Self:
        """The model with its differences held to this relative error, where a query states none of its own."""
        return replace(self, tolerance=tolerance)

    def tagged(self, tag: Tag) -> Self:
        """The model with its requests numbered under `tag`: asked again under the same tag, they cost nothing."""
        return replace(self, tag=tag)

    def ask(self, query: Query) -> Answer:
        """Any query, at this view's offset and behind its front-ends."""
        self.require_clear()
        tolerance = query.tolerance or (0.0 if query.probes is None else self.tolerance)
        query = checked(replace(query, offset=self.offset, tolerance=tolerance), self.description)
        if (isinstance(query.probes, InputProbes) or query.noise is not None) and self.sends_passes:
            # Refused as a whole, so that nothing is spent on passes that cannot make an answer.
            self.backend.meter.require(replace(query, want_losses=query.noise is None).evaluations)
            bare = replace(self, fronts=())
            if query.noise is not None:
                return by_draws(query, bare.predict, self.fronted)
            return by_passes(query, self.description.independent_rows, bare.ask, self.fronted)
        if self.fronts:
            query = checked(replace(query, inputs=self.fronted(query.inputs)), self.description)
        return (self.tag or Tag(secrets.token_hex(12))).ask(self.backend, query)

    def require_clear(self) -> None:
        """A private model gives no loss, label or vote."""
        if isinstance(self.backend, Teachers):
            raise self.backend.refusal()

    def fronted(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What this view's front-ends make of a batch."""
        inputs = dict(inputs)
        with torch.no_grad():
            for name, front in self.fronts:
                inputs[name] = front(inputs[name]).cpu()
        return inputs

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RemoteModel {self.description.name!r}, {self.spent:,} evaluations spent>"

    def _query(self, x: Inputs, y: Array | None = None, loss: str = "", **asked: Any) -> Query:
        return Query(named_inputs(x, self.description), None if y is None else as_tensor(y, "y"), loss, **asked)


@dataclass(frozen=True)
class BatchLoss:
    """An `Objective` whose parameters are offsets, by the name of their tensor."""

    model: RemoteModel
    query: Query

    def measure(
        self, parameters: Mapping[str, torch.Tensor], probes: WeightProbes, mu: float, central: bool
    ) -> tuple[float, torch.Tensor]:
        answer = self.model.at(parameters).ask(replace(self.query, probes=probes, mu=mu, central=central))
        return float(_present(answer.losses).mean()), answer.across()[:, 0]


def _copied(offset: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x.detach().to("cpu", copy=True) for name, x in offset.items()}


def _present(tensor: torch.Tensor | None) -> torch.Tensor:
    assert tensor is not None
    return tensor
