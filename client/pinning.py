"""Holding a job to one model, where the server cannot name its model's version as an oracle does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from ..core.checkpoint import Checkpoint, Saver, saving
from ..core.journal import Journal
from ..core.storage import PathLike
from ..core.trial import agree
from ..protos.errors import VersionMismatch
from .backends.open_inference import OpenInferenceBackend
from .model import RemoteModel

_ROWS = 16
_SAME, _SMALLEST_PROBABILITY = 1e-3, 1e-5
_KEY = "pinned outputs"


class Pin:
    """The outputs for a few of a job's own rows, which must be the same whenever it starts and when it ends.

    `inputs` gives the job's rows at some places below `rows`, the same every time. An oracle needs no such check.
    """

    def __init__(
        self, model: RemoteModel, rows: int, inputs: Callable[[torch.Tensor], Mapping[str, torch.Tensor]]
    ) -> None:
        self._model, self._inputs = model, inputs
        self._places = torch.linspace(0, rows - 1, _ROWS, dtype=torch.float64).round().long()
        self._needed = isinstance(model.backend, OpenInferenceBackend) and model.description.repeatable

    @property
    def evaluations(self) -> int:
        return 2 * _ROWS * self._needed

    @contextlib.contextmanager
    def saving(
        self, path: PathLike | None, saved: Checkpoint | None, checkpoint: Callable[[], Checkpoint], journal: Journal
    ) -> Iterator[Saver]:
        """As `core.checkpoint.saving`, for a job that goes on from what was `saved`."""
        if not self._needed:
            with saving(path, checkpoint, journal) as save:
                yield save
            return
        inputs = {name: x.nan_to_num(0, 0, 0) for name, x in self._model.fronted(self._inputs(self._places)).items()}
        bare = RemoteModel(self._model.backend)
        now = bare.outputs(inputs)
        pinned = saved.tensors.get(_KEY, now) if saved else now
        _require_same(now, pinned, "since the checkpoint was begun")

        def with_outputs() -> Checkpoint:
            state = checkpoint()
            return replace(state, tensors=state.tensors | {_KEY: pinned})

        with saving(path, with_outputs, journal) as save:
            yield save
            now = bare.outputs(inputs)
            try:
                _require_same(now, pinned, "during this run")
            except VersionMismatch:
                pinned = torch.zeros(0)  # the answers are of two models, so neither may take them up
                raise


def _require_same(now: torch.Tensor, pinned: torch.Tensor, when: str) -> None:
    if (now >= 0).all() and (pinned >= 0).all():
        # Two confident models give nearly the same probabilities, but for the small ones.
        now, pinned = (x.clamp(min=_SMALLEST_PROBABILITY).log() for x in (now, pinned))
    if not agree(now, pinned, _SAME):
        raise VersionMismatch(
            f"the server's model has changed {when}: it gives other outputs for the same rows; start afresh (--force)"
        )
