"""Running kernels: eagerly at first, and compiled once that pays."""

import logging
import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Literal

import torch

from .base import Base
from .change import Change, Index
from .kernel import Kernel
from .route import Segment

Tensor = torch.Tensor
Compile = Literal["auto", "always", "never"]
log = logging.getLogger(__name__)

# A kernel is compiled once it has produced this many values eagerly, by which time the wait for the compiler is no
# longer than the time already lost. So a small job never waits, and no series of odd shapes keeps the compiler busy.
_WORTH_COMPILING = {"cpu": 4e10, "cuda": 2e11}
_MOST_KERNELS = 2048


class Kernels:
    """The kernels that have run lately."""

    def __init__(self, compile: Compile) -> None:
        self._compile = compile
        self._kernels: OrderedDict[Hashable, Kernel] = OrderedDict()

    @property
    def compiled(self) -> int:
        return sum(kernel.compiled is not None for kernel in self._kernels.values())

    def run(
        self,
        segment: Segment,
        base: Base,
        changes: Sequence[Change],
        index: Index,
        mu: Tensor,
        carry: torch.dtype,
        *,
        may_compile: bool,
    ) -> list[Change]:
        """The changes that leave a segment, from those that enter it: each is [probes, ...]."""
        xs, ds = [base.values[name] for name in segment.names], [change.d for change in changes]
        pins = tuple(change.pins for change in changes)
        index = {source: index[source] for source in sorted({source for some in pins for _, source in some})}
        form = (segment.wiring, segment.entering, segment.leaving, *((n.op, base.attrs[n]) for n in segment.nodes))
        layouts = *((x.shape, x.stride(), x.dtype) for x in xs), *(d.dtype for d in ds)
        key = form, pins, carry, layouts, len(ds[0]) == 1  # the compiler treats a stack of one apart
        if (kernel := self._kernels.get(key)) is None:
            kernel = self._kernels[key] = Kernel(segment, base, pins, carry)
            if len(self._kernels) > _MOST_KERNELS:
                self._kernels.popitem(last=False)
        self._kernels.move_to_end(key)

        threshold = {"auto": _WORTH_COMPILING[mu.device.type], "always": 1, "never": math.inf}[self._compile]
        results = None
        if may_compile and kernel.work >= threshold:
            results = self._run_compiled(kernel, ds, index, xs, mu)
        if results is None:
            results = kernel.eager(ds, index, xs, mu)
            kernel.work += kernel.values_per_probe * len(ds[0])
        return [Change(d, pins) for d, pins in zip(results, kernel.pins, strict=True)]

    def _run_compiled(
        self, kernel: Kernel, ds: list[Tensor], index: Index, xs: list[Tensor], mu: Tensor
    ) -> list[Tensor] | None:
        kernel.compiled = kernel.compiled or kernel.compile()
        ds, index = [_plainly(d) for d in ds], {source: _plainly(places) for source, places in index.items()}
        for stacked in (*ds, *index.values()):
            torch._dynamo.maybe_mark_dynamic(stacked, 0)
        try:
            return kernel.compiled(ds, index, xs, mu)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The eager rules give the same answers. If nothing has compiled yet, there is probably no C++ compiler.
            log.warning("running without torch.compile, which failed: %s", str(error).strip().splitlines()[0])
            kernel.compiled, kernel.work = None, -math.inf
            self._compile = self._compile if self.compiled else "never"
            return None


def _plainly(x: Tensor) -> Tensor:
    """The same memory. The compiler would start again for each thing that it is a view of, and each unused stride."""
    strides = [step if size > 1 else 1 for size, step in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(x.shape, strides).detach()
