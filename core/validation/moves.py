"""What moves a batch or the weights: offsets, probes and noise."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...protos.codec import dtype_name
from ...protos.errors import (
    InvalidArgument,
    NotFinite,
    TooLarge,
    UnknownTensor,
    WrongDtype,
    WrongIndex,
    WrongShape,
)
from ..description import Description, Tunable
from ..noise import MOST_DRAWS, Noise
from ..offset import Offset
from ..permissions import how_to_grant
from ..probes import (
    InputBasis,
    InputCoordinates,
    InputCosines,
    InputDirections,
    InputProbes,
    Probes,
    WeightCoordinates,
    WeightDirections,
)
from ..query import Query
from ..smoothable import noisy_input
from .tensors import finite_floats, first_set, require_known

MU_RANGE = (1e-12, 1e6)
TOLERANCE_RANGE = (1e-3, 0.5)
MAX_RANK = 256


def checked_offset(offset: Offset, model: Description) -> Offset:
    if offset.cached:
        _require_tuning(model)  # it may have been sent before the key lost that
    for name, values in offset.dense.items():
        if values.shape != (shape := _tunable(name, model).shape):
            raise WrongShape(f"the offset of {name!r} has shape {list(values.shape)}; the tensor has {list(shape)}")
    dense = {name: finite_floats(values, f"the offset of {name!r}") for name, values in offset.dense.items()}
    if dense and offset.cached:
        raise InvalidArgument("an offset starts from dense values or from a cached one, not both")
    if len(offset.sizes) != len(offset.steps):
        raise WrongShape(f"the offset has {len(offset.steps)} seeds, but {len(offset.sizes)} sizes")
    if offset.sizes or offset.steps.scales or offset.steps.rank:
        finite_floats(torch.tensor(offset.sizes, dtype=torch.float64), "the sizes of the offset's steps")
        _directions(offset.steps, model)
    return offset if all(dense[name] is offset.dense[name] for name in dense) else replace(offset, dense=dense)


def checked_probes(probes: Probes, query: Query, model: Description) -> Probes:
    if not MU_RANGE[0] <= query.mu <= MU_RANGE[1]:
        error = InvalidArgument if math.isfinite(query.mu) else NotFinite
        raise error(f"mu is {query.mu}; it must lie from {MU_RANGE[0]:g} to {MU_RANGE[1]:g}")
    if query.tolerance and not TOLERANCE_RANGE[0] <= query.tolerance <= TOLERANCE_RANGE[1]:
        error = InvalidArgument if math.isfinite(query.tolerance) else NotFinite
        raise error(f"tolerance is {query.tolerance}; it must lie from {TOLERANCE_RANGE[0]} to {TOLERANCE_RANGE[1]}")
    if query.curvature and not query.central:
        raise InvalidArgument("a curvature is read from both sides of a probe; ask for central probes as well")
    match probes:
        case WeightCoordinates(indices):
            _require_gentle(query.mu, model)
            return WeightCoordinates({n: _indices(i, _tunable(n, model).size, n) for n, i in indices.items()})
        case WeightDirections():
            scales = _directions(probes, model).scales or model.scales
            _require_gentle(query.mu * max(map(abs, scales.values())) * math.sqrt(max(1, probes.rank)), model)
            return probes
    require_known(probes.input, query.inputs, "input")
    return _input_probes(probes, query.inputs[probes.input])


def checked_noise(noise: Noise, rows: int, model: Description) -> Noise:
    noisy_input(model, noise.input, noise.sigma)
    if noise.seeds.dtype != torch.int64 or noise.seeds.shape != (rows,):
        raise WrongShape(f"the noise needs one int64 seed for each of the {rows} rows")
    if noise.draws < 1 or not 0 <= noise.first_draw <= MOST_DRAWS - noise.draws:
        raise WrongIndex("the noise needs at least one draw, and draws are numbered from 0 to 2**32 - 1")
    return noise


def _tunable(name: str, model: Description) -> Tunable:
    """A frozen tensor and one that does not exist get the same error."""
    _require_tuning(model)
    require_known(name, model.tunable, "tunable tensor")
    return model.tunable[name]


def _require_tuning(model: Description) -> None:
    if not model.tunable:
        raise UnknownTensor(f"the owner offers you no tunable tensor; {how_to_grant(model, 'tuning')}")


def _indices(indices: torch.Tensor, size: int, name: str) -> torch.Tensor:
    indices = torch.as_tensor(indices)
    if indices.ndim != 1:
        raise WrongShape(f"the coordinates of {name!r} have shape {list(indices.shape)}; give a list of flat indices")
    if len(indices) and (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool):
        raise WrongDtype(f"the coordinates of {name!r} are {dtype_name(indices)}, but must be integers")
    indices = indices.long()
    if len(indices) and not 0 <= indices.min().item() <= indices.max().item() < size:
        wrong = (indices < 0) | (indices >= size)
        raise WrongIndex(f"index {int(indices[first_set(wrong)])} is outside {name!r}, which has 0 to {size - 1}")
    return indices


def _seeds(seeds: Sequence[int]) -> list[int]:
    if not all(isinstance(seed, int) and 0 <= seed < 1 << 64 for seed in seeds):
        raise InvalidArgument("seeds are integers from 0 to 2**64 - 1")
    return list(seeds)


def _directions(directions: WeightDirections, model: Description) -> WeightDirections:
    _require_tuning(model)
    for name, scale in directions.scales.items():
        finite_floats(torch.tensor(float(scale)), f"the scale of {_tunable(name, model).name!r}")
    if not 0 <= directions.rank <= MAX_RANK:
        raise InvalidArgument(f"the rank is {directions.rank}; it must lie from 0 to {MAX_RANK}")
    _seeds([*directions.seeds, directions.factor_seed])
    return directions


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
            return InputBasis(name, finite_floats(basis, "the basis"))
