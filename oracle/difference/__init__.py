"""The difference path: carry D = (probed − base)/μ through the graph, so that nothing cancels."""

from .compiler import compiler
from .engine import DifferenceEngine, DifferencePass
from .kernels import Kernels
from .program import Unsupported

__all__ = ["DifferenceEngine", "DifferencePass", "Kernels", "Unsupported", "compiler"]
