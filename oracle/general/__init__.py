"""The general path: any graph on ONNX Runtime, restarted where a probe first matters."""

from .engine import GeneralEngine

__all__ = ["GeneralEngine"]
