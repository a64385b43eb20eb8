"""Learning a front-end through `backward()`, for a model that offers nothing but losses."""

import copy
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ...core import storage
from ...core.description import Input
from ...core.front_end import FrontEnd
from ...core.plugin import Plugin
from ...core.query import Query
from ...core.signs import derive_seed
from ...protos.errors import InvalidArgument
from .. import front_ends
from ..data import Batch, image_layout
from ..input_gradient import CALIBRATION_EVALUATIONS, InputProbing, calibrated
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.learner import Tensors, cosine, optimiser_state, restore_optimiser, scheduled_step

_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class FrontEndMethod:
    """`front` is "colour", "affine", "prompt" or any module, which is copied; "auto" is colour for images, else affine.

    `input` names the one to adapt, by default the first of floats. Adam's `rate` is by default 0.05 for the built-in
    front-ends, and 0.001 for a module.
    """

    front: str | nn.Module = "auto"
    input: str | None = None
    rows: int | None = None
    rate: float | None = None
    probing: InputProbing = field(default_factory=InputProbing)

    def learner(self, setting: Setting) -> Learner:
        return _FrontLearner(self, setting)


class _FrontLearner:
    def __init__(self, method: FrontEndMethod, setting: Setting) -> None:
        inputs = setting.model.description.inputs
        floats = [spec for spec in inputs if spec.dtype.startswith("float") and method.input in (None, spec.name)]
        if not floats:
            raise InvalidArgument(
                "a front-end needs an input of floats; without one, the owner must make weights tunable"
            )
        self._setting, self._spec, self._probing = setting, floats[0], method.probing
        self._sample = setting.sample(_SAMPLE_ROWS)
        self._example = self._sample.inputs[self._spec.name].float()
        self._module = _module(method.front, self._spec, self._example)
        if isinstance(method.front, nn.Module):
            self.plugin(self.values())  # a module that cannot be exported must fail before anything is spent
        rate = method.rate or (0.05 if isinstance(method.front, str) else 1e-3)
        self._optimiser = torch.optim.Adam(self._module.parameters(), rate)
        # About 200 steps if the budget allows, and larger batches rather than more.
        affordable = (setting.budget or 0) // (200 * self._passes)
        self.rows = min(method.rows or min(256, max(8 if setting.budget else 16, affordable)), setting.rows)
        self.set_up_cost, self.default_steps = CALIBRATION_EVALUATIONS, 200

    @property
    def _passes(self) -> int:
        """A server that cannot expand probes is asked for the unprobed pass a second time."""
        return self._probing.evaluations(self._setting.model.description, self._spec.name, self._example) + 2

    @property
    def step_cost(self) -> int:
        return self.rows * self._passes

    def set_up(self, model: RemoteModel, before: Score) -> None:
        query = Query(self._sample.inputs, self._sample.targets, self._setting.loss)
        self._probing = calibrated(self._probing, model, query, self._spec.name)

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        seed, name = derive_seed(self._setting.seed, f"front-end {step}"), self._spec.name
        assert batch.targets is not None
        self._optimiser.zero_grad()
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)  # for a module with dropout
            inputs = batch.inputs | {name: self._module.train()(batch.inputs[name].float())}
            probed = model.probing(replace(self._probing, seed=seed))
            loss = probed.loss(inputs, batch.targets, loss=self._setting.loss).mean()
            loss.backward()
        return float(loss.detach())

    def update(self, step: int, steps: int) -> None:
        scheduled_step(self._optimiser, cosine(step, steps, 0.05))

    def view(self, model: RemoteModel) -> RemoteModel:
        return model.behind(self._spec.name, lambda x: self._module.eval()(x.float()))

    def values(self) -> dict[str, torch.Tensor]:
        return copy.deepcopy(dict(self._module.state_dict()))

    def plugin(self, values: Tensors) -> Plugin:
        module = copy.deepcopy(self._module)
        module.load_state_dict(values)
        front_end = FrontEnd.from_module(self._spec.name, module, self._example)
        return Plugin(self._setting.model.description.version, front_ends=(front_end,))

    def state(self) -> dict[str, torch.Tensor]:
        probing = self._probing
        found = (
            {} if probing.mu is None else {"mu": torch.tensor([probing.mu, bool(probing.central)], dtype=torch.float64)}
        )
        found |= {} if probing.units is None else {"units": probing.units}
        return storage.prefixed("module", self.values()) | optimiser_state(self._optimiser) | found

    def restore(self, state: Tensors) -> None:
        self._module.load_state_dict(storage.section("module", state))
        restore_optimiser(self._optimiser, state)
        if "mu" in state:
            mu, central = state["mu"].tolist()
            self._probing = replace(self._probing, mu=mu, central=bool(central), units=state.get("units"))


def _module(front: str | nn.Module, spec: Input, sample: torch.Tensor) -> nn.Module:
    layout = image_layout(replace(spec, shape=tuple(sample.shape[1:])))
    if isinstance(front, nn.Module):
        return copy.deepcopy(front).cpu()
    if front == "colour" and layout is None:
        raise InvalidArgument(f"input {spec.name!r} is not an image, so it has no colour; use the method affine")
    if front in ("auto", "colour") and layout is not None:
        return front_ends.Colour(sample, layout)
    if front not in ("auto", "affine", "prompt"):
        raise InvalidArgument(f"there is no front-end {front!r}; choose colour, affine or prompt, or give a module")
    return front_ends.Prompt(sample) if front == "prompt" else front_ends.Affine(sample)
