"""Checking a query against a description: the client to fail early, the oracle before it charges.

A description is all that these checks see, so their messages cannot give anything else away.
"""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from ..protos.codec import MESSAGE_BYTES, dtype_name
from ..protos.errors import (
    EmptyBatch,
    InvalidArgument,
    NotFinite,
    NotPermitted,
    TooLarge,
    UnknownTensor,
    WrongDtype,
    WrongIndex,
    WrongLabel,
    WrongShape,
)
from .description import FREE, Description, Input, Tunable, fits, shape_text
from .losses import LOSSES, Targets
from .noise import MOST_DRAWS, Noise
from .offset import Offset
from .probes import (
    InputBasis,
    InputCoordinates,
    InputCosines,
    InputDirections,
    InputProbes,
    Probes,
    WeightCoordinates,
    WeightDirections,
)
from .query import Query
from .smoothable import noisy_input

MU_RANGE = (1e-12, 1e6)
MAX_RANK = 256


def checked(query: Query, model: Description) -> Query:
    """The query with its loss named and its tensors in the model's dtypes; or a typed error."""
    query = replace(query, inputs=checked_inputs(query.inputs, model), loss=query.loss or model.losses[0])
    if query.loss not in model.losses:
        raise InvalidArgument(f"the model has no loss {query.loss[:200]!r}; it offers {', '.join(model.losses)}")
    if query.want_labels and not model.classes:
        raise InvalidArgument("the model is not a classifier, so it has no labels")
    if query.want_outputs and not model.outputs_shared:
        raise NotPermitted("the owner does not share the model's outputs; ask for losses or labels")
    if (query.wants_base or query.probes is not None) == (voting := query.noise is not None):
        raise InvalidArgument("a query for votes can ask for nothing else" if voting else "the query asks for nothing")
    needs_targets = query.want_losses or query.probes is not None
    for kind, asked in (("labels", query.want_labels or voting), ("losses", needs_targets)):
        if asked and kind not in model.queries:
            raise NotPermitted(f"the owner does not offer you {kind}")
    return replace(
        query,
        targets=checked_targets(query.targets, query.rows, query.loss, model) if needs_targets else None,
        offset=checked_offset(query.offset, model),
        probes=None if query.probes is None else _probes(query.probes, query, model),
        noise=None if query.noise is None else _noise(query.noise, query.rows, model),
        label_draws=model.label_draws,
    )


def require_within_limits(query: Query, model: Description) -> None:
    """For one request. The client splits a larger query by itself."""
    row_values = query.rows * (query.draws + query.want_outputs * abs(math.prod(model.output_shape)))
    for what, amount, limit in (
        ("rows", query.rows, model.limits.rows),
        ("probes", query.differences_shape[0], model.limits.probes),
        ("draws", query.draws, model.limits.probes),
        ("values in its answer", math.prod(query.differences_shape) + row_values, model.limits.reply_values),
        ("values in its offset's steps", query.offset.work(model), model.limits.step_values),
    ):
        if amount > limit:
            raise TooLarge(f"the query has {amount:,} {what}; the limit is {limit:,}")


def is_quick(query: Query, model: Description) -> bool:
    """Whether the answer is sure to fit in the one message of a QuickQuery."""
    outputs = query.draws + query.want_outputs * math.prod(model.output_shape)
    unknown = query.want_outputs and FREE in model.output_shape
    return not unknown and 4 * (math.prod(query.differences_shape) + query.rows * (4 + outputs)) <= MESSAGE_BYTES


def checked_inputs(inputs: Mapping[str, torch.Tensor], model: Description) -> dict[str, torch.Tensor]:
    names = [spec.name for spec in model.inputs]
    for name in inputs:
        _require_known(name, names, "input")
    if missing := [name for name in names if name not in inputs]:
        raise UnknownTensor(f"the model also needs the input {missing[0]!r}; its inputs are {', '.join(names)}")
    tensors = {spec.name: _input(inputs[spec.name], spec) for spec in model.inputs}
    rows = {name: len(tensor) for name, tensor in tensors.items()}
    if len(set(rows.values())) > 1:
        raise WrongShape(f"the inputs differ in their numbers of rows: {rows}")
    return tensors


