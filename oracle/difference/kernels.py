"""One model's fused chains: they run eagerly until they have kernels, which are asked for once that pays."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from .compiler import compiler
from .compiling import MOST_AXES
from .forms import Form, evaluate
from .layout import Layout

Tensor = torch.Tensor
Compile = Literal["auto", "always", "never"]

# A job that has run for this long is likely to repay some seconds of the compiler's time.
_WORTH_SECONDS = 1.0
# A call to torch takes as long as so many values do. Chains that are all smaller than that gain little.
_CALL_VALUES = {"cpu": 1 << 15, "cuda": 1 << 22}
_LEAST_VALUES, _LARGE = 1 << 13, 1 << 15
# A form that has done less of the work than this is left eager.
_LEAST_SHARE = 0.01
_MOST_FORMS = 1024
# A GPU's kernels count in 32 bits.
_MOST_VALUES = 1 << 31


class Kernels:
    """`compiled_runs` counts the chains that a compiled kernel ran."""

    def __init__(self, compile: Compile) -> None:
        self._compile = compile
        self._work: Counter[Form] = Counter()
        self._seconds, self._is_large = 0.0, False
        self._counting = True
        self._asked: set[Form] = set()
        self._delivered = 0
        self.compiled_runs = 0
        if compile != "never":
            compiler().prepare()

    @property
    def waits(self) -> bool:
        """Whether a query may have to wait for the compiler."""
        return self._compile == "always"

    @property
    def delivered(self) -> int:
        """How many kernels this model had asked for when the compiler was last idle. Other models' do not count."""
        if not compiler().busy:
            self._delivered = len(self._asked)
        return self._delivered

    def run(self, layout: Layout, mu: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        form, values = layout.form, len(tensors[0]) * layout.values_per_probe
        # On a CPU, a kernel's threads take longer to meet than the eager rules take over so few values.
        is_small = self._compile == "auto" and mu.is_cpu and values < _LEAST_VALUES
        if is_small or self._compile == "never" or values >= _MOST_VALUES or len(form.entering[0].axes) > MOST_AXES:
            return evaluate(form, layout.steps, mu, tensors)
        if self._compile == "always":
            compiler().wait_for(form)
            self._asked.add(form)
        elif self._counting:
            self._work[form] += len(form.steps) * (values + _CALL_VALUES[mu.device.type])
            self._is_large |= values >= _LARGE
        if (kernel := compiler().kernels.get(form)) is None:
            return evaluate(form, layout.steps, mu, tensors)
        self.compiled_runs += 1
        return kernel(mu, *tensors)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For audits, which are too rare to need kernels of their own."""
        self._counting = False
        try:
            yield
        finally:
            self._counting = True

    def spent(self, seconds: float) -> None:
        """Count time that went on the model's probes, by any way, and ask for kernels when it is enough."""
        self._seconds += seconds
        if self._seconds >= _WORTH_SECONDS and self._is_large:
            least = _LEAST_SHARE * self._work.total()
            forms = [form for form, work in self._work.most_common() if work >= least]
            compiler().request(forms)
            self._asked.update(forms)
        if self._seconds >= _WORTH_SECONDS or len(self._work) > _MOST_FORMS:
            self._seconds, self._is_large = 0.0, False
            self._work.clear()
