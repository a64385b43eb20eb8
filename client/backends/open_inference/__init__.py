"""The backend for a stock Open Inference Protocol server: Triton, KServe or MLServer."""

from .backend import OpenInferenceBackend
from .declared import Declared
from .wire import Endpoint

__all__ = ["Declared", "Endpoint", "OpenInferenceBackend"]