def checked_offset(offset: Offset, model: Description) -> Offset:
    for name, values in offset.dense.items():
        if values.shape != (shape := tunable(name, model).shape):
            raise WrongShape(f"the offset of {name!r} has shape {list(values.shape)}; the tensor has {list(shape)}")
    dense = {name: _floats(values, f"the offset of {name!r}") for name, values in offset.dense.items()}
    if dense and offset.cached:
        raise InvalidArgument("an offset starts from dense values or from a cached one, not both")
    if len(offset.sizes) != len(offset.steps):
        raise WrongShape(f"the offset has {len(offset.steps)} seeds, but {len(offset.sizes)} sizes")
    if offset.sizes or offset.steps.scales or offset.steps.rank:
        _floats(torch.tensor(offset.sizes, dtype=torch.float64), "the sizes of the offset's steps")
        _directions(offset.steps, model)
    return offset if all(dense[name] is offset.dense[name] for name in dense) else replace(offset, dense=dense)


def checked_targets(targets: torch.Tensor | None, rows: int, loss: str, model: Description) -> torch.Tensor:
    if targets is None:
        raise InvalidArgument(f"the loss {loss} needs targets y")
    if targets.shape[:1] != (rows,):
        raise WrongShape(f"y has shape {list(targets.shape)}, but x has {rows} rows")
    kind: Targets = LOSSES[loss].targets if loss in LOSSES else "anything"
    if kind == "labels or distributions":
        kind = "labels" if targets.numel() == rows else "distributions"
    if kind == "labels":
        return _labels(targets, model.classes)
    if kind == "anything":
        return _floats(targets, "y") if targets.is_floating_point() else targets.long()
    shape = (model.classes,) if kind == "distributions" else model.output_shape
    if targets.numel() == rows and all(size == 1 for size in shape):
        targets = targets.reshape(rows, *shape)
    if not fits(targets.shape[1:], shape):
        raise WrongShape(f"y has shape {list(targets.shape)}; the loss {loss} takes {shape_text(shape)}")
    targets = _floats(targets.float(), "y")
    if kind != "values" and not 0 <= targets.min() <= targets.max() <= 1:
        raise WrongLabel(f"y runs from {targets.min():g} to {targets.max():g}; the loss {loss} takes 0 to 1")
    if kind == "distributions" and (wrong := (targets.sum(1) - 1).abs() > 0.01).any():
        row = _first(wrong)
        raise WrongLabel(f"row {row} of y sums to {targets[row].sum():g}; a distribution sums to 1")
    return targets


def tunable(name: str, model: Description) -> Tunable:
    """A frozen tensor and one that does not exist get the same error."""
    _require_known(name, model.tunable, "tunable tensor")
    return model.tunable[name]


def _require_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name[:200], known, 3, 0)
        hint = f"the nearest are {', '.join(close)}" if close else "the owner offers you none"
        raise UnknownTensor(f"the model has no {what} {name[:200]!r}; {hint}")


def _input(tensor: torch.Tensor, spec: Input) -> torch.Tensor:
    what = f"input {spec.name!r}"
    if tensor.shape[:1] == (0,):
        raise EmptyBatch(f"{what} has no rows")
    if tensor.ndim == 0 or not fits(tensor.shape[1:], spec.shape):
        raise WrongShape(f"{what} has shape {list(tensor.shape)}; the model takes {shape_text(spec.shape)}")
    dtype: torch.dtype = getattr(torch, spec.dtype)
    if dtype.is_floating_point:
        return _floats(tensor, what, dtype)
    if tensor.is_floating_point() or tensor.is_complex() or not torch.equal(tensor.to(dtype).long(), tensor.long()):
        raise WrongDtype(f"{what} holds {dtype_name(tensor)} values; the model takes {spec.dtype}")
    return tensor.to(dtype)


