"""Keys, budgets and charges, in SQLite or PostgreSQL."""

from ...core.permissions import PERMISSIONS
from .charges import Charge, Ledger, Order
from .data_sets import DataSets, Purchase, StoredDataSet
from .database import Database
from .keys import Account, Caller, Keys
from .marks import Marks
from .usage import Usage, prune, usage

__all__ = [
    "PERMISSIONS",
    "Account",
    "Caller",
    "Charge",
    "DataSets",
    "Database",
    "Keys",
    "Ledger",
    "Marks",
    "Order",
    "Purchase",
    "StoredDataSet",
    "Usage",
    "prune",
    "usage",
]
