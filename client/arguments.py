"""A batch as a caller gives it: tensors, arrays or lists, alone or by the name of an input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..core.description import Description
from ..protos.errors import WrongDtype

Array = torch.Tensor | np.ndarray | Sequence[Any]
Inputs = Array | Mapping[str, Array]


def named_inputs(x: Inputs, model: Description) -> dict[str, torch.Tensor]:
    named = x if isinstance(x, Mapping) else {model.inputs[0].name: x}
    return {name: as_tensor(value, f"input {name!r}") for name, value in named.items()}


def as_tensor(value: Array, what: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    try:
        array = np.array(value, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError) as error:
        raise WrongDtype(f"{what} is not an array of numbers: {error}") from None
