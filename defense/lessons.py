"""Clean rows with noise added, and with the model's own labels, each of which is paid for once."""

from dataclasses import dataclass, field, replace

import torch

from ..client import RemoteModel
from ..client.data import Batch
from ..core.noise import Noise
from ..core.query import Query
from ..core.signs import derive_seed

LOSS = "cross_entropy"
_NOT_ASKED = -2


@dataclass(frozen=True)
class Lesson:
    """Rows of the input `name` with fresh noise, on the denoiser's device: all rows for one draw, then the next.

    `numbers` are the rows' own, once each. `labels` are the model's for the clean rows, negative where it gave none.
    """

    name: str
    inputs: dict[str, torch.Tensor]
    clean: torch.Tensor
    noisy: torch.Tensor
    numbers: torch.Tensor
    seed: int
    labels: torch.Tensor = field(default_factory=lambda: torch.zeros(0))

    def query(self, denoised: torch.Tensor, rows: torch.Tensor | slice = slice(None)) -> Query:
        """The stability loss: the cross-entropy of denoised rows against the labels of the clean ones."""
        inputs = self.inputs | {self.name: denoised.detach().cpu()}
        inputs = {name: x[rows] for name, x in inputs.items()}
        return Query(inputs, self.labels[rows].clamp(min=0), LOSS, want_losses=True)

    def losses(self, model: RemoteModel, denoised: torch.Tensor) -> torch.Tensor:
        losses = model.ask(self.query(denoised)).losses
        assert losses is not None
        return losses


@dataclass(frozen=True)
class Lessons:
    """Noise of `sigma` on the input `name`, for batches of `Numbered` rows."""

    name: str
    sigma: float
    seed: int
    device: torch.device

    def lesson(self, batch: Batch, purpose: str, draws: int = 1) -> Lesson:
        """As yet without labels. The noise follows from `purpose` and the rows' numbers."""
        assert batch.targets is not None
        seed, clean = derive_seed(self.seed, purpose), batch.inputs[self.name].float().to(self.device)
        noise = Noise.of(self.name, self.sigma, [derive_seed(seed, str(row)) for row in batch.targets.tolist()], draws)
        inputs = {name: torch.cat([x] * draws) for name, x in batch.inputs.items()}
        noisy = noise.added(clean).flatten(0, 1)
        return Lesson(self.name, inputs, torch.cat([clean] * draws), noisy, batch.targets, seed)


class Labels:
    """Those `known` of so many rows. New ones are kept only by `keep`, so work that is cut short is repeated."""

    def __init__(self, rows: int) -> None:
        self.known = torch.full((rows,), _NOT_ASKED, dtype=torch.int32)
        self._new: list[tuple[torch.Tensor, torch.Tensor]] = []

    def of(self, lesson: Lesson, model: RemoteModel) -> Lesson:
        """The lesson with its labels. `model` is asked for those that are missing."""
        labels, rows = self.known[lesson.numbers].long(), len(lesson.numbers)
        if (missing := labels == _NOT_ASKED).any():
            labels[missing] = model.predict({name: x[:rows][missing] for name, x in lesson.inputs.items()})
            self._new.append((lesson.numbers, labels))
        return replace(lesson, labels=labels.repeat(len(lesson.noisy) // rows))

    def forget(self) -> None:
        self._new = []

    def keep(self) -> None:
        for numbers, labels in self._new:
            self.known[numbers] = labels.int()
        self.forget()
