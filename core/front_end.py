"""A network that runs before the model, kept as self-contained ONNX so that it needs none of its maker's code."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..protos.errors import BadFile
from .chunks import rows_to_run
from .export import to_onnx
from .runtime import UNCHECKED_ON_CUDA, NoCuda, callers_session
from .trial import agree

if TYPE_CHECKING:
    from onnx import ModelProto

_ROW_SHAPES = 256


@dataclass(frozen=True, eq=False)
class FrontEnd:
    """`onnx` maps a batch of float32 to one of the same shape, which goes to the model's input named `input`."""

    input: str
    onnx: bytes
    _sessions: dict[torch.device, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def from_module(input: str, module: nn.Module, example: torch.Tensor) -> "FrontEnd":
        import onnx_ir as ir

        return FrontEnd(input, ir.serde.serialize_model(to_onnx(module, example.float())).SerializeToString())

    def proto(self) -> "ModelProto":
        """Plugins come from other people, so a graph that reads files or can loop without end is refused."""
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load_from_string(self.onnx)
        except DecodeError:
            raise BadFile("the plugin's front-end is not ONNX") from None
        graph = model.graph
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        tensors = [*graph.initializer, *(tensor for a in attributes for tensor in (a.t, *a.tensors))]
        plain = not model.functions and not graph.sparse_initializer and not any(node.domain for node in graph.node)
        nested = any(a.HasField("g") or a.graphs or a.HasField("sparse_tensor") or a.sparse_tensors for a in attributes)
        if (
            len(graph.input) != 1
            or len(graph.output) != 1
            or not plain
            or nested
            or any(t.external_data for t in tensors)
        ):
            raise BadFile(
                "a front-end must have one input and one output, and no subgraphs, custom nodes or side files"
            )
        return model

    def __call__(self, x: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """It runs on `device`, by default that of `x`, and gives its result on the CPU."""
        if (device := device or x.device) not in self._sessions:
            self._sessions[device] = self._opened(device)
        session, rows = self._sessions[device], rows_to_run(x, device)
        name, parts = session.get_inputs()[0].name, x.float().split(rows)
        try:
            results = [session.run(None, {name: part.numpy(force=True)})[0] for part in parts]
        except Exception as error:
            raise BadFile(f"the plugin's front-end fails on a batch of shape {list(x.shape)}: {error}") from None
        return torch.cat([torch.from_numpy(result) for result in results]).to(x.dtype)

    def by_row(self, x: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """As a call, but no row can affect another: they run together only where the graph proves that."""
        if len(x) == 1 or self._keeps_rows_apart(tuple(x.shape[1:])):
            return self(x, device)
        return one_at_a_time(functools.partial(self, device=device), x)

    @functools.cached_property
    def _keeps_rows_apart(self) -> Callable[[tuple[int, ...]], bool]:
        from .row_proof import keeps_rows_apart

        return functools.lru_cache(_ROW_SHAPES)(functools.partial(keeps_rows_apart, self.proto()))

    def _opened(self, device: torch.device) -> Any:
        model = self.proto()
        try:
            if device.type == "cuda" and _computes_indices(model):
                raise NoCuda("it computes indices, which a GPU would not check")
            return callers_session(model.SerializeToString(), device)
        except NoCuda as error:
            warnings.warn(f"the plugin's front-end runs on the CPU: {error}", stacklevel=2)
            return self._opened(torch.device("cpu"))
        except Exception as error:
            raise BadFile(f"the plugin's front-end cannot be loaded: {error}") from None


def _computes_indices(model: "ModelProto") -> bool:
    nodes = model.graph.node
    constants = {tensor.name for tensor in model.graph.initializer}
    constants.update(name for node in nodes if node.op_type == "Constant" for name in node.output)
    return any(node.op_type in UNCHECKED_ON_CUDA and node.input[1] not in constants for node in nodes)


def one_at_a_time(front: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.cat([front(row) for row in x.split(1)])


def mixes_rows(front: Callable[[torch.Tensor], torch.Tensor], batch: torch.Tensor) -> bool:
    """Whether a front-end gives the first or the last row something else when it is alone, as a random one does too.

    This trial finds mistakes. Passing it proves nothing, so rows that must stay apart still go `by_row`.
    """
    together, alone = front(batch)[[0, -1]], torch.cat([front(batch[:1]), front(batch[-1:])])
    return not agree(alone, together, 1e-4)
