"""The methods to compare, each at the settings that its tuning starts from."""

import importlib.util
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from ...client import CGE, RGE, AskTell, CrossAdam, DeepZero, MeZO, Recipe, SparseAdam
from ...client.data import image_layout
from ...client.methods import Method, choose_method
from ...core.description import Description
from ...protos.errors import BadFile, InvalidArgument
from .masks import Grasped, thinly
from .peers import Nevergrad, Pycma, Torchzero

_MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
_DIRECTIONS = 16


@dataclass(frozen=True)
class Situation:
    """`noisy_mu` is None for a smooth loss; else it is the calibrated μ of a direction, as a share of the scales."""

    model: Description
    budget: int
    noisy_mu: float | None

    @property
    def central(self) -> bool:
        return self.noisy_mu is not None

    @property
    def mu(self) -> float:
        """In the parameters' own units."""
        return 1e-3 if self.noisy_mu is None else self.noisy_mu * min(self.model.scales.values(), default=1.0)

    def rows(self, published: int) -> int:
        """For a method that probes a tenth of the coordinates: a batch that leaves it some steps."""
        size = sum(tensor.size for tensor in self.model.tunable.values()) or 100
        return max(4 if self.model.independent_rows else 16, min(published, self.budget // (5 * size)))


@dataclass(frozen=True)
class Entry:
    """A method that is `tuned` gets trials of its `rate` and `rows`, if it is a dataclass that sets them.

    A peer `needs` a package.
    """

    make: Callable[[Situation], Method]
    role: Literal["default", "ours", "published", "peer", "yours"]
    tuned: bool = True
    needs: str = ""


def _rge(now: Situation, optimiser: Callable[..., torch.optim.Optimizer], rate: float) -> Method:
    return Recipe(partial(RGE, directions=_DIRECTIONS, central=now.central), optimiser, rate, mu=now.mu)


def _spall(step: int, steps: int) -> float:
    """Spall's gain a/(k + 1 + A)^0.602, with A a tenth of the steps, over its first value."""
    return float(((1 + steps / 10) / (step + 1 + steps / 10)) ** 0.602)


def _spsa(now: Situation) -> Method:
    return Recipe(partial(RGE, central=True), rate=1e-3, rows=32, mu=2 * now.mu, schedule=_spall, mu_decay=0.101)


def _coordinates(now: Situation, estimator: Any, kind: type[Recipe] = Recipe, **more: Any) -> Method:
    mu = 3 * now.mu if now.central else 5e-3
    return kind(partial(estimator, central=now.central), _MOMENTUM, 0.1, now.rows(256), mu, **more)


def _deepzero(now: Situation) -> Method:
    """Crops and flips suit photographs, and would spoil smaller pictures such as digits."""
    photos = any(image_layout(spec) and sorted(spec.shape)[-2] >= 32 for spec in now.model.inputs)
    return DeepZero(rows=now.rows(256), grasp_directions=max(1, min(192, now.budget // 5000)), augment=photos)


def _torchzero(now: Situation) -> Method:
    return AskTell(partial(Torchzero, mu=now.noisy_mu or 1e-3, central=now.central), 0.05, 16)


METHODS = {
    "default": Entry(lambda now: choose_method("auto", now.model)[1], "default", tuned=False),
    "sparse-adam": Entry(lambda now: SparseAdam(), "ours", tuned=False),
    "torchzero": Entry(_torchzero, "peer", needs="torchzero"),
    "pycma": Entry(lambda now: AskTell(Pycma, 0.1, 16), "peer", needs="cma"),
    "nevergrad": Entry(lambda now: AskTell(Nevergrad, 0.1, 16), "peer", needs="nevergrad"),
    "rge": Entry(lambda now: _rge(now, torch.optim.SGD, 0.01), "published"),
    "rge-momentum": Entry(lambda now: _rge(now, _MOMENTUM, 0.001), "published"),
    "spsa": Entry(_spsa, "published"),
    "mezo": Entry(lambda now: MeZO(), "published"),
    "cge": Entry(lambda now: _coordinates(now, CGE), "published"),
    "sparse-random": Entry(lambda now: _coordinates(now, thinly), "published"),
    "sparse-grasp": Entry(lambda now: _coordinates(now, thinly, Grasped, keep="shares"), "published"),
    "sparse-fixed": Entry(lambda now: _coordinates(now, thinly, Grasped, keep="fixed"), "published"),
    "sparse-recomputed": Entry(lambda now: _coordinates(now, thinly, Grasped, keep="recomputed"), "published"),
    "deepzero": Entry(_deepzero, "published"),
}
# The default with one part taken out; these run only when named.
PARTS = {
    "no-crosses": Entry(lambda now: CrossAdam(crosses=False), "ours", tuned=False),
    "no-pool": Entry(lambda now: CrossAdam(pool=1), "ours", tuned=False),
}


def installed(entry: Entry) -> bool:
    return not entry.needs or importlib.util.find_spec(entry.needs) is not None


def entries(names: Sequence[str]) -> dict[str, Entry]:
    """Without names, all that are installed. FILE.py:NAME is a method, or an `Entry`, that a file defines."""
    if not names:
        return {name: entry for name, entry in METHODS.items() if installed(entry)}
    found, known = {}, METHODS | PARTS
    for name in names:
        file, colon, variable = name.rpartition(".py:")
        if colon and variable in known:
            raise InvalidArgument(f"{variable!r} is the name of a built-in method; call yours something else")
        if colon:
            found[variable] = as_entry(_defined(f"{file}.py", variable))
        elif name not in known:
            raise InvalidArgument(f"there is no method {name!r}; choose {', '.join(known)}, or FILE.py:NAME")
        elif not installed(known[name]):
            raise InvalidArgument(
                f"{name} needs the package {known[name].needs}; install the extra: pip install '.[peers]'"
            )
        else:
            found[name] = known[name]
    return found


def as_entry(method: Method | Entry) -> Entry:
    return method if isinstance(method, Entry) else Entry(lambda now: method, "yours")


def _defined(file: str, name: str) -> Method | Entry:
    try:
        found: Method | Entry | None = runpy.run_path(file).get(name)
    except Exception as error:
        raise BadFile(f"cannot run {file}: {type(error).__name__}: {error}") from None
    if found is None or isinstance(found, type) or not (isinstance(found, Entry) or hasattr(found, "learner")):
        raise InvalidArgument(f"{file} defines no method {name!r}; make one with Recipe(...) or AskTell(...)")
    return found
