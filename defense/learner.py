"""A denoiser in the one training loop: free steps on the clean rows, and then the paid steps of a method."""

import copy
from dataclasses import replace

import torch

from ..client import RemoteModel, Score
from ..client.data import Batch
from ..client.scoring import batches
from ..client.training import Judge
from ..client.training.learner import Tensors, cosine, optimiser_state, restore_optimiser, scheduled_step
from ..client.training.split import Split
from ..core import storage
from ..core.devices import seeded
from ..core.front_end import FrontEnd
from ..core.plugin import Plugin
from ..protos.errors import NotFinite
from .lessons import Lessons
from .recipe import Ground, Recipe, doubt
from .sizes import Sizes

_FREE_RATE, _WARM_UP = 4e-3, 0.05
_CALIBRATION_ROWS = 64
# One draw shows how often a row is right, but not whether it is right steadily, which is what earns a radius.
_JUDGED_DRAWS = 4
_VALUES_AT_ONCE = 1 << 19


class DenoiserLearner:
    def __init__(self, recipe: Recipe, ground: Ground, sizes: Sizes, split: Split, lessons: Lessons) -> None:
        self._recipe, self._ground, self._sizes, self._split, self._lessons = recipe, ground, sizes, split, lessons
        self._pays, self._device = recipe.cost(1) > 0, next(recipe.parameters()).device
        self._optimiser = torch.optim.Adam([p for p in recipe.parameters() if p.requires_grad], 1.0, fused=True)
        # Measuring moves batch statistics and the like, and must start from the same ones if it is done again.
        self._buffers = self._copied_buffers()
        self.rows, self.default_steps = sizes.rows, sizes.free_steps  # only a method without queries has no budget
        calibration = recipe.set_up_cost and recipe.set_up_cost + _CALIBRATION_ROWS
        self.set_up_cost = self._pays * (len(split.held) + calibration)
        self.judge = Judge(self._score, self._pays * _JUDGED_DRAWS * len(split.held))

    @property
    def free_steps(self) -> int:
        return self._sizes.free_steps * self._pays

    @property
    def step_cost(self) -> int:
        return self._pays * (self._recipe.cost(self.rows) + self.rows)

    def set_up(self, model: RemoteModel, before: Score) -> None:
        self._lessons.forget()
        if self._recipe.set_up_cost:
            self._recipe.set_up(model, self._lessons.lesson(self._split.batch(0, _CALIBRATION_ROWS), "set-up", model))
            assert model.tag is not None
            self.set_up_cost = len(self._split.held) + model.tag.evaluations  # what was set aside goes to steps
        self._keep()

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float | None:
        self._undo()
        paid = self._pays and step >= self.free_steps
        if paid:
            lesson = self._lessons.lesson(batch, f"step {step}", model, self._recipe.draws)
        else:
            batch = batch if self._sizes.free_rows == self.rows else self._split.batch(step, self._sizes.free_rows)
            lesson = self._lessons.lesson(batch, f"step {step}")
        self._optimiser.zero_grad()
        self._recipe.train()
        with seeded(lesson.seed, self._device), torch.enable_grad():  # for dropout, and for drawing rows to probe
            if paid:
                return float(doubt(self._recipe.measure(model, lesson, step)).mean())
            loss = self._recipe.free_loss(lesson)
            if not loss.isfinite():
                raise NotFinite("the denoiser's error is NaN or infinite")
            loss.backward()
        return None if self._pays else float(loss.detach())

    def update(self, step: int, steps: int) -> None:
        free = self.free_steps if self._pays else steps
        if step < free:
            scheduled_step(self._optimiser, _FREE_RATE * cosine(step, free, _WARM_UP))
        else:
            if step == free:
                self._optimiser.state.clear()  # the gradients are now of another loss, and of another size
            scheduled_step(self._optimiser, self._recipe.rate * cosine(step - free, steps - free, _WARM_UP))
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
        learnt = storage.prefixed("recipe", self._recipe.state_dict())
        return (
            learnt
            | optimiser_state(self._optimiser)
            | {"labels": self._lessons.known, "set_up_cost": torch.tensor(self.set_up_cost)}
        )

    def restore(self, state: Tensors) -> None:
        self._recipe.load_state_dict(storage.section("recipe", state))
        restore_optimiser(self._optimiser, state)
        self._lessons.known = state["labels"].clone()
        self.set_up_cost = int(state["set_up_cost"])
        self._keep()

    def _score(self, view: RemoteModel) -> Score:
        """On the held-out rows, under noise that is the same each time: agreement with the clean label, and doubt.

        Without queries, the loss is the squared error.
        """
        split, parts, agree, draws = self._split, [], [], _JUDGED_DRAWS if self._pays else 1
        self._undo()
        for _, batch in batches(split.held_rows, split.held, view.description):
            # The first score is of the model as it was, which is when the labels are asked for.
            lesson = self._lessons.lesson(batch, "held out", view if self._pays else None, draws)
            if self._pays:
                answer = view.ask(replace(lesson.query(lesson.noisy), want_labels=True))
                assert answer.losses is not None and answer.labels is not None
                parts.append(doubt(answer.losses.view(draws, -1).mean(0)))
                agree.append(answer.labels == lesson.labels)
            else:
                learnt = len(view.fronts) > len(self._ground.model.fronts)
                error = (self._denoised(lesson.noisy) if learnt else lesson.noisy) - lesson.clean
                parts.append(error.flatten(1).square().mean(1).double().cpu() / self._ground.frame.spread**2)
        self._keep()
        losses = torch.cat(parts)
        return Score(
            float(losses.mean()), float(torch.cat(agree).double().mean()) if agree else None, len(losses), losses
        )

    @torch.no_grad()
    def _denoised(self, x: torch.Tensor) -> torch.Tensor:
        front, parts = self._recipe.front.eval(), x.float().split(max(1, _VALUES_AT_ONCE // x[0].numel()))
        return torch.cat([front(part.to(self._device)) for part in parts])

    def _copied_buffers(self) -> list[torch.Tensor]:
        return [buffer.clone() for buffer in self._recipe.buffers()]

    def _keep(self) -> None:
        self._buffers = self._copied_buffers()
        self._lessons.keep()

    def _undo(self) -> None:
        self._lessons.forget()
        for buffer, kept in zip(self._recipe.buffers(), self._buffers, strict=True):
            buffer.copy_(kept)
