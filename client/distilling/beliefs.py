"""What each row of the pool probably is, from a few labels and some noisy answers.

Each answer is denoised by Bayes' rule, from the sd that came with it. A ridge regression on the rows' embedding then
spreads labels and answers over the pool, and averages away much of the noise that is left.
"""

import torch
import torch.nn.functional as F

from ...core.private_query import PrivateAnswer
from ..local.public import UNLABELLED

_RIDGE = 0.5
# Log odds for each unit of the regression's scores.
_SHARPNESS = 12.0
# Even without noise, the winner's share of the votes varies by about this much.
_DISAGREEMENT = 0.25
# A row's own answer corrects the regression where that fits poorly. It is in there already, so it counts only in part.
_OWN_ANSWER = 0.4


def denoised(answer: PrivateAnswer) -> torch.Tensor:
    """The posterior of each row's class, from votes or probabilities that are taken for that class plus noise."""
    return (answer.values / (answer.sd**2 + _DISAGREEMENT**2)).softmax(1)


class Beliefs:
    """`points` are [rows, features], and `labels` [rows], with UNLABELLED for most. `open` rows have no answer yet.

    Where some classes are `rare`, all are made to count alike.
    """

    def __init__(self, points: torch.Tensor, labels: torch.Tensor, classes: int, rare: bool = False) -> None:
        self._points, self._labelled, self._rare = points, labels != UNLABELLED, rare
        self._targets = F.one_hot(labels.clamp(min=0), classes).float()
        self.open = ~self._labelled

    def add(self, rows: torch.Tensor, answer: PrivateAnswer) -> None:
        self._targets[rows], self.open[rows] = denoised(answer), False

    def distributions(self) -> torch.Tensor:
        """[rows, classes]."""
        x, targets = self._points[~self.open].double(), self._targets[~self.open].double()
        weighted = x * evening(targets)[:, None] if self._rare else x
        weights = torch.linalg.solve(weighted.T @ x + _RIDGE * torch.eye(x.shape[1]), weighted.T @ targets)
        logits = _SHARPNESS * self._points @ weights.float()
        logits[~self.open] += _OWN_ANSWER * targets.float().clamp(min=1e-6).log()
        return torch.where(self._labelled[:, None], self._targets, logits.softmax(1))


def evening(distributions: torch.Tensor) -> torch.Tensor:
    """A weight for each row, about 1 on average, that gives all classes the same total."""
    totals = distributions.sum(0)
    return distributions @ (totals.mean() / (totals + 3))
