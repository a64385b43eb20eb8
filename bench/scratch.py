"""DeepZero's experiments: networks trained from random weights, with batch statistics, on 32×32 colour images."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ..client import (
    CGE,
    RGE,
    CrossAdam,
    DataOptions,
    DeepZero,
    Progress,
    Recipe,
    RemoteModel,
    SparseCGE,
    Trained,
    connect,
    evaluate,
    export,
    plan,
    root_shares,
    tune,
)
from ..client.data import Data, labelled_rows
from ..client.estimating.shares import grasp_scores, strongest
from ..client.methods import Method
from ..core.devices import seeded
from ..core.progress import Watcher
from ..core.storage import replacing
from ..oracle import serve
from ..protos.errors import BadFile, BudgetExhausted, InvalidArgument
from .networks import ResNet, small_cnn
from .simulated import simulated

NETWORKS: dict[str, Callable[[], nn.Module]] = {"cnn": small_cnn, "resnet20": ResNet}
SHARES = ("grasp", "zo-grasp", "zo-grasp-fresh", "uniform", "root")
_DENSITY, _DECAY = 0.1, 0.03


@dataclass(frozen=True)
class Experiment:
    """`folder` keeps the network and the checkpoint, so that the same call goes on from them."""

    network: str
    data: Data
    folder: Path
    seed: int = 0
    options: DataOptions = field(default_factory=DataOptions)
    engine: Mapping[str, Any] = field(default_factory=dict)

    def net(self) -> nn.Module:
        with seeded(self.seed):
            return NETWORKS[self.network]()

    @contextlib.contextmanager
    def model(self, simulate: bool) -> Iterator[RemoteModel]:
        file, serving = self.path("onnx"), {"tunable": "*", "share_weights": True, **self.engine}
        if not file.exists():
            export(self.net(), torch.zeros(2, 3, 32, 32), file, batch_statistics=True)
        if simulate:
            yield simulated(file, **serving)
            return
        with serve(file, **serving) as server, connect(server.address) as model:
            yield model

    def path(self, ending: str) -> Path:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadFile(f"cannot use {self.folder} as a folder: {error.strerror}") from None
        return self.folder / f"{self.network}-{self.seed}.{ending}"


def shares(experiment: Experiment, model: RemoteModel, way: str, rows: int = 250) -> dict[str, float]:
    """Each tensor's share of the probes at 90% sparsity. "grasp" takes Hg from autograd, as no client could."""
    if way not in SHARES:
        raise InvalidArgument(f"there are no shares {way!r}; choose {', '.join(SHARES)}")
    net, offset = experiment.net(), model.zero_offset()
    pruned = {name: x.numel() for name, x in offset.items() if x.ndim > 1}
    if "grasp" not in way:
        even = dict.fromkeys(pruned, _DENSITY)
        return dict.fromkeys(offset, 1.0) | (
            even if way == "uniform" else root_shares(pruned, round(_DENSITY * sum(pruned.values())))
        )
    if (file := experiment.path(f"{way}-{rows}.json")).exists():
        return dict(json.loads(file.read_text()))
    data = labelled_rows(experiment.data, model.description, experiment.options)
    inputs, y = data.take(torch.from_numpy(np.random.default_rng(experiment.seed).permutation(len(data))[:rows]))
    assert y is not None
    if way == "grasp":
        weights = [net.get_parameter(name) for name in pruned]
        gradients = torch.autograd.grad(F.cross_entropy(net(*inputs.values()), y), weights, create_graph=True)
        products = torch.autograd.grad(gradients, weights, [gradient.detach() for gradient in gradients])
        scores = {name: (w.detach() * hg).abs() for name, w, hg in zip(pruned, weights, products, strict=True)}
    else:
        objective, fresh = model.objective(inputs, y), way.endswith("fresh")
        scores = grasp_scores(offset, objective, weights=model.weights(), seed=experiment.seed, fresh=fresh)
    found = {name: len(kept) / offset[name].numel() for name, kept in strongest(offset, scores, _DENSITY).items()}
    with replacing(file) as written:
        written.write_text(json.dumps(found))
    return found


def misplaced(found: Mapping[str, float], reference: Mapping[str, float], model: RemoteModel) -> float:
    """The part of the probes of matrices that would have to move to another tensor to give the reference's shares."""
    sizes = {name: tensor.size for name, tensor in model.description.tunable.items() if len(tensor.shape) > 1}
    moved = sum(abs(found[name] - reference[name]) * size for name, size in sizes.items())
    return moved / 2 / sum(reference[name] * size for name, size in sizes.items())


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
            each = root_shares(sizes, probes or round(_DENSITY * sum(sizes.values())))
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
