"""What each row of the pool probably is, from a few labels and some noisy answers.

A ridge regression on the rows' embedding spreads them over the pool. Each answer is denoised by Bayes' rule: its known
noise gives the likelihood, and what the regression makes of all the other rows gives the prior.
"""

import torch
import torch.nn.functional as F

from ...core.private_query import PrivateAnswer
from ..local.public import UNLABELLED

_RIDGE = 0.3
# Log odds for each unit of the regression's scores: as a belief, and as the prior for an answer.
_SHARPNESS, _PRIOR = 12.0, 3.0
# Even without noise, the winner's share of the votes varies by about this much.
_DISAGREEMENT = 0.3
_PASSES = 2


class Beliefs:
    """`points` are [rows, features], and `labels` [rows], with UNLABELLED for most."""

    def __init__(self, points: torch.Tensor, labels: torch.Tensor, classes: int) -> None:
        self._points, self._labelled = points, labels != UNLABELLED
        self._labels = F.one_hot(labels.clamp(min=0), classes).float()
        self._evidence = torch.zeros(len(points), classes)
        self.open = ~self._labelled

    def add(self, rows: torch.Tensor, answer: PrivateAnswer) -> None:
        """Votes or probabilities. Were the truth one class, this is its log-likelihood, up to a constant."""
        self._evidence[rows] += answer.values / (answer.sd**2 + _DISAGREEMENT**2)
        self.open[rows] = False

    def distributions(self) -> torch.Tensor:
        """[rows, classes]."""
        known, classes = ~self.open, self._labels.shape[1]
        x, given, evidence = self._points[known].double(), self._labelled[known, None], self._evidence[known]
        solver = torch.linalg.solve(x.T @ x + _RIDGE * torch.eye(x.shape[1]), x.T)
        leverage, prior = (x * solver.T).sum(1, keepdim=True), torch.zeros_like(evidence)
        for _ in range(_PASSES):
            targets = torch.where(given, self._labels[known], (evidence + prior).softmax(1)).double() - 1 / classes
            weights = solver @ targets
            # What each row would be given if it were left out.
            prior = _PRIOR * ((x @ weights - leverage * targets) / (1 - leverage)).float()
        logits = _SHARPNESS * self._points @ weights.float()
        return torch.where(self._labelled[:, None], self._labels, logits.softmax(1))
