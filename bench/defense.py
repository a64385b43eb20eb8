"""The defense's methods side by side on one hidden model, each trained and certified through a real oracle."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..client import DataOptions, InputProbing, Plugin, RemoteModel, connect
from ..client.data import Data
from ..core.progress import Reporter, Watcher
from ..core.storage import PathLike
from ..defense import Certificates, Defended, Focused, certify, defend
from ..defense.defending import METHODS
from ..oracle import serve
from ..protos.errors import InvalidArgument, ZoracleError
from .simulated import simulated

UNDEFENDED, REFERENCE = "undefended", "backpropagation"
COMPARED = (UNDEFENDED, "mse", "zo-ds", "zo-ae-ds", "deepzero", "focused", REFERENCE)


@dataclass(frozen=True)
class Trial:
    """`serving` is for `serve`, `training` for `defend` and `certifying` for `certify`.

    With `simulate`, training's probes are answered from autograd. Certificates are always real.
    """

    source: PathLike
    train: Data
    test: Data
    sigma: float
    budget: int
    seed: int = 0
    simulate: bool = False
    options: DataOptions = field(default_factory=DataOptions)
    serving: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    certifying: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """`evaluations` and `seconds` are those of training. The reference reads the model's weights, and has no count."""

    method: str
    accuracy: dict[float, float]
    psnr: float | None
    evaluations: int | None
    seconds: float
    certifying_evaluations: int
    certificates: Certificates = field(repr=False)


def compared(
    trial: Trial, methods: Sequence[str], folder: Path | None = None, progress: Watcher | None = None
) -> Iterator[Outcome]:
    """All certify under the same noise. Work is kept in `folder`, from which a run that was stopped goes on."""
    if unknown := [name for name in methods if name not in (*METHODS, UNDEFENDED, REFERENCE)]:
        raise InvalidArgument(
            f"there is no method {unknown[0]!r}; choose {UNDEFENDED}, {', '.join(METHODS)} or {REFERENCE}"
        )
    with tempfile.TemporaryDirectory() as scratch:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in methods:
            if name == UNDEFENDED:
                found = _certified(trial, name, None, folder)
                yield Outcome(name, _accuracies(found), None, 0, 0.0, found.evaluations, found)
                continue
            Reporter(progress)(f"training {name}")
            defended = _reference(trial, folder) if name == REFERENCE else _trained(trial, name, folder)
            if defended.status == "interrupted":
                raise KeyboardInterrupt
            if defended.status not in ("finished", "diverged"):
                raise ZoracleError(f"training {name} stopped ({defended.status}): {defended.reason}")
            defended.fidelity.plot().savefig(folder / f"{name}.png")
            Reporter(progress)(f"certifying {name}")
            found, spent = _certified(trial, name, defended.plugin, folder), defended.evaluations
            cost = None if name == REFERENCE else spent, defended.history[-1].seconds
            yield Outcome(name, _accuracies(found), defended.fidelity.denoised, *cost, found.evaluations, found)


def _accuracies(found: Certificates) -> dict[float, float]:
    return {radius: found.accuracy(radius) for radius in found.terms.radii}


def _defended(trial: Trial, model: RemoteModel, **more: Any) -> Defended:
    common: dict[str, Any] = {
        "sigma": trial.sigma,
        "budget": trial.budget,
        "seed": trial.seed,
        "options": trial.options,
    }
    return defend(model, trial.train, **common | dict(trial.training) | more)


def _trained(trial: Trial, name: str, folder: Path) -> Defended:
    own = {"method": name, "checkpoint": folder / f"{name}{'.simulated' * trial.simulate}.checkpoint"}
    if trial.simulate:
        return _defended(trial, simulated(trial.source, **trial.serving), **own)
    with serve(trial.source, **trial.serving) as server, connect(server.address) as model:
        return _defended(trial, model, **own)


def _reference(trial: Trial, folder: Path) -> Defended:
    """The default method for as many steps and rows, with every row's whole gradient from autograd."""
    default, model = _trained(trial, "focused", folder), simulated(trial.source, **trial.serving)
    plan, values = default.plan, default.fidelity.examples["clean"][0].numel()
    exact = Focused(share=1, probing=InputProbing("coordinates", mu=1.0), rows=plan.rows)
    besides = (plan.checks + 3) * plan.check_cost
    budget = (len(default.history) - 1 - plan.free_steps) * plan.rows * (2 * values + 3) + besides
    same = {"free_steps": plan.free_steps, "held_out": trial.training.get("held_out", plan.held_out)}
    return _defended(trial, model, method=exact, budget=budget, checkpoint=folder / f"{REFERENCE}.checkpoint", **same)


def _certified(trial: Trial, name: str, plugin: Plugin | None, folder: Path) -> Certificates:
    """The denoiser is mounted, so that the oracle draws the noise."""
    files = [folder / f"{name}.plugin"] if plugin else []
    if plugin:
        plugin.save(files[0])
    serving = {**trial.serving, "plugins": files, "path": "general"}
    with serve(trial.source, **serving) as server, connect(server.address) as model:
        settings = repr((model.description.version, trial.sigma, trial.seed, sorted(trial.certifying.items())))
        votes = folder / f"{name}.{hashlib.sha256(settings.encode()).hexdigest()[:8]}.votes"
        common: dict[str, Any] = {
            "sigma": trial.sigma,
            "seed": trial.seed,
            "options": trial.options,
            "checkpoint": votes,
        }
        return certify(model, trial.test, **common | dict(trial.certifying))
