"""The part of a teacher that learns. Each is a function of the auxiliary teacher, one shard and a seed, and no more."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from ...core.devices import chosen_device, seeded
from ...protos.errors import InvalidArgument
from ..data.rows import repeatable
from ..local.fitting import fit
from ..local.images import Images

HEADS = ("linear", "mlp")
_HIDDEN = 64
# The logit of a sure class, for features of norm about 1, and how much a fit is held back.
_SURE, _RIDGE = 8.0, 0.1
_ROWS = 64
# In an epoch, however small a shard is.
_FEWEST_STEPS = 4


class Ridge(nn.Linear):
    """A linear head that is fitted in closed form, which on a few hundred rows beats descent."""


def built_in_head(name: str, features: int, classes: int) -> nn.Module:
    if name == "linear":
        head = Ridge(features, classes)
        for weight in head.parameters():
            nn.init.zeros_(weight)
        return head
    if name != "mlp":
        raise InvalidArgument(f"there is no architecture {name!r}; there are {', '.join(HEADS)}, or give a module")
    middle = nn.Sequential(nn.Linear(features, _HIDDEN), nn.ReLU())
    return nn.Sequential(OrderedDict(middle=middle, head=nn.Linear(_HIDDEN, classes)))


def taught(
    start: nn.Module, x: torch.Tensor, y: torch.Tensor, epochs: int, rate: float, images: Images | None, seed: int
) -> nn.Module:
    """A copy of `start`, fine-tuned on these rows."""
    head = copy.deepcopy(start)
    if isinstance(head, Ridge):
        _solve(head, x, y)
    else:
        with repeatable(seed), seeded(seed, chosen_device("auto")):
            fit(head, x, y, epochs * max(-(-len(x) // _ROWS), _FEWEST_STEPS), rate=rate, rows=_ROWS, images=images)
    return head


@torch.no_grad()
def _solve(head: Ridge, x: torch.Tensor, y: torch.Tensor) -> None:
    """The least change to the weights that fits what they now get wrong."""
    wrong = (_SURE * (F.one_hot(y, head.out_features) - 1 / head.out_features) - head(x)).double()
    x = x.double()
    if len(x) < x.shape[1]:
        change = x.T @ torch.linalg.solve(x @ x.T + _RIDGE * torch.eye(len(x)), wrong)
    else:
        change = torch.linalg.solve(x.T @ x + _RIDGE * torch.eye(x.shape[1]), x.T @ wrong)
    head.weight += change.T.float()
