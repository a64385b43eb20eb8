"""Ways to share the probes out among the tensors."""

import json
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from ...client import (
    RemoteModel,
    root_shares,
)
from ...client.data import labelled_rows
from ...client.estimating.shares import grasp_scores, strongest
from ...client.training.spending import journalled
from ...core.storage import locked, replacing
from ...protos.errors import InvalidArgument
from .experiment import Experiment

SHARES = ("grasp", "zo-grasp", "zo-grasp-fresh", "uniform", "root")
DENSITY = 0.1


def shares(experiment: Experiment, model: RemoteModel, way: str, rows: int = 250) -> dict[str, float]:
    """Each tensor's share of the probes at 90% sparsity. "grasp" takes Hg from autograd, as no client could."""
    if way not in SHARES:
        raise InvalidArgument(f"there are no shares {way!r}; choose {', '.join(SHARES)}")
    offset = model.zero_offset()
    pruned = {name: x.numel() for name, x in offset.items() if x.ndim > 1}
    if "grasp" not in way:
        even = dict.fromkeys(pruned, DENSITY)
        return dict.fromkeys(offset, 1.0) | (
            even if way == "uniform" else root_shares(pruned, round(DENSITY * sum(pruned.values())))
        )
    with locked(file := experiment.path(f"{way}-{rows}.json")):
        if not file.exists():
            with journalled(model, answers := experiment.path(f"{way}-{rows}.checkpoint")) as paying:
                found = _grasped(experiment, paying, way, rows)
            with replacing(file) as written:
                written.write_text(json.dumps(found))
            answers.unlink(missing_ok=True)
        return dict(json.loads(file.read_text()))


def _grasped(experiment: Experiment, model: RemoteModel, way: str, rows: int) -> dict[str, float]:
    net, offset = experiment.net(), model.zero_offset()
    pruned = [name for name, x in offset.items() if x.ndim > 1]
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
    return {name: len(kept) / offset[name].numel() for name, kept in strongest(offset, scores, DENSITY).items()}


def misplaced(found: Mapping[str, float], reference: Mapping[str, float], model: RemoteModel) -> float:
    """The part of the probes of matrices that would have to move to another tensor to give the reference's shares."""
    sizes = {name: tensor.size for name, tensor in model.description.tunable.items() if len(tensor.shape) > 1}
    moved = sum(abs(found[name] - reference[name]) * size for name, size in sizes.items())
    return moved / 2 / sum(reference[name] * size for name, size in sizes.items())
