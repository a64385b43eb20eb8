"""Make a hidden classifier certifiably robust, by queries alone."""

from .certificates import Certificates
from .certification import certify, predict
from .defending import Defended, defend
from .focused import Focused
from .published import MSE, DeepZeroDS, ZoAeDS, ZoDS

__all__ = [
    "MSE",
    "Certificates",
    "DeepZeroDS",
    "Defended",
    "Focused",
    "ZoAeDS",
    "ZoDS",
    "certify",
    "defend",
    "predict",
]
