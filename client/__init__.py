"""Learning: a connection to a hidden model, estimators of its gradient, and training on them."""

from ..core.export import export
from ..core.plugin import Plugin
from ..core.progress import Progress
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
from .distilling import Distilled, Propagate, Rona, distill
from .estimating.estimators import CGE, RGE, Estimator, SparseCGE
from .estimating.input_probing import InputProbing
from .estimating.shares import root_shares, zo_grasp
from .methods import AskTell, CrossAdam, DeepZero, FrontEndMethod, MeZO, Recipe, SparseAdam
from .model import RemoteModel
from .planning import Forecast, plan
from .scoring import Score, evaluate
from .teachers import train_teachers
from .training import Trained
from .tuning import tune

__all__ = [
    "CGE",
    "RGE",
    "AskTell",
    "BadKey",
    "BudgetExhausted",
    "CrossAdam",
    "DataOptions",
    "DeepZero",
    "Distilled",
    "Estimator",
    "Forecast",
    "FrontEndMethod",
    "InputProbing",
    "InvalidArgument",
    "MeZO",
    "NotPermitted",
    "Plugin",
    "Progress",
    "Propagate",
    "Recipe",
    "RemoteModel",
    "Rona",
    "Score",
    "SparseAdam",
    "SparseCGE",
    "Trained",
    "Unreachable",
    "VersionMismatch",
    "ZoracleError",
    "connect",
    "distill",
    "evaluate",
    "export",
    "plan",
    "root_shares",
    "train_teachers",
    "tune",
    "zo_grasp",
]
