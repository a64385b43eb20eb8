"""The default method."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ...core import storage
from ...core.losses import LOSSES
from ...core.probes import WeightCoordinates, WeightDirections, WeightProbes
from ...core.signs import derive_seed
from ..backends.waiting import Later
from ..data import Batch
from ..estimating.calibration import Calibration
from ..estimating.crosses import Cross, are_outer_products, trial_block, worth_testing
from ..estimating.estimators import fill_gradients, require_finite, step_seeds
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.learner import Tensors
from .calibrating import Calibrating, packed, unpacked
from .coordinates import USUAL_BUDGET
from .front_space import space_for
from .layout import layout, rows_by_loss, step_size
from .spaces import across, coordinate_mu, row_losses
from .stepping import Stepper

_TRIAL_ROWS, _TRIAL_SHARE = 4, 0.03
_SMOOTH_MU = 1e-3


@dataclass(frozen=True)
class CrossAdam:
    """Adam on coordinates that are redrawn every step, with its μ and its step size from the calibration.

    Dense layers are probed in `crosses`. The `rows` of a step are drawn by their loss, from `pool` times as many. The
    other tensors get directions where the budget is small, and two-sided ones where the oracle is noisy. `rate` is the
    step size as a share of each tensor's RMS, and `mu` the size of a coordinate's probe.

    With a `front`, as in `FrontEndMethod`, or with nothing tunable, it probes the parameters of a front-end.
    """

    rows: int | None = None
    probes: int | None = None
    rate: float | None = None
    mu: float | None = None
    crosses: bool = True
    pool: int = 4
    augment: bool = False
    front: str | nn.Module | None = None

    def learner(self, setting: Setting) -> Learner:
        return _CrossAdam(self, setting)


@dataclass(frozen=True)
class _Drawn:
    """A step's random choices. `start` is that of `rows_by_loss`, if the batch is a pool."""

    batch: Batch
    start: float | None
    coordinates: Later[tuple[WeightCoordinates, dict[str, Cross]]]