def _floats(tensor: torch.Tensor, what: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if not tensor.is_floating_point():
        hint = " (for pixels, divide by 255)" if tensor.dtype == torch.uint8 else ""
        raise WrongDtype(f"{what} is {dtype_name(tensor)}, but must be floating point{hint}")
    tensor = tensor.to(dtype)
    # A sum is much cheaper than a mask, and is finite unless a value is not or the values are huge.
    if not tensor.sum().isfinite() and (wrong := ~tensor.isfinite()).any():
        raise NotFinite(f"{what} holds {tensor[wrong][0].item()} at {wrong.nonzero()[0].tolist()}")
    return tensor


def _labels(targets: torch.Tensor, classes: int) -> torch.Tensor:
    if targets.numel() != len(targets):
        raise WrongShape(f"y has shape {list(targets.shape)}; labels have shape [rows]")
    if targets.is_floating_point() or targets.is_complex():
        raise WrongDtype(f"y is {dtype_name(targets)}, but labels must be integers")
    labels = targets.long().flatten()
    if (wrong := (labels < 0) | (labels >= classes)).any():
        row = _first(wrong)
        raise WrongLabel(f"row {row} has label {int(labels[row])}; the model's classes are 0 to {classes - 1}")
    return labels


def _indices(indices: torch.Tensor, size: int, name: str) -> torch.Tensor:
    indices = torch.as_tensor(indices)
    if indices.ndim != 1:
        raise WrongShape(f"the coordinates of {name!r} have shape {list(indices.shape)}; give a list of flat indices")
    if len(indices) and (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool):
        raise WrongDtype(f"the coordinates of {name!r} are {dtype_name(indices)}, but must be integers")
    indices = indices.long()
    if (wrong := (indices < 0) | (indices >= size)).any():
        raise WrongIndex(f"index {int(indices[_first(wrong)])} is outside {name!r}, which has 0 to {size - 1}")
    return indices


def _seeds(seeds: Sequence[int]) -> list[int]:
    if not all(isinstance(seed, int) and 0 <= seed < 1 << 64 for seed in seeds):
        raise InvalidArgument("seeds are integers from 0 to 2**64 - 1")
    return list(seeds)


def _directions(directions: WeightDirections, model: Description) -> WeightDirections:
    if not model.tunable:
        raise UnknownTensor("directions move tunable tensors, and the owner offers you none")
    for name, scale in directions.scales.items():
        _floats(torch.tensor(float(scale)), f"the scale of {tunable(name, model).name!r}")
    if not 0 <= directions.rank <= MAX_RANK:
        raise InvalidArgument(f"the rank is {directions.rank}; it must lie from 0 to {MAX_RANK}")
    _seeds([*directions.seeds, directions.factor_seed])
    return directions


def _probes(probes: Probes, query: Query, model: Description) -> Probes:
    if not MU_RANGE[0] <= query.mu <= MU_RANGE[1]:
        error = InvalidArgument if math.isfinite(query.mu) else NotFinite
        raise error(f"mu is {query.mu}; it must lie from {MU_RANGE[0]:g} to {MU_RANGE[1]:g}")
    match probes:
        case WeightCoordinates(indices):
            _require_gentle(query.mu, model)
            return WeightCoordinates({n: _indices(i, tunable(n, model).size, n) for n, i in indices.items()})
        case WeightDirections():
            scales = _directions(probes, model).scales or model.scales
            _require_gentle(query.mu * max(map(abs, scales.values())) * math.sqrt(max(1, probes.rank)), model)
            return probes
    _require_known(probes.input, query.inputs, "input")
    return _input_probes(probes, query.inputs[probes.input])


def _noise(noise: Noise, rows: int, model: Description) -> Noise:
    noisy_input(model, noise.input, noise.sigma)
    if noise.seeds.dtype != torch.int64 or noise.seeds.shape != (rows,):
        raise WrongShape(f"the noise needs one int64 seed for each of the {rows} rows")
    if noise.draws < 1 or not 0 <= noise.first_draw <= MOST_DRAWS - noise.draws:
        raise WrongIndex("the noise needs at least one draw, and draws are numbered from 0 to 2**32 - 1")
    return noise


def _require_gentle(move: float, model: Description) -> None:
    if move > (limit := model.limits.weight_probe):
        raise TooLarge(f"a probe would move a weight by {move:g}; the owner's limit is {limit:g}, so lower mu")


def _input_probes(probes: InputProbes, batch: torch.Tensor) -> InputProbes:
    name, row = probes.input, batch.shape[1:]
    if not batch.is_floating_point():
        raise WrongDtype(f"input {name!r} holds integers, which cannot be probed")
    match probes:
        case InputCoordinates(_, indices):
            return InputCoordinates(name, _indices(indices, row.numel(), name))
        case InputDirections(_, seeds, first_row):
            if not 0 <= first_row < 1 << 32:
                raise WrongIndex(f"first_row is {first_row}; it must lie from 0 to 2**32 - 1")
            return InputDirections(name, _seeds(seeds), first_row)
        case InputCosines(_, counts):
            if len(counts) != len(row) or not all(1 <= count <= size for count, size in zip(counts, row, strict=True)):
                raise WrongShape(f"frequencies {list(counts[:16])} do not fit rows of shape {list(row)}")
            return probes
        case InputBasis(_, basis):
            if basis.ndim == 0 or basis.shape[1:] != row:
                raise WrongShape(f"the basis has shape {list(basis.shape)}, but rows have shape {list(row)}")
            return InputBasis(name, _floats(basis, "the basis"))


def _first(mask: torch.Tensor) -> int:
    return int(mask.nonzero()[0, 0])
