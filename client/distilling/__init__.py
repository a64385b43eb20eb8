"""Teaching a small student from a private model's noisy answers."""

from .propagate import Propagate
from .result import Distilled
from .rona import Rona
from .run import distill, named_method

__all__ = ["Distilled", "Propagate", "Rona", "distill", "named_method"]
