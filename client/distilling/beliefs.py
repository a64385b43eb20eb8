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


def denoised(answer: PrivateAnswer) -> torch.Tensor:
    """The posterior of each row's class, from votes or probabilities that are taken for that class plus noise."""
    return (answer.values / (answer.sd**2 + _DISAGREEMENT**2)).softmax(1)


class Beliefs:
    """`points` are [rows, features], and `labels` [rows], with UNLABELLED for most. `open` rows have no answer yet."""

    def __init__(self, points: torch.Tensor, labels: torch.Tensor, classes: int) -> None:
        self._points, self._labelled = points, labels != UNLABELLED
        self._targets = F.one_hot(labels.clamp(min=0), classes).float()
        self.open = ~self._labelled

    def add(self, rows: torch.Tensor, answer: PrivateAnswer) -> None:
        self._targets[rows], self.open[rows] = denoised(answer), False

    def distributions(self) -> torch.Tensor:
        """[rows, classes]."""
        x, targets = self._points[~self.open].double(), self._targets[~self.open].double()
        weights = torch.linalg.solve(x.T @ x + _RIDGE * torch.eye(x.shape[1]), x.T @ targets)
        spread = (_SHARPNESS * self._points @ weights.float()).softmax(1)
        return torch.where(self._labelled[:, None], self._targets, spread)
