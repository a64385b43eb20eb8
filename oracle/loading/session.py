"""ONNX Runtime sessions over part of a graph, taking and giving torch tensors on the CPU or on a GPU."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from ...core.export import LARGEST_SINGLE_FILE
from ...core.runtime import runtime_session
from .graph import ONNX_DTYPES, name_of, operands, upstream

CPU = torch.device("cpu")


class Session:
    """Computes `outputs` from those of `given` that they need. Any other weight is built in."""

    def __init__(
        self,
        model: ir.Model,
        given: Sequence[ir.Value] | None = None,
        outputs: Sequence[ir.Value] | None = None,
        *,
        device: torch.device = CPU,
        optimise: bool = True,
        threads: int | None = None,
    ) -> None:
        graph = model.graph
        given, outputs = graph.inputs if given is None else given, graph.outputs if outputs is None else outputs
        fed = set(given)
        nodes = upstream(graph, outputs, fed)
        read = {*outputs, *(value for node in nodes for value in operands(node))}
        inputs = [value for value in given if value in read]
        weights = [value for value in graph.initializers.values() if value in read and value not in fed]
        view = ir.GraphView(
            inputs, outputs, nodes=nodes, initializers=weights, opset_imports=dict(graph.opset_imports), name="part"
        )
        proto = ir.serde.serialize_model(ir.Model(view, ir_version=model.ir_version))  # type: ignore[arg-type]
        size = sum(value.const_value.nbytes for value in weights if value.const_value is not None)
        self._session = _open(proto, size, device, optimise, threads or torch.get_num_threads())
        self._device = device
        self.inputs, self.outputs = [name_of(value) for value in inputs], [name_of(value) for value in outputs]

    def __call__(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Outputs that torch has no type for, such as strings and sequences, are left out."""
        binding, kind, number = self._session.io_binding(), self._device.type, self._device.index or 0
        tensors = {name: values[name].contiguous() for name in self.inputs}
        for name, tensor in tensors.items():
            bind(binding, name, tensor)
        for name in self.outputs:
            binding.bind_output(name, kind, number)
        options = ort.RunOptions()
        if kind == "cuda":
            # Each session has an arena of its own, and a graph may be cut into hundreds.
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{number}")
            torch.cuda.synchronize(self._device)  # the runtime has streams of its own
        self._session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        results = zip(self.outputs, binding.get_outputs(), strict=True)
        return {name: made for name, value in results if (made := _to_torch(value)) is not None}

    def output(self, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The first output."""
        return self(values)[self.outputs[0]]


def bind(binding: Any, name: str, x: torch.Tensor) -> None:
    """Without a copy: `x` is contiguous, and must outlive the run."""
    binding.bind_input(name, x.device.type, x.device.index or 0, int(ONNX_DTYPES[x.dtype]), x.shape, x.data_ptr())


_FROM_ONNX = {int(code): dtype for dtype, code in ONNX_DTYPES.items()}


def _to_torch(value: Any) -> torch.Tensor | None:
    if not value.is_tensor() or value.element_type() not in _FROM_ONNX:
        return None
    # The runtime hands booleans over as bytes.
    return torch.utils.dlpack.from_dlpack(value._ortvalue.to_dlpack()).view(_FROM_ONNX[value.element_type()])


def _open(proto: onnx.ModelProto, size: int, device: torch.device, optimise: bool, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures come as exceptions
    options.intra_op_num_threads = threads
    # There are many sessions, so none may hold on to memory between its runs.
    options.enable_cpu_mem_arena = False
    # One block for a whole run would be too large for malloc to keep, and would be faulted in every time.
    options.enable_mem_pattern = device.type != "cpu"
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        source: bytes | Path = Path(folder, "model.onnx")
        if size > LARGEST_SINGLE_FILE:
            onnx.save_model(proto, source, save_as_external_data=True)  # type: ignore[arg-type]
        else:
            source = proto.SerializeToString()
        return runtime_session(source, options, device)
