"""All that teachers share. It is made here, from public rows alone."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

from ...core.description import Input
from ..data import Rows
from ..local.embedding import embedding
from ..local.fitting import outputs, require_classifier
from ..local.images import Images
from ..local.public import Public
from .heads import built_in_head, taught

BATCH_ROWS = 1024


@dataclass(frozen=True)
class Shared:
    trunk: nn.Module | None
    auxiliary: nn.Module
    features: torch.Tensor
    images: Images | None  # if the head itself sees them

    def of(self, rows: Rows, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The head's inputs and the labels. Rows are batched only together, as rounding may depend on a batch."""
        batches = ((inputs["x"], y) for inputs, y in map(rows.take, indices.split(BATCH_ROWS)))
        xs, ys = zip(*((outputs(self.trunk, x) if self.trunk else x, y) for x, y in batches), strict=True)
        return torch.cat(xs), torch.cat(ys)


def shared_by_all(
    public: Public, spec: Input, classes: int, head: str | nn.Module, trunk: nn.Module | None, epochs: int, rate: float
) -> Shared:
    """A built-in head stands on an embedding of the trunk's features. The owner's own takes them as they are."""
    images, labelled, trunk = Images.of(spec, public.x), public[public.labelled], copy.deepcopy(trunk)
    if isinstance(head, str):
        trunk, points = embedding(public.x, images, trunk)
        start, x, example = built_in_head(head, points.shape[1], classes), points[public.labelled], points[[0, -1]]
    else:
        both = torch.cat([public.x[[0, -1]], labelled.x])
        require_classifier(nn.Sequential(trunk or nn.Identity(), copy.deepcopy(head)), both, classes, "architecture")
        both = outputs(trunk, both) if trunk else both
        start, x, example = copy.deepcopy(head).cpu(), both[2:], both[:2]
    images = None if trunk else images
    auxiliary = taught(start, x, labelled.y, epochs, rate, images, int(torch.randint(1 << 62, ()))) if len(x) else start
    return Shared(trunk, auxiliary.eval(), example, images)
