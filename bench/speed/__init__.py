"""How fast the oracle answers through gRPC, beside a plain PyTorch loop and plain ONNX Runtime."""

from .mix import Coordinates, standard_mix, thinned

__all__ = ["Coordinates", "standard_mix", "thinned"]
