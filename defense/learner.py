"""A denoiser as a learner: free steps on the clean rows, and then the paid steps of a method."""

import copy
from dataclasses import replace

import torch

from ..client import RemoteModel, Score
from ..client.estimating.input_calibration import CALIBRATION_EVALUATIONS, calibrated, probing_state, restored_probing
from ..client.training import Judge
from ..client.training.learner import Tensors
from ..client.training.optimisers import cosine, optimiser_state, restore_optimiser, scheduled_step
from ..client.training.split import Split
from ..core import storage
from ..core.chunks import rows_to_run
from ..core.devices import seeded
from ..core.front_end import FrontEnd
from ..core.plugin import Plugin
from ..protos.errors import NotFinite
from .lessons import Labels, Lesson, Lessons
from .recipe import Ground, Recipe, doubt
from .sizes import Sizes

_FREE_RATE, _WARM_UP = 4e-3, 0.05
_CALIBRATION_ROWS = 64
# One draw shows how often a row is right, but not whether it is right steadily, which is what earns a radius.
_JUDGED_DRAWS = 4


class FreeLearner:
    """It learns the clean rows alone, and is judged by its squared error. It makes no queries."""

    set_up_cost = free_steps = 0  # a run's free steps are those that come before paid ones

    def __init__(self, recipe: Recipe, ground: Ground, sizes: Sizes, split: Split, lessons: Lessons) -> None:
        self._recipe, self._ground, self._sizes, self._split, self._lessons = recipe, ground, sizes, split, lessons
        self._weights = [weight for weight in recipe.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.Adam(self._weights, 1.0, fused=True)
        self.rows, self.default_steps = sizes.rows, sizes.free_steps
        self.judge = Judge(self._error, len(split.held), 0)
        # Measuring moves batch statistics and the like, and must start from the same ones if it is done again.
        self._moved: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def step_cost(self) -> int:
        return 0

    def set_up(self, model: RemoteModel, before: Score) -> None:
        """There is nothing to ask."""

    def prepare(self, step: int) -> Lesson:
        return self._lessons.lesson(self._split.batch(step, self._sizes.free_rows), f"step {step}")

    def measure(self, model: RemoteModel, batch: Lesson, step: int) -> float | None:
        self._undo()
        self._moved = [(buffer, buffer.clone()) for buffer in self._recipe.buffers()]
        self._optimiser.zero_grad()
        self._recipe.train()
        with seeded(batch.seed, self._lessons.device), torch.enable_grad():  # for dropout, and drawing rows to probe
            return self._backward(model, batch, step)

    def update(self, step: int, steps: int) -> None:
        scheduled_step(self._optimiser, _FREE_RATE * cosine(step, steps, _WARM_UP))
        self._keep()

    def view(self, model: RemoteModel) -> RemoteModel:
        return model.behind(self._ground.name, self._denoised)

    def values(self) -> dict[str, torch.Tensor]:
        return {name: x.detach().cpu().clone() for name, x in self._recipe.front.state_dict().items()}

    def plugin(self, values: Tensors) -> Plugin:
        module = copy.deepcopy(self._recipe.front).cpu()
        module.load_state_dict(values)
        front_end = FrontEnd.from_module(self._ground.name, module, self._ground.sample)
        return Plugin(self._ground.model.description.version, front_ends=(front_end,))

    def state(self) -> dict[str, torch.Tensor]:
        self._undo()
        return storage.prefixed("recipe", self._recipe.state_dict()) | optimiser_state(self._optimiser, self._weights)

    def restore(self, state: Tensors) -> None:
        learnt = storage.section("recipe", state)
        self._recipe.load_state_dict({name: learnt[name] for name in self._recipe.state_dict()})
        restore_optimiser(self._optimiser, self._weights, state)

    def _backward(self, model: RemoteModel, lesson: Lesson, step: int) -> float | None:
        loss = self._recipe.free_loss(lesson)
        if not loss.isfinite():
            raise NotFinite("the denoiser's error is NaN or infinite")
        loss.backward()
        return float(loss.detach())

    def _error(self, view: RemoteModel) -> Score:
        learnt, parts = len(view.fronts) > len(self._ground.model.fronts), []
        for _, batch in self._split.held_batches(view.description):
            lesson = self._lessons.lesson(batch, "held out")
            error = (self._denoised(lesson.noisy) if learnt else lesson.noisy) - lesson.clean
            parts.append(error.flatten(1).square().mean(1).double().cpu() / self._ground.frame.spread**2)
        return Score(float((losses := torch.cat(parts)).mean()), None, len(losses), losses)

    @torch.no_grad()
    def _denoised(self, x: torch.Tensor) -> torch.Tensor:
        front, device = self._recipe.front.eval(), self._lessons.device
        return torch.cat([front(part.to(device)) for part in x.float().split(rows_to_run(x, device))])

    def _keep(self) -> None:
        self._moved = []

    def _undo(self) -> None:
        for buffer, kept in self._moved:
            buffer.copy_(kept)
        self._moved = []


class PaidLearner(FreeLearner):
    """After its free steps, it learns to keep the model's labels, and is judged by that. There are `rows` in all."""

    def __init__(self, recipe: Recipe, ground: Ground, sizes: Sizes, split: Split, lessons: Lessons, rows: int) -> None:
        super().__init__(recipe, ground, sizes, split, lessons)
        self._labels, self.free_steps, held = Labels(rows), sizes.free_steps, len(split.held)
        self._unsettled = recipe.probing if recipe.probing and recipe.probing.mu is None else None
        self.set_up_cost = held + (CALIBRATION_EVALUATIONS + _CALIBRATION_ROWS if self._unsettled else 0)
        self.judge = Judge(self._stability, held, _JUDGED_DRAWS * held)

    @property
    def step_cost(self) -> int:
        return self._recipe.cost(self.rows) + self.rows

    def set_up(self, model: RemoteModel, before: Score) -> None:
        if self._unsettled:
            self._undo()
            lesson = self._labels.of(self._lessons.lesson(self._split.batch(0, _CALIBRATION_ROWS), "set-up"), model)
            # On clean rows the loss of the model's own label can be flat.
            self._recipe.probing = calibrated(self._unsettled, model, lesson.query(lesson.noisy), lesson.name)
            assert model.tag is not None
            self.set_up_cost = len(self._split.held) + model.tag.evaluations  # what was set aside goes to steps
            self._keep()

    def prepare(self, step: int) -> Lesson:
        if step < self.free_steps:
            return super().prepare(step)
        return self._lessons.lesson(self._split.batch(step, self.rows), f"step {step}", self._recipe.draws)

    def update(self, step: int, steps: int) -> None:
        if (paid := step - self.free_steps) < 0:
            super().update(step, self.free_steps)
            return
        if not paid:
            self._optimiser.state.clear()  # the gradients are now of another loss, and of another size
        scheduled_step(self._optimiser, self._recipe.rate * cosine(paid, steps - self.free_steps, _WARM_UP))
        self._keep()

    def state(self) -> dict[str, torch.Tensor]:
        probing = storage.prefixed("recipe", probing_state(self._recipe.probing) if self._recipe.probing else {})
        return super().state() | probing | {"labels": self._labels.known, "set_up_cost": torch.tensor(self.set_up_cost)}

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        if self._recipe.probing:
            self._recipe.probing = restored_probing(self._recipe.probing, storage.section("recipe", state))
        self._labels.known, self.set_up_cost = state["labels"].clone(), int(state["set_up_cost"])

    def _backward(self, model: RemoteModel, lesson: Lesson, step: int) -> float | None:
        if step >= self.free_steps:
            return float(doubt(self._recipe.measure(model, self._labels.of(lesson, model), step)).mean())
        super()._backward(model, lesson, step)
        return None  # the curve is of doubt, in which a squared error has no place

    def _stability(self, view: RemoteModel) -> Score:
        """Under noise that is the same each time: doubt, and agreement with the clean label."""
        parts, agree = [], []
        self._undo()
        for _, batch in self._split.held_batches(view.description):
            # The first score is of the model as it was, which is when the labels are asked for.
            lesson = self._labels.of(self._lessons.lesson(batch, "held out", _JUDGED_DRAWS), view)
            answer = view.ask(replace(lesson.query(lesson.noisy), want_labels=True))
            assert answer.losses is not None and answer.labels is not None
            parts.append(doubt(answer.losses.view(_JUDGED_DRAWS, -1).mean(0)))
            agree.append(answer.labels == lesson.labels)
        self._keep()
        losses = torch.cat(parts)
        return Score(float(losses.mean()), float(torch.cat(agree).double().mean()), len(losses), losses)

    def _keep(self) -> None:
        super()._keep()
        self._labels.keep()

    def _undo(self) -> None:
        super()._undo()
        self._labels.forget()
