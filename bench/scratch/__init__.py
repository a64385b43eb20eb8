"""DeepZero's experiments: networks trained from random weights, with batch statistics, on 32×32 colour images."""

from .experiment import Experiment
from .sparsity import SHARES, misplaced, shares
from .training import follow, train

__all__ = ["SHARES", "Experiment", "follow", "misplaced", "shares", "train"]
