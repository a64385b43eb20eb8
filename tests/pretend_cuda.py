"""A pytest plugin that runs the CUDA branches without a GPU: `pytest --pretend-cuda`.

A tensor on cuda:0 is a CPU tensor whose storage bears a mark. Every call to torch is held to CUDA's rules: devices do
not mix, NumPy cannot read the device, and an index out of range ends the device for good. ONNX Runtime's CPU provider
stands in for its CUDA one. So this shows where tensors are and when the host waits, and nothing about CUDA's own
kernels, memory or speed. A child process has no such device, unless it calls `install`.

Tests read the counts from the fixture `pretend_gpu`, which is a `Device`.
"""

import contextlib
import functools
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import onnx
import onnxruntime
import pytest
import torch
from torch.overrides import TorchFunctionMode

from zoracle.oracle import hardware
from zoracle.oracle.difference.compiler import Compiler

CUDA = torch.device("cuda", 0)
MEMORY = 80 << 30
PROVIDER = "CUDAExecutionProvider"

_PLACE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
# Their result is on the host, or has a shape that depends on values.
_READING = {"item", "tolist", "equal", "allclose", "is_nonzero", "__bool__", "__int__", "__float__", "__index__"}
_READING |= {"__contains__", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_FROM_HOST = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These take only a shape or a type from their second tensor, or replace the first.
_ANY_DEVICES = {"view_as", "expand_as", "reshape_as", "result_type", "_has_compatible_shallow_copy_type", "__set__"}
_ASSIGNING = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__", "__ixor__"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "mv", "linear", "conv1d", "conv2d", "conv3d"}
_ASSERTS = re.compile(r"out of bounds|index out of range|Class values must be|should be between 0 and 1")


@dataclass
class Device:
    """What has happened on the device. The counters are keyed by the line of zoracle that did it."""

    waits: Counter = field(default_factory=Counter)
    misaligned: Counter = field(default_factory=Counter)
    broken_rules: Counter = field(default_factory=Counter)
    # For each run of a CUDA session: the name of its thread, and whether it shrank the arena.
    runs: list = field(default_factory=list)
    sessions: int = 0
    # The runs of a session with a Conv whose inputs had other shapes than in the run before.
    plans: int = 0
    # Set this to have every later use of the device fail, as it does after an assert in a kernel.
    failure: str | None = None

    def clear(self):
        """Start counting afresh."""
        self.waits.clear()
        self.runs.clear()
        self.sessions = self.plans = 0

    def use(self):
        if self.failure:
            raise torch.AcceleratorError(f"CUDA error: {self.failure}")

    def wait(self):
        self.use()
        self.waits[_caller()] += 1

    def refuse(self, error):
        """A server would hide the error from the test, so it is counted too."""
        self.broken_rules[f"{_caller()}: {error}"] += 1
        raise error


device = Device()


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith("zoracle."):
            return f"{module}:{frame.f_lineno}"
    return "a test"


def _storage(x):
    """None for tensors that have no memory of their own, such as those that torch traces with."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x.untyped_storage() if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_sparse else None


def _tensors(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


def on_device(x):
    return getattr(_storage(x), "on_pretend_cuda", False)


def marked(result):
    """Put every tensor of `result` on the device, without a copy."""
    for x in _tensors(result):
        if (storage := _storage(x)) is not None:
            storage.on_pretend_cuda = True
    return result


def _names_cuda(place):
    return place is not None and torch.device(place).type == "cuda"


def _moved(x, function, args, kwargs):
    """`to`, `cpu`, `cuda` and `type_as`."""
    there = on_device(x)
    if function is torch.Tensor.to or function is torch.Tensor.type_as:
        given = [*args, *kwargs.values()]
        places = [value for value in given if isinstance(value, str | torch.device | torch.Tensor)]
        wanted = there
        if places:
            wanted = on_device(places[0]) if isinstance(places[0], torch.Tensor) else _names_cuda(places[0])

        def here(value):
            return "cpu" if isinstance(value, str | torch.device) and _names_cuda(value) else value

        result = function(x, *map(here, args), **{name: here(value) for name, value in kwargs.items()})
    else:
        wanted = function is torch.Tensor.cuda
        result = x
    if wanted != there:
        device.use()
        if there or not kwargs.get("non_blocking"):
            device.wait()
        result = result.clone() if result is x else result
    return marked(result) if wanted else result


def _made(function, name, args, kwargs):
    """A call that says which device its result is to be on."""
    wanted = _names_cuda(kwargs["device"])
    source = args[-1] if name in _FROM_HOST and args else None
    was_there = isinstance(source, torch.Tensor) and on_device(source)
    if wanted:
        device.use()
        _require_no_generator(kwargs)
    result = function(*args, **kwargs | ({"device": "cpu"} if wanted else {}))
    if source is not None and wanted != was_there:
        device.wait()
        result = result.clone()
    return marked(result) if wanted else result


def _require_no_generator(kwargs):
    if kwargs.get("generator") is not None:
        device.refuse(RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'"))


def _check_indexing(x, index, value=None):
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [part for part in parts if isinstance(part, list | range) or getattr(part, "ndim", 0)]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if not on_device(x) and any(on_device(part) and part.ndim for part in tensors):
        device.refuse(RuntimeError("indices should be either on cpu or on the same device as the indexed tensor"))
    if isinstance(value, torch.Tensor) and value.ndim and on_device(value) != on_device(x):
        if arrays:
            device.refuse(RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"))
        device.wait()
    copied = any(not isinstance(part, torch.Tensor) or not on_device(part) for part in arrays)
    if copied or any(on_device(part) and (part.dtype == torch.bool or not part.ndim) for part in tensors):
        device.wait()


def _check_operands(name, tensors, args, kwargs):
    _require_no_generator(kwargs)
    assigns = name in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))
    # A number on the host may join in, unless it is written to or joined with the others.
    numbers_may = name not in ("stack", "cat") and not (assigns and not on_device(tensors[0]))
    if any(not on_device(x) and (x.ndim or not numbers_may) for x in tensors):
        device.refuse(RuntimeError(f"{name}: Expected all tensors to be on the same device, but found cuda:0 and cpu"))
    if name in _PRODUCTS and not tensors[0].is_floating_point():
        device.refuse(NotImplementedError(f"{name} is not implemented for {tensors[0].dtype} on cuda"))
    counted_repeats = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
    if name in _READING or name in _FROM_HOST or counted_repeats or (name == "where" and len(args) + len(kwargs) == 1):
        device.wait()


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function in (torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.cuda, torch.Tensor.type_as):
            return _moved(args[0], function, args[1:], kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return _made(function, name, args, kwargs)
        tensors = list(_tensors(*args, *kwargs.values()))
        if not any(map(on_device, tensors)) or name in _ANY_DEVICES:
            return function(*args, **kwargs)
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return _PLACE[attribute] if attribute in _PLACE else marked(function(*args))
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                device.refuse(TypeError("can't convert cuda:0 device type tensor to numpy"))
            return _moved(args[0], torch.Tensor.cpu, (), {}).numpy(force=True)

        device.use()
        if name in ("__getitem__", "__setitem__"):
            _check_indexing(*args)
        elif name != "copy_":
            _check_operands(name, tensors, args, kwargs)
        elif not on_device(args[0]) or not (on_device(args[1]) or kwargs.get("non_blocking")):
            device.wait()
        try:
            result = function(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            # An index that is a plain number is checked on the host.
            if len(tensors) > 1 and _ASSERTS.search(str(error)):
                device.failure = "device-side assert triggered"
                device.refuse(torch.AcceleratorError(f"CUDA error: {device.failure}: {error}"))
            raise
        return result if name in ("__getitem__", "copy_") and not on_device(args[0]) else marked(result)


class _Stream:
    """Streams wait for one another on the device, which costs the host nothing."""

    cuda_stream = 1 << 12

    def __init__(self, *_):
        device.use()

    def wait_stream(self, _):
        device.use()

    def synchronize(self):
        device.wait()


class _Output:
    """An OrtValue on the device, and the capsule that it gives."""

    def __init__(self, value):
        self.value = value
        self._ortvalue = SimpleNamespace(to_dlpack=lambda: self)

    def __getattr__(self, name):
        return getattr(self.value, name)


class _Binding:
    def __init__(self, binding):
        self._binding = binding
        self._kinds = {}
        self.shapes = {}

    def __getattr__(self, name):
        return getattr(self._binding, name)

    def bind_input(self, name, kind, number, element_type, shape, pointer):
        if kind == "cuda" and pointer % 16:
            device.misaligned[f"{_caller()}: {name} {list(shape)}"] += 1
        self.shapes[name] = tuple(shape)
        self._binding.bind_input(name, "cpu", 0, element_type, shape, pointer)

    def bind_output(self, name, kind="cpu", number=0):
        self._kinds[name] = kind
        self._binding.bind_output(name)

    def synchronize_outputs(self):
        device.wait()

    def get_outputs(self):
        values = zip(self._kinds.values(), self._binding.get_outputs(), strict=True)
        return [_Output(value) if kind == "cuda" else value for kind, value in values]


def _entry(options, key):
    with contextlib.suppress(RuntimeError):
        return options and options.get_run_config_entry(key)


class _Session(onnxruntime.InferenceSession):
    def __init__(self, source, sess_options=None, providers=None, **more):
        self._on_device = any(PROVIDER in provider for provider in providers or ())
        if self._on_device:
            device.use()
            device.sessions += 1
            model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
            self._convolves = any(node.op_type.startswith("Conv") for node in model.graph.node)
            self._planned = None
        super().__init__(source, sess_options, ["CPUExecutionProvider"], **more)

    def get_providers(self):
        return [PROVIDER] * self._on_device + super().get_providers()

    def io_binding(self):
        return _Binding(super().io_binding()) if self._on_device else super().io_binding()

    def run(self, names, feeds, options=None):
        self._count(options)
        return super().run(names, feeds)

    def run_with_iobinding(self, binding, options=None):
        self._count(options)
        if self._on_device and self._convolves and self._planned != binding.shapes:
            self._planned = dict(binding.shapes)
            device.plans += 1
        super().run_with_iobinding(binding)

    def _count(self, options):
        if self._on_device:
            device.use()
            shrinks = bool(_entry(options, "memory.enable_memory_arena_shrinkage"))
            device.runs.append((threading.current_thread().name, shrinks))
            if shrinks or _entry(options, "disable_synchronize_execution_providers") != "1":
                device.wait()


# What `torch.cuda` has, to code outside torch. Tests may patch it.
cuda = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 1,
    init=device.use,
    empty_cache=device.use,
    synchronize=lambda _=None: device.wait(),
    mem_get_info=lambda _=None: (MEMORY, MEMORY),
    max_memory_reserved=lambda _=None: 0,
    get_device_name=lambda _=None: "a pretend GPU",
    get_device_capability=lambda _=None: (9, 0),
    device=lambda _: contextlib.nullcontext(),
    default_generators=(torch.Generator(),),
    Stream=_Stream,
    current_stream=_Stream,
)


class _CudaModule(ModuleType):
    def __getattribute__(self, name):
        # torch's own code must go on finding no GPU, or it would try to start one.
        if name in vars(cuda) and not re.match(r"(torch|triton)\b", sys._getframe(1).f_globals.get("__name__", "")):
            return getattr(cuda, name)
        return super().__getattribute__(name)


def _patch_torch():
    torch.cuda.__class__ = _CudaModule

    fork_rng = torch.random.fork_rng
    torch.random.fork_rng = lambda devices=None, *args, **kwargs: fork_rng([], *args, **kwargs)

    from_dlpack = torch.utils.dlpack.from_dlpack

    def from_capsule(capsule):
        if isinstance(capsule, _Output):
            return marked(from_dlpack(capsule.value._ortvalue.to_dlpack()).clone())
        return from_dlpack(capsule)

    torch.utils.dlpack.from_dlpack = from_capsule

    export = torch.onnx.export

    def export_without_rules(*args, **kwargs):
        """The exporter would trace the rules along with the model."""
        with torch.overrides._pop_mode_temporarily():
            return export(*args, **kwargs)

    torch.onnx.export = export_without_rules


def _patch_compiler():
    """The compiler's process has no device, so it makes each of the GPU's forms into a kernel for the CPU."""
    make = Compiler._kernel

    def kernel_for(compiler, form):
        if not _names_cuda(form.device):
            return make(compiler, form)
        with torch.overrides._pop_mode_temporarily():
            kernel = make(compiler, form._replace(device="cpu"))

        def on_the_device(*tensors):
            device.use()
            if not all(map(on_device, tensors)):
                device.refuse(ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)"))
            with torch.overrides._pop_mode_temporarily():
                return marked(kernel(*tensors))

        return on_the_device

    Compiler._kernel = kernel_for


@functools.cache
def install():
    """Give this process the device, before it opens any session or starts any thread."""
    _patch_torch()
    _patch_compiler()
    onnxruntime.InferenceSession = _Session
    onnxruntime.get_available_providers = lambda: [PROVIDER, "CPUExecutionProvider"]
    onnxruntime.create_and_register_allocator_v2 = lambda *_: device.use()

    # Each thread has its own stack of modes.
    run = threading.Thread.run

    def run_under_rules(thread):
        with _Rules():
            run(thread)

    threading.Thread.run = run_under_rules
    _Rules().__enter__()


def pytest_addoption(parser):
    parser.addoption("--pretend-cuda", action="store_true", help="run as if there were a GPU, on the CPU")


def pytest_configure(config):
    if config.getoption("--pretend-cuda"):
        install()


@pytest.fixture
def pretend_gpu(request):
    if not request.config.getoption("--pretend-cuda"):
        pytest.skip("needs --pretend-cuda")
    device.clear()
    return device


@pytest.fixture(autouse=True)
def _cuda_rules_are_kept():
    """A test fails if it broke a rule or bound a misaligned tensor, and the next one gets a working device."""
    yield
    found = [*device.broken_rules, *(f"misaligned at {where}" for where in device.misaligned)]
    device.broken_rules.clear()
    device.misaligned.clear()
    device.failure = None
    hardware._failures.clear()
    if found:
        pytest.fail("\n".join(["a GPU would not allow this:", *found]), pytrace=False)
