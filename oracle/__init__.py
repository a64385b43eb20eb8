"""Serving: a hidden ONNX model that answers loss queries under a budget."""

from .apply import apply
from .private.owner import bring_teachers, create_data_set, open_data_set, share_data_set
from .server.check import Report, check
from .server.network import SERVER_OPTIONS
from .server.oracle import Oracle, add_oracle
from .server.server import Server, serve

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
