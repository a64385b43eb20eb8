"""Make a hidden classifier certifiably robust, by queries alone."""

from .certificates import Certificates
from .certification import certify, predict
from .defending import Defended, defend
from .focused import Focused
from .published import MSE, DeepZeroDS, ZoAeDS, ZoDS
from .quotes import Counting

__all__ = [
    "MSE",
    "Certificates",
    "Counting",
    "DeepZeroDS",
    "Defended",
    "Focused",
    "ZoAeDS",
    "ZoDS",
    "certify",
    "defend",
    "predict",
]
