"""Serving: a hidden ONNX model that answers loss queries under a budget."""

from .apply import apply
from .hosting.check import Report, check
from .hosting.network import SERVER_OPTIONS
from .hosting.oracle import Oracle, add_oracle
from .hosting.server import Server, serve
from .private.owner import bring_teachers, create_data_set, open_data_set, share_data_set

__all__ = [
    "SERVER_OPTIONS",
    "Oracle",
    "Report",
    "Server",
    "add_oracle",
    "apply",
    "bring_teachers",
    "check",
    "create_data_set",
    "open_data_set",
    "serve",
    "share_data_set",
]
