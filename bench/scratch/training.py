"""Training by each method, and how closely a simulation follows it."""

import contextlib
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ...client import (
    CGE,
    RGE,
    CrossAdam,
    DeepZero,
    Progress,
    Recipe,
    RemoteModel,
    SparseCGE,
    Trained,
    evaluate,
    plan,
    root_shares,
    tune,
)
from ...client.data import Data, labelled_rows
from ...client.methods import Method
from ...core.progress import Watcher
from ...protos.errors import BudgetExhausted, InvalidArgument
from .experiment import Experiment
from .sparsity import DENSITY, SHARES, shares

_DECAY = 0.03


def method(
    experiment: Experiment, model: RemoteModel, name: str, rows: int | None, probes: int | None = None
) -> Method:
    """default, deepzero, cge, rge (with as many directions as weights), or one of `SHARES` under AdamW."""
    size, sgd = sum(t.size for t in model.description.tunable.values()), partial(torch.optim.SGD, momentum=0.9)
    if name == "default":
        return CrossAdam(rows, probes, augment=experiment.network == "resnet20")
    if name == "deepzero":
        return DeepZero(rows=rows or 256)
    if name in ("cge", "rge"):
        return Recipe(
            CGE if name == "cge" else partial(RGE, directions=size),
            sgd,
            0.1,
            rows or 128,
            5e-3 if name == "cge" else 1e-4,
        )
    if name not in SHARES:
        raise InvalidArgument(f"there is no method {name!r}; choose default, deepzero, cge, rge, {', '.join(SHARES)}")
    estimator = partial(SparseCGE, shares=shares(experiment, model, name, min(250, 2 * (rows or 128))))
    weights = model.weights()

    def adamw(offsets: list[torch.Tensor], lr: float) -> torch.optim.Optimizer:
        """AdamW decays the offset; the weights' own part makes that a decay toward zero."""

        def decay(optimiser: torch.optim.Optimizer, *_: object) -> None:
            for offset, weight in zip(offsets, weights.values(), strict=True):
                offset.detach().sub_(weight, alpha=optimiser.param_groups[0]["lr"] * _DECAY)

        optimiser = torch.optim.AdamW(offsets, lr, weight_decay=_DECAY)
        optimiser.register_step_pre_hook(decay)
        return optimiser

    return Recipe(estimator, adamw, 0.015, rows or 128, augment=True)


def train(
    experiment: Experiment,
    name: str,
    test: Data,
    *,
    budget: int | None,
    minutes: float,
    rows: int | None = None,
    simulate: bool = False,
    progress: Watcher | None = None,
) -> dict[str, Any]:
    """It stops after `minutes`, to go on in a later call. Without a budget, it takes what `plan` says will fit."""
    began = time.monotonic()
    checkpoint = experiment.path(f"{name}-{budget or 'timed'}{'-simulated' * simulate}.checkpoint")

    def watch(now: Progress) -> None:
        if progress:
            progress(now)
        if time.monotonic() - began > 60 * minutes:
            raise KeyboardInterrupt

    with experiment.model(simulate) as model:
        data, scored = (labelled_rows(x, model.description, experiment.options) for x in (experiment.data, test))
        common: dict[str, Any] = {"method": method(experiment, model, name, rows), "seed": experiment.seed}
        if budget is None and not checkpoint.exists():
            budget = _fitting(model, data, began + 54 * minutes, 20 * minutes, common)
        tuned = tune(model, data, budget=budget, checkpoint=checkpoint, progress=watch, **common)
        accuracy = evaluate(model.using(tuned.plugin), scored).accuracy
    course = {"status": tuned.status, "steps": len(tuned.history) - 1, "planned_steps": tuned.plan.steps}
    costs = {"evaluations": tuned.evaluations, "seconds": time.monotonic() - began}
    return {"accuracy": accuracy, **course, **costs, "simulated": simulate, "device": model.description.device}


def _fitting(model: RemoteModel, data: Data, deadline: float, least: float, common: Mapping[str, Any]) -> int:
    """Larger steps run faster, so the speed is measured again at the budget that it first suggests.

    If planning itself takes most of the time, the run still gets the `least` seconds, and ends in a later call.
    """
    budget = 1_000_000
    for _ in range(2):
        with contextlib.suppress(BudgetExhausted):
            speed = plan(model, data, budget=budget, **common).evaluations_a_second
            budget = max(1, round(speed * max(least, deadline - time.monotonic())))
            continue
        budget *= 30  # a step of this method costs more than the first guess
    return budget


def follow(experiment: Experiment, steps: int, rows: int, probes: int | None) -> dict[str, Any]:
    """The batch losses of the same steps with simulated and with real probes. By default, a tenth of all are probed."""
    runs: list[Trained] = []
    for simulate in (True, False):
        with experiment.model(simulate) as model:
            sizes = {name: tensor.size for name, tensor in model.description.tunable.items()}
            each = root_shares(sizes, probes or round(DENSITY * sum(sizes.values())))
            recipe = Recipe(partial(SparseCGE, shares=each), torch.optim.Adam, 0.015, rows)
            step_cost = rows * (1 + sum(round(each[name] * sizes[name]) for name in sizes))
            saved = experiment.path(f"follow-{steps}-{step_cost}{'-simulated' * simulate}.checkpoint")
            budget = steps * step_cost + 21 * (held := min(step_cost // 21, 256))
            runs.append(
                tune(
                    model,
                    experiment.data,
                    budget=budget,
                    method=recipe,
                    held_out=held,
                    seed=experiment.seed,
                    options=experiment.options,
                    checkpoint=saved,
                )
            )
            if runs[-1].status == "interrupted":
                raise KeyboardInterrupt
    ideal, real = (np.array([math.nan if p.loss is None else p.loss for p in run.history[1:]]) for run in runs)
    tenth = max(1, len(real) // 10)
    ends = {
        f"{end}_{kind}": float(x[part].mean())
        for end, part in (("first", slice(tenth)), ("last", slice(-tenth, None)))
        for kind, x in (("simulated", ideal), ("real", real))
    }
    gaps = {"mean_gap": float(np.abs(real - ideal).mean()), "correlation": float(np.corrcoef(real, ideal)[0, 1])}
    return {"steps": len(real), "rows": rows, "probes": step_cost // rows - 1, **gaps, **ends}
