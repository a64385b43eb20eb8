"""Serving: a hidden ONNX model that answers loss queries under a budget."""

from .apply import apply
from .check import Report, check
from .server import Server, serve

__all__ = ["Report", "Server", "apply", "check", "serve"]
