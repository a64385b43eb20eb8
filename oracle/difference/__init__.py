"""The difference path: carry D = (probed − base)/μ through the graph, so that nothing cancels."""

from .engine import DifferenceEngine
from .program import Unsupported

__all__ = ["DifferenceEngine", "Unsupported"]
