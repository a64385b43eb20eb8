"""ONNX Runtime sessions over part of a graph, taking and giving torch tensors on the CPU or on a GPU."""

import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from ...core.export import LARGEST_SINGLE_FILE
from ...core.runtime import in_turn, runtime_session
from .graph import ONNX_DTYPES, downstream, name_of, operands, upstream
from .indices import guard_indices, indexing_nodes
from .padding import Padding

CPU = torch.device("cpu")

# cuDNN takes every pointer to be a multiple of this.
_ALIGNMENT = 16
# The runtime frees the host's copies of kernels' arguments only at the end of a run that waits.
_RUNS_BETWEEN_WAITS = 4096


class Session:
    """Computes `outputs` from those of `given` that they need. Any other weight is built in.

    On a GPU, a run is queued behind torch's work and not waited for. Call it from `Hardware.compute`. If the inputs
    `by_row` and all outputs have independent rows, name those: a batch may then be padded to an earlier one's size,
    which is faster, but lets the last bits of a result depend on earlier runs.
    """

    def __init__(
        self,
        model: ir.Model,
        given: Sequence[ir.Value] | None = None,
        outputs: Sequence[ir.Value] | None = None,
        *,
        device: torch.device = CPU,
        optimise: bool = True,
        threads: int | None = None,
        by_row: Sequence[str] = (),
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
        part = ir.Model(view, ir_version=model.ir_version)  # type: ignore[arg-type]
        self._checks = _IndexChecks({}, [])
        if device.type == "cuda" and indexing_nodes(model, nodes, inputs):
            part = ir.Model(view.clone(), ir_version=model.ir_version)
            checks = guard_indices(part)
            sources = [value for value in part.graph.inputs if not downstream(part.graph, [value]).isdisjoint(checks)]
            self._checks = _IndexChecks({name_of(ok): node for ok, node in checks.items()}, [*map(name_of, sources)])
        proto = ir.serde.serialize_model(part)
        size = sum(value.const_value.nbytes for value in weights if value.const_value is not None)
        self._session = _open(proto, size, device, optimise, threads or torch.get_num_threads())
        self._device = device
        self._runs = 0
        convolves = any(node.op_type in ("Conv", "ConvTranspose") for node in nodes)
        self._padding = Padding(by_row) if by_row and convolves else None
        self.inputs, self.outputs = [name_of(value) for value in inputs], [name_of(value) for value in outputs]

    def __call__(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Outputs that torch has no type for, such as strings and sequences, are left out."""
        if self._device.type == "cpu":
            return self._run({name: bindable(values[name]) for name in self.inputs}, None)
        return self._padding.run(self._queue, values) if self._padding else self._queue(values)

    def output(self, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The first output."""
        return self(values)[self.outputs[0]]

    def _queue(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        # Any copies are made first: the runtime's stream follows only the work that torch has queued by then.
        tensors = {name: bindable(values[name]) for name in self.inputs}
        self._runs += 1
        options = ort.RunOptions()
        if self._runs % _RUNS_BETWEEN_WAITS:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        with in_turn(self._device):
            results = self._run(tensors, options)
        self._checks.require({name: values[name] for name in self.inputs}, results)
        return {name: results[name] for name in self.outputs if name in results}

    def _run(self, tensors: Mapping[str, torch.Tensor], options: Any) -> dict[str, torch.Tensor]:
        binding = self._session.io_binding()
        names = [*self.outputs, *self._checks.outputs]
        for name, tensor in tensors.items():
            bind(binding, name, tensor)
        for name in names:
            binding.bind_output(name, self._device.type, self._device.index or 0)
        self._session.run_with_iobinding(binding, options)
        results = zip(names, binding.get_outputs(), strict=True)
        return {name: made for name, value in results if (made := _to_torch(value)) is not None}


class _IndexChecks:
    """The `outputs` that say whether each node's indices were in range, and the inputs whose values they depend on."""

    def __init__(self, outputs: Mapping[str, str], sources: Sequence[str]) -> None:
        self.outputs = outputs
        self._sources = sources
        self._passed_shapes: list[torch.Size] | None = None
        self._passed: dict[str, weakref.ref[torch.Tensor]] = {}

    def require(self, inputs: Mapping[str, torch.Tensor], results: Mapping[str, torch.Tensor]) -> None:
        """To read them is to wait for the GPU, so the probes of a batch, which share its token ids, do not."""
        shapes = [x.shape for x in inputs.values()]
        same = shapes == self._passed_shapes and all(seen() is inputs[name] for name, seen in self._passed.items())
        if same or not self.outputs:
            return
        in_range = torch.stack([results[name].all() for name in self.outputs]).tolist()
        for node, passed in zip(self.outputs.values(), in_range, strict=True):
            if not passed:
                raise IndexError(f"an index of {node} is out of range")
        self._passed_shapes = shapes
        self._passed = {name: weakref.ref(inputs[name]) for name in self._sources}


def bindable(x: torch.Tensor) -> torch.Tensor:
    """`x` or a copy of it: contiguous and, on a GPU, aligned, which a slice of a stack need not be."""
    x = x.contiguous()
    return x.clone() if x.is_cuda and x.data_ptr() % _ALIGNMENT else x


def bind(binding: Any, name: str, x: torch.Tensor) -> None:
    """Without a copy: `x` is `bindable`, and must outlive the run."""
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
    # One block for a whole run would be too large for malloc to keep, and an arena would keep one for each shape.
    options.enable_mem_pattern = False
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        source: bytes | Path = Path(folder, "model.onnx")
        if size > LARGEST_SINGLE_FILE:
            onnx.save_model(proto, source, save_as_external_data=True)  # type: ignore[arg-type]
        else:
            source = proto.SerializeToString()
        return runtime_session(source, options, device, queued=True)
