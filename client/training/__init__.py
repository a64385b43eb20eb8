"""The one training loop: its budget, its held-out rows, its progress, and saving and resuming it."""

from .learner import Judge, Learner, Setting
from .progress import Plan, Point, Progress
from .result import Trained
from .run import Run

__all__ = ["Judge", "Learner", "Plan", "Point", "Progress", "Run", "Setting", "Trained"]
