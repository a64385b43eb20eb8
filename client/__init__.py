"""Learning: a connection to a hidden model, estimators of its gradient, and training on them."""

from ..core.export import export
from ..core.plugin import Plugin
from ..protos.errors import (
    BadKey,
    BudgetExhausted,
    InvalidArgument,
    NotPermitted,
    Unreachable,
    VersionMismatch,
    ZoracleError,
)
from .connection import connect
from .data import DataOptions
from .estimators import CGE, RGE, SparseCGE
from .input_gradient import InputProbing
from .methods import DeepZero, FrontEndMethod, MeZO, SparseAdam
from .model import RemoteModel
from .scoring import Score, evaluate
from .shares import root_shares, zo_grasp
from .training import Progress, Trained
from .tuning import tune

__all__ = [
    "CGE",
    "RGE",
    "BadKey",
    "BudgetExhausted",
    "DataOptions",
    "DeepZero",
    "FrontEndMethod",
    "InputProbing",
    "InvalidArgument",
    "MeZO",
    "NotPermitted",
    "Plugin",
    "Progress",
    "RemoteModel",
    "Score",
    "SparseAdam",
    "SparseCGE",
    "Trained",
    "Unreachable",
    "VersionMismatch",
    "ZoracleError",
    "connect",
    "evaluate",
    "export",
    "root_shares",
    "tune",
    "zo_grasp",
]
