"""Checking a query against a description: the client to fail early, the oracle before it charges.

A description is all that these checks see, so their messages cannot give anything else away.
"""

from .moves import checked_offset
from .queries import checked, is_quick, require_few_seeds, require_within_limits, seed_bytes
from .tensors import checked_inputs

__all__ = [
    "checked",
    "checked_inputs",
    "checked_offset",
    "is_quick",
    "require_few_seeds",
    "require_within_limits",
    "seed_bytes",
]