class _CrossAdam(Stepper):
    def __init__(self, method: CrossAdam, setting: Setting) -> None:
        super().__init__(setting, space_for(setting, method.front), method.augment)
        self._method, self._independent = method, setting.model.description.independent_rows
        self._budget = setting.budget or min(USUAL_BUDGET, 16_000 * sum(self.sizes.values()))
        weighable = setting.loss in LOSSES and LOSSES[setting.loss].weighable
        self._pool = method.pool if self._independent and weighable else 1
        self._calibrating = Calibrating(setting, self._budget)
        self._trials = self._trial_blocks() if method.crosses and self._independent else {}
        self.set_up_cost = self._calibrating.cost + self._trial_cost
        self.calibration: Calibration | None = None
        self._liveness: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._crosses: dict[str, tuple[Cross, torch.Tensor]] = {}  # of the step that was measured last
        self.optimiser = self.scaled_adam(betas=(0.8, 0.999))
        self._arrange()
        self.default_steps = max(1, (self._budget - self.set_up_cost) // self.step_cost)
        self._quoted = self.set_up_cost + self.default_steps * self.step_cost

    @property
    def _noisy(self) -> bool:
        return self.calibration is not None and not self.calibration.smooth

    @property
    def _trial_cost(self) -> int:
        probes = sum(block.numel() for block in self._trials.values())
        return min(_TRIAL_ROWS, self.setting.rows) * (probes + 1) if probes else 0

    def _trial_blocks(self) -> dict[str, torch.Tensor]:
        """For as many of the matrices as a small share of the budget can test, the largest first."""
        random, blocks = self._random("trial"), {}
        left = _TRIAL_SHARE * self._budget / _TRIAL_ROWS
        for name, parameter in sorted(self.space.parameters.items(), key=lambda item: -item[1].numel()):
            if worth_testing(parameter.shape):
                block = trial_block(parameter.shape, random)
                if (left := left - block.numel()) >= 0:
                    blocks[name] = block
        return blocks

    def _arrange(self) -> None:
        method, found, space = self._method, self.calibration, self.space
        crosses = {name: sum(map(len, lines)) - 1 for name, lines in self._liveness.items()}
        self._layout = layout(
            self.setting, self._budget, self.sizes, crosses, self._noisy, self._pool, method.rows, method.probes
        )
        self.rows, self.step_cost = self._layout.pool, self._layout.cost
        self.rate = method.rate or step_size(found, self._budget, self._layout)
        # That of a direction is a share of each tensor's scale; that of a coordinate is in its own units.
        along_one, along_all = coordinate_mu(space), _SMOOTH_MU
        if found and self._noisy:
            along_all = found.clear_mu
            along_one = min(0.5, along_all * math.sqrt(self._layout.whole)) * min(space.scales.values())
        self._coordinate_mu = method.mu or min(along_one, space.largest_mu)
        self._direction_mu = min(along_all, 0.99 * space.largest_mu / max(space.scales.values()))
        self.mu = self._coordinate_mu if self._layout.counts else self._direction_mu

    def set_up(self, model: RemoteModel, before: Score) -> None:
        found, cost = self._calibrating.run(model, self.space.gauge)
        crossed = []
        if self._trials and (found is None or found.smooth):
            probes = WeightCoordinates({name: block.flatten() for name, block in self._trials.items()})
            sample = self.setting.sample(_TRIAL_ROWS)
            _, sides = self.space.differences(model, sample, probes, self._coordinate_mu, False, True)
            blocks = probes.by_tensor(sides[:, 0])
            crossed = [n for n, x in blocks.items() if are_outer_products(x.unflatten(0, self._trials[n].shape))]
            cost += self._trial_cost
        shapes = {name: self.space.parameters[name].shape for name in crossed}
        self._liveness = {name: (torch.ones(height), torch.ones(width)) for name, (height, width) in shapes.items()}
        self._settle(found, cost)

    def _settle(self, found: Calibration | None, cost: int) -> None:
        """Where the oracle is noisy a step may cost more, and a run with no budget must keep to its quote even so."""
        self.calibration, self.set_up_cost = found, cost
        self._arrange()
        self.default_steps = max(1, min(self.default_steps, (self._quoted - cost) // self.step_cost))

    def prepare(self, step: int) -> _Drawn:
        """Crosses depend on the step before, so with them the coordinates are drawn only during the step's own pool."""
        random = self._random(f"step {step}")
        start = random.random() if self.rows > self._layout.rows else None
        coordinates = Later(lambda: self._coordinates(random))
        if not self._liveness:
            coordinates.do()
        return _Drawn(super().prepare(step), start, coordinates)

    def measure(self, model: RemoteModel, drawn: _Drawn, step: int) -> float:
        """At most two round trips: the pool's losses choose the rows, and then all probes travel together."""
        batch, rows, counts = drawn.batch, self._layout.rows, self._layout.counts
        pooled, weights = None, torch.full((rows,), 1 / rows, dtype=torch.float64)
        if drawn.start is not None:
            with drawn.coordinates:
                pooled = row_losses(self.view(model), batch, self.setting.loss)
            require_finite(float(pooled.mean()), pooled)
            chosen, weights = rows_by_loss(pooled, rows, drawn.start)
            batch = batch.at(chosen)
        # Without a pool or crosses, the rows' mean is enough.
        (coordinates, crosses), per_row = drawn.coordinates(), pooled is not None or bool(self._liveness)

        def slopes(probes: WeightProbes, mu: float, names: Iterable[str]) -> tuple[torch.Tensor, torch.Tensor]:
            """It fills the gradients of the named tensors."""
            losses, sides = self.space.differences(model, batch, probes, mu, self._noisy, per_row)
            require_finite(float(losses.mean()), sides)
            found, parameters = across(sides).double() / (mu * (1 + self._noisy)), self.space.parameters
            fill_gradients({n: parameters[n] for n in names}, probes, found @ weights if per_row else found[:, 0])
            return losses, found

        along_coordinates, self._crosses = Later(lambda: slopes(coordinates, self._coordinate_mu, counts)), {}
        if count := self._layout.directions:
            scales = {name: scale for name, scale in self.space.scales.items() if name not in counts}
            directions = WeightDirections(step_seeds(self.setting.seed, step, count), scales)
            with along_coordinates if counts and self.space.by_description else contextlib.nullcontext():
                losses, _ = slopes(directions, self._direction_mu, scales)
        if counts:
            losses, found = along_coordinates()
            self._fill_blocks(crosses, coordinates.by_tensor(found), weights)
        return float((losses if pooled is None else pooled).mean())

    def _fill_blocks(self, crosses: dict[str, Cross], slopes: Tensors, weights: torch.Tensor) -> None:
        for name, cross in crosses.items():
            gradient, self._crosses[name] = self.space.parameters[name].grad, (cross, slopes[name])
            assert gradient is not None
            gradient[cross.rows[:, None], cross.columns] = cross.block(slopes[name], weights).to(gradient)

    def _coordinates(self, random: np.random.Generator) -> tuple[WeightCoordinates, dict[str, Cross]]:
        indices, crosses = {}, {}
        for name, count in self._layout.counts.items():
            if name in self._liveness and count > 2:
                crosses[name] = Cross.draw(self._liveness[name], count, random)
                indices[name] = crosses[name].indices
            else:
                indices[name] = torch.from_numpy(np.sort(random.choice(self.sizes[name], count, replace=False)))
        return WeightCoordinates(indices), crosses

    def update(self, step: int, steps: int) -> None:
        for name, (cross, slopes) in self._crosses.items():
            cross.note(self._liveness[name], slopes)
        self.take_step(self.rate * min(1, (step + 1) / (0.05 * steps)) * (1 - step / steps))

    def state(self) -> dict[str, torch.Tensor]:
        lines = storage.prefixed("liveness", {name: torch.cat(lines) for name, lines in self._liveness.items()})
        return super().state() | lines | packed(self.calibration, self.set_up_cost)

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        for name, live in storage.section("liveness", state).items():
            height = len(self.space.parameters[name])
            self._liveness[name] = live[:height].clone(), live[height:].clone()
        self._settle(*unpacked(state))

    def _random(self, label: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.setting.seed, f"cross-adam {label}"))
