"""The rows that are to be certified, read once before anything is spent and held to what was read."""

import hashlib
from collections.abc import Mapping

import torch

from ..client.data import Rows, batches
from ..client.scoring import labels_of
from ..core.description import Description
from ..protos.errors import BadFile
from .units import Units


class Voters:
    """`numbers` are their rows of the data. `digest` covers every value of them, and `targets` are labels, if any.

    Any `units` take in the rows too.
    """

    def __init__(self, rows: Rows, numbers: torch.Tensor, model: Description, units: Units | None = None) -> None:
        self._rows, self.numbers = rows, numbers
        targets, digests = [], []
        for places, batch in batches(rows, numbers, model):
            if units is not None:
                units.add(batch.inputs[units.input], rows.distortions(numbers[places].numpy(), units.input))
            targets.append(None if batch.targets is None else labels_of(batch.targets, model.classes))
            digests += _digests(batch.inputs)
        known = [labels for labels in targets if labels is not None]
        self.targets = torch.cat(known) if len(known) == len(targets) else None
        self._digests, self.digest = digests, hashlib.sha256(b"".join(digests)).hexdigest()

    def __len__(self) -> int:
        return len(self.numbers)

    def inputs(self, places: torch.Tensor) -> dict[str, torch.Tensor]:
        """Votes on two versions of a row would certify neither."""
        inputs = self._rows.take(self.numbers[places]).inputs
        for place, digest in zip(places.tolist(), _digests(inputs), strict=True):
            if digest != self._digests[place]:
                raise BadFile(
                    f"row {int(self.numbers[place])} of {self._rows.source} is not what it was when first read; "
                    "use data that stays as it is, with no random transforms"
                )
        return inputs


def _digests(inputs: Mapping[str, torch.Tensor]) -> list[bytes]:
    rows = torch.cat([x.reshape(len(x), -1).contiguous().view(torch.uint8) for x in inputs.values()], 1)
    return [hashlib.sha256(row).digest()[:16] for row in rows.numpy()]
