"""Clean rows with noise added, and with the model's own labels, each of which is paid for once."""

from collections.abc import Sequence

import torch

from ..client import RemoteModel
from ..client.data import Batch, Rows
from ..client.data.rows import Array
from ..core.noise import Noise
from ..core.signs import derive_seed
from .recipe import Lesson

_NOT_ASKED = -2


class Numbered(Rows):
    """Rows whose targets are their own numbers, from `first`."""

    def __init__(self, rows: Rows, first: int = 0) -> None:
        self._rows, self._first, self.source = rows, first, rows.source

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self, indices: Array) -> Batch:
        return Batch(self._rows.take(torch.from_numpy(indices)).inputs, torch.from_numpy(indices).long() + self._first)

    def _identity(self) -> Sequence[object]:
        return [self._rows.fingerprint]


class Lessons:
    """Batches come from `Numbered` rows. New labels are kept only by `keep`, so work that is cut short is repeated."""

    def __init__(self, rows: int, name: str, sigma: float, seed: int, device: torch.device) -> None:
        self._name, self._sigma, self._seed, self._device = name, sigma, seed, device
        self.known = torch.full((rows,), _NOT_ASKED, dtype=torch.int32)
        self._new: list[tuple[torch.Tensor, torch.Tensor]] = []

    def lesson(self, batch: Batch, purpose: str, model: RemoteModel | None = None, draws: int = 1) -> Lesson:
        """The noise follows from `purpose` and the rows' numbers. `model` is asked for the labels that are missing."""
        assert batch.targets is not None
        seed, clean = derive_seed(self._seed, purpose), batch.inputs[self._name].float().to(self._device)
        noise = Noise.of(
            self._name, self._sigma, [derive_seed(seed, str(row)) for row in batch.targets.tolist()], draws
        )
        inputs = {name: torch.cat([x] * draws) for name, x in batch.inputs.items()}
        labels = self._labels(batch, model).repeat(draws)
        return Lesson(self._name, inputs, torch.cat([clean] * draws), noise.added(clean).flatten(0, 1), labels, seed)

    def forget(self) -> None:
        self._new = []

    def keep(self) -> None:
        for numbers, labels in self._new:
            self.known[numbers] = labels.int()
        self.forget()

    def _labels(self, batch: Batch, model: RemoteModel | None) -> torch.Tensor:
        assert batch.targets is not None
        labels = self.known[batch.targets].long()
        if model is not None and (missing := labels == _NOT_ASKED).any():
            labels[missing] = model.predict({name: x[missing] for name, x in batch.inputs.items()})
            self._new.append((batch.targets, labels))
        return labels
