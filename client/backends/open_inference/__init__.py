"""The backend for a stock Open Inference Protocol server: Triton, KServe or MLServer."""

from .backend import OpenInferenceBackend
from .declared import Declared

__all__ = ["Declared", "OpenInferenceBackend"]
