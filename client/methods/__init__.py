"""Ways to tune. Each is a frozen set of settings that makes a learner for the training loop."""

from typing import Protocol

from ...core.description import Description
from ...protos.errors import InvalidArgument
from ..data import image_layout
from ..training import Learner, Setting
from ..training.learner import require_positive
from .ask_tell import AskTell
from .coordinates import DeepZero, SparseAdam
from .cross_adam import CrossAdam
from .front import FrontEndMethod
from .mezo import MeZO
from .recipe import Recipe

__all__ = [
    "METHODS",
    "AskTell",
    "CrossAdam",
    "DeepZero",
    "FrontEndMethod",
    "MeZO",
    "Method",
    "Recipe",
    "SparseAdam",
    "choose_method",
]

# Above this, a dense offset is too much to send with every step.
LARGEST_DENSE = 4_000_000


class Method(Protocol):
    def learner(self, setting: Setting) -> Learner: ...


METHODS: dict[str, Method] = {
    "cross-adam": CrossAdam(),
    "sparse-adam": SparseAdam(),
    "deepzero": DeepZero(),
    "mezo": MeZO(),
    "low-rank": MeZO(rank=4),
    "front-end": FrontEndMethod(),
    "colour": FrontEndMethod("colour"),
    "affine": FrontEndMethod("affine"),
    "prompt": FrontEndMethod("prompt"),
}


def choose_method(method: str | Method, model: Description) -> tuple[str, Method]:
    """A method and its name. "auto" goes by how much is tunable."""
    if not isinstance(method, str):
        require_positive(method)
        return type(method).__name__, method
    if method == "auto":
        size = sum(tensor.size for tensor in model.tunable.values())
        floats = [spec for spec in model.inputs if spec.dtype.startswith("float")]
        # A colour front-end has fewer parameters than its input has probes; the others have more.
        few = size or (floats and image_layout(floats[0]))
        method = "front-end" if not few else "cross-adam" if size <= LARGEST_DENSE else "mezo"
    if method not in METHODS:
        raise InvalidArgument(f"there is no method {method!r}; choose auto, {', '.join(METHODS)}")
    return method, METHODS[method]
