"""The one training loop, and what a run on it has when it pays by queries: a budget, held-out rows and a checkpoint."""

from .learner import Judge, Learner, Setting
from .loop import descend
from .plans import Plan
from .record import Point
from .result import Trained
from .run import Run

__all__ = ["Judge", "Learner", "Plan", "Point", "Run", "Setting", "Trained", "descend"]
