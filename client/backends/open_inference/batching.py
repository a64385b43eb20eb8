"""Running any number of rows on a server that does not say how many it takes."""

from collections.abc import Mapping, Sequence

import torch

from ....protos.errors import ModelFailed, WrongShape
from ..backend import Meter
from .wire import Endpoint, Refused

# Under the 4 MiB that a gRPC server accepts by default.
_REQUEST_BYTES = 4_000_000


class Batcher:
    """Sends what fits a default message, halves a batch that is refused, and remembers the size that worked.

    A model that is not `batched` has no axis for rows, and its `fixed_rows` is 1.
    """

    def __init__(self, endpoint: Endpoint, meter: Meter, fixed_rows: int | None, batched: bool) -> None:
        self._endpoint, self._meter, self._fixed = endpoint, meter, fixed_rows
        self._batched = batched
        self._most_rows: dict[int, int] = {}  # by the bytes of a row

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], outputs: Sequence[str], *, split: bool = True
    ) -> dict[str, torch.Tensor]:
        """The outputs that have a row for each input row. Rows are counted on the meter as they are answered."""
        rows, row_bytes = len(next(iter(inputs.values()))), sum(x[0].nbytes for x in inputs.values())
        if not split and self._fixed and rows != self._fixed:
            raise WrongShape(f"the model mixes its rows, and takes exactly {self._fixed} of them")
        most = self._fixed or self._most_rows.get(row_bytes) or max(1, _REQUEST_BYTES // row_bytes)
        most, done, parts = most if split else rows, 0, []
        while done < rows:
            count = min(most, rows - done)
            try:
                parts.append(self._part({name: x[done : done + count] for name, x in inputs.items()}, count, outputs))
            except Refused as error:
                if not split:
                    raise Refused(f"{error} (the model mixes its rows, so the batch of {rows} was not split)") from None
                if count == 1 or self._fixed:
                    raise
                most = 1 << (count - 1).bit_length() - 1  # limits are mostly powers of two
                continue
            self._meter.count(evaluations=count)
            done += count
        # Only now is it known that the size was the cause of any refusal, and not a bad row.
        if split:
            self._most_rows[row_bytes] = most
        if len({tuple((name, y.shape[1:]) for name, y in part.items()) for part in parts}) > 1:
            raise ModelFailed("the model's outputs change in shape from one batch to the next")
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _part(self, inputs: Mapping[str, torch.Tensor], rows: int, outputs: Sequence[str]) -> dict[str, torch.Tensor]:
        sent = self._fixed or rows
        if sent > rows:
            inputs = {name: x[torch.arange(sent).clamp(max=rows - 1)] for name, x in inputs.items()}
        if not self._batched:
            inputs = {name: x[0] for name, x in inputs.items()}
        answered = self._endpoint.infer(inputs, outputs, sent)
        if self._fixed == 1:
            answered = {name: y if y.shape[:1] == (1,) else y[None] for name, y in answered.items()}
        return {name: y[:rows] for name, y in answered.items() if y.shape[:1] == (sent,)}
