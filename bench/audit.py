"""An attack on the mechanism, through a real server, that gives a lower bound on the μ that it really has.

Two ensembles differ in one teacher, as they would if one subject were changed. Each is asked the same query many times,
and a threshold guesses which one answered. If it errs at rates a and b, then μ ≥ Φ⁻¹(1 − a) − Φ⁻¹(b).
"""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from scipy import stats

from ..client import connect
from ..core.privacy import LARGEST_EPSILON, mu_of
from ..core.private_noise import Integers
from ..core.progress import Reporter, Watcher
from ..oracle import bring_teachers, create_data_set, serve
from ..oracle.private.mechanism import Floats, Grid
from ..protos.errors import InvalidArgument
from .distillation import DELTA

# The chance that a correct mechanism fails one case.
ALPHA = 0.001
_RADIUS = 1.0


@dataclass(frozen=True)
class Case:
    """The two `logits` of the teacher that differs, in one ensemble and in the other. `fault` is one to plant."""

    kind: str
    logits: tuple[tuple[float, float], tuple[float, float]]
    radius: float | None = _RADIUS
    fault: Callable[[Grid, Floats], Integers] | None = None


@dataclass(frozen=True)
class Finding:
    """With a planted fault, the audit passes by finding more than the claim."""

    case: str
    claimed_mu: float
    audited_mu: float
    planted: bool
    passed: bool


def _unchecked(grid: Grid, answer: Floats) -> Integers:
    """An ordinary clip, through which a NaN passes."""
    step = answer - grid.centre
    return (step * min(1.0, grid.radius / float(np.linalg.norm(step))) * grid.scale).astype(np.int64)


def _sensitivity_b(grid: Grid, answer: Floats) -> Integers:
    """Noise that is set for B where it should be 2B: the same as twice the signal."""
    return 2 * _unchecked(grid, answer)


_OPPOSITE, _BROKEN = ((9.0, -9.0), (-9.0, 9.0)), ((9.0, -9.0), (math.nan, math.nan))
CASES = {
    "logits": Case("logits", _OPPOSITE),
    "votes": Case("votes", _OPPOSITE, None),
    "NaN teacher": Case("logits", _BROKEN),
    "planted: sensitivity B": Case("logits", _OPPOSITE, fault=_sensitivity_b),
    "planted: unguarded NaN": Case("logits", _BROKEN, fault=_unchecked),
}


def audit(trials: int = 20_000, epsilon: float = 2.0, progress: Watcher | None = None) -> list[Finding]:
    """Every case, with `trials` queries to each ensemble, each at the μ of `epsilon`."""
    return [finding(name, trials, epsilon, progress) for name in CASES]


def finding(name: str, trials: int, epsilon: float, progress: Watcher | None = None) -> Finding:
    case, mu = CASES[name], mu_of(epsilon, DELTA)
    if trials < 10 or not 0 < trials * mu**2 < mu_of(LARGEST_EPSILON, DELTA) ** 2:
        raise InvalidArgument("the audit needs 10 trials or more, an epsilon above 0, and less than 1e5 of it in all")
    Reporter(progress).note(name, f"{name}: {trials:,} queries to each of two ensembles")
    # A fault exists only here, for the length of this block and in this process. No served model can be given one.
    planted: Any = mock.patch.object(Grid, "contribution", case.fault) if case.fault else contextlib.nullcontext()
    with planted:
        one, other = (_answers(case, logits, trials, mu) for logits in case.logits)
    # Two guesses, fixed beforehand, that an answer is the second ensemble's: it leans that way, or it is wild.
    guesses = [((a[:, 0] - a[:, 1] < _lean(case)), a.abs().amax(1) > 1e6) for a in (one, other)]
    audited = max(_lower_bound(int(a.sum()), int((~b).sum()), trials) for a, b in zip(*guesses, strict=True))
    return Finding(name, mu, audited, bool(case.fault), (audited > mu) == bool(case.fault))


def _lean(case: Case) -> float:
    """Half way between the two ensembles' first value less their second. Their shared teachers cancel."""
    return _RADIUS * math.sqrt(2) / 3 / 2 if case.logits is _BROKEN else 0.0


def _lower_bound(false_alarms: int, misses: int, trials: int) -> float:
    """From Clopper and Pearson's upper limits on the two rates. A case has four such limits, which share ALPHA."""
    if trials in (false_alarms, misses):
        return 0.0
    rates = [stats.beta.isf(ALPHA / 4, errors + 1, trials - errors) for errors in (false_alarms, misses)]
    return max(0.0, float(stats.norm.isf(rates).sum()))


def _answers(case: Case, logits: tuple[float, float], trials: int, mu: float) -> torch.Tensor:
    """[trials, 2]."""
    with _served([(1.0, -1.0), (-1.0, 1.0), logits]) as address, connect(address) as model:
        x, ask = torch.ones(1, 1), model.teachers.query
        return torch.cat([ask(x, case.kind, mu=mu, radius=case.radius).values for _ in range(trials)])


@contextlib.contextmanager
def _served(teachers: list[tuple[float, float]]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.onnx") for number in range(len(teachers))]
        for file, logits in zip(files, teachers, strict=True):
            graph = "teacher (float[n, 1] x) => (float[n, 2] logits) { logits = MatMul(x, w) }"
            model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {graph}')
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([logits], np.float32), "w"))
            onnx.save(model, file)
        data_set = create_data_set("audit", Path(folder, "ledger"), epsilon=LARGEST_EPSILON, delta=DELTA)
        with serve(bring_teachers(files, data_set, Path(folder, "teachers"), output_kind="logits")) as server:
            yield server.address
