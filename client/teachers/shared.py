"""All that teachers share. It is made here, from public rows alone."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from ...core.description import Input
from ...core.trial import agree
from ...protos.errors import InvalidArgument
from ..local.embedding import embedding
from ..local.fitting import outputs, require_classifier
from ..local.images import Images
from ..local.public import Public
from .heads import built_in_head, taught

Features = Callable[[torch.Tensor], torch.Tensor]

BATCH_ROWS = 1024


@dataclass(frozen=True)
class Shared:
    trunk: nn.Module | None
    auxiliary: nn.Module
    features: torch.Tensor
    images: Images | None  # if the head itself sees them

    def features_of(self, x: torch.Tensor) -> torch.Tensor:
        """Give the head's inputs for a batch of rows."""
        return outputs(self.trunk, x) if self.trunk else x


@contextlib.contextmanager
def stateless(trunk: nn.Module | None, public: torch.Tensor) -> Iterator[None]:
    """Refuse a trunk that has changed by the end of the block: it would carry one subject's rows to the next."""
    if trunk is None:
        yield
        return
    before = outputs(trunk, public.clone())
    buffers = [buffer.clone() for buffer in trunk.buffers()]
    yield
    kept = all(agree(now, then, 0) for now, then in zip(trunk.buffers(), buffers, strict=True))
    if not kept or not agree(outputs(trunk, public.clone()), before, 1e-6):
        raise InvalidArgument(
            "the trunk keeps state or draws random numbers in evaluation mode, so a row's features depend on the rows "
            "before it; give a trunk that is a fixed function"
        )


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
