"""Compiling one form for all sizes, checking the kernel against the eager rules, and loading it again."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...core.messages import first_line
from ...core.storage import replacing
from .forms import PACK, Form, evaluate

Tensor = torch.Tensor
# From μ, the entering changes and the bases, to the results.
Kernel = Callable[..., list[Tensor]]

DONE = "done"
LOADING_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx", "torch.utils.cpp_extension")

_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",
    # The number of threads is the server's. This one only has enough loops joined to occupy them.
    "cpp.dynamic_threads": True,
    "cpp.threads": 16,
    "size_asserts": False,
    # The rest only save time in compiling.
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": True,
    "compile_threads": 1,
    "pattern_matcher": False,
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    "use_post_grad_passes": False,
}
# Sizes that differ from one another, so that the compiler takes no two axes to be equal. Between the probes and the
# lanes come as many as the form has, for about a million values in all.
_PROBES, _PACKS = 6, 5
_LINES = ((), (1031,), (37, 29), (3, 17, 19), (2, 3, 11, 13))
MOST_AXES = len(_LINES) + 1


def main() -> None:
    """The compiler's process. It reads a file's name and a form, a line each, and answers DONE or what went wrong."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_num_threads(1)
    while file := sys.stdin.readline().removesuffix("\n"):
        try:
            save(Form.from_json(sys.stdin.readline()), Path(file))
            reply = DONE
        except Exception as error:
            reply = first_line(error)
        print(reply, file=replies, flush=True)


def save(form: Form, file: Path) -> None:
    def kernel(mu: Tensor, *tensors: Tensor) -> list[Tensor]:
        return evaluate(form, form.steps, mu, tensors)

    rank = len(form.entering[0].axes)
    sizes = [_PROBES, *_LINES[max(0, rank - 2)], _PACKS * PACK if form.packed else 149][:rank]
    example = _example(form, sizes)
    for x in example[1:] if form.packed else ():
        torch._dynamo.mark_static(x, x.ndim - 1)
    torch.compiler.reset()
    # The caller keeps to the form, and guards would refuse every axis of size 1.
    options = _options() | {"guard_filter_fn": lambda guards: [False] * len(guards)}
    traced: Any = torch.compile(kernel, fullgraph=True, dynamic=True, options=options)
    # Only sizes vary. The numbers in the form and the formulas are constants.
    with torch._dynamo.config.patch(specialize_float=True, specialize_int=True):
        compiled = traced.aot_compile((tuple(example), {}))
    compiled.disable_guard_check()
    for trial in (sizes, [1] * (rank - 1) + sizes[-1:], [2] * (rank - 1) + [PACK if form.packed else 3]):
        arguments = _example(form, trial)
        for found, expected in zip(compiled(*arguments), kernel(*arguments), strict=True):
            _require_agreement(found, expected)
    with replacing(file) as partial:
        compiled.save_compiled_function(str(partial))


def load(file: Path) -> Kernel:
    # Under other options, torch would not find the machine code in its cache, and would compile it again.
    with file.open("rb") as opened, torch._inductor.config.patch(_options()):
        kernel: Any = torch.compiler.load_compiled_function(opened, f_globals=dict(globals()))
    kernel.disable_guard_check()
    return kernel  # type: ignore[no-any-return]


def _options() -> dict[str, Any]:
    """Those that this version of torch has."""
    known = torch._inductor.list_options()
    return {name: value for name, value in _OPTIONS.items() if name in known}


def _example(form: Form, sizes: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.tensor(0.3)]
    for number, operand in enumerate((*form.entering, *form.bases)):
        shape = [size if has else 1 for size, has in zip(sizes, operand.axes, strict=True)]
        if form.packed:
            shape[-1:] = [shape[-1] // PACK, PACK] if operand.axes[-1] else [1, 1]
        x, dtype = torch.randn(shape, generator=generator), getattr(torch, operand.dtype)
        # Most bases are positive, so that roots and logarithms have values to compare.
        tensors.append((x > 0 if dtype == torch.bool else x + (number >= len(form.entering))).to(dtype))
    return [x.to(form.device) for x in tensors]


def _require_agreement(found: Tensor, expected: Tensor) -> None:
    """Rounding may put a rare value on the other side of a threshold."""
    with contextlib.suppress(RuntimeError):
        tolerance = max(1e-4, 2 * torch.finfo(found.dtype).eps)
        close = torch.isclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        if found.shape == expected.shape and close.float().mean() > 0.999:
            return
    raise RuntimeError("a compiled kernel disagrees with the eager rules")
