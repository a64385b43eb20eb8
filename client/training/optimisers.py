"""Stepping a torch optimiser on a schedule, and saving it."""

import math
from collections.abc import Iterable

import torch

from ...core import storage
from .learner import Tensors


def cosine(step: int, steps: int, warm_up: float) -> float:
    """A factor for the step size: it rises over the share `warm_up` of the steps, and then falls as a cosine."""
    rising = max(1, round(warm_up * steps))
    return (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def scheduled_step(optimiser: torch.optim.Optimizer, factor: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
    optimiser.step()


def optimiser_state(optimiser: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Numbered in the order of `parameters`, however the optimiser groups them."""
    states = enumerate(optimiser.state.get(parameter, {}) for parameter in parameters)
    return {f"optimiser/{number}/{key}": x for number, state in states for key, x in state.items() if x is not None}


def restore_optimiser(optimiser: torch.optim.Optimizer, parameters: Iterable[torch.Tensor], saved: Tensors) -> None:
    grouped = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    places, numbered = {parameter: place for place, parameter in enumerate(grouped)}, list(parameters)
    state: dict[int, dict[str, torch.Tensor]] = {}
    for name, tensor in storage.section("optimiser", saved).items():
        number, key = name.split("/")
        state.setdefault(places[numbered[int(number)]], {})[key] = tensor.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
