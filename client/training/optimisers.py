"""Stepping a torch optimiser on a schedule, and saving it."""

import math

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


def optimiser_state(optimiser: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    state = optimiser.state_dict()["state"]
    return {f"optimiser/{number}/{key}": x for number in state for key, x in state[number].items() if x is not None}


def restore_optimiser(optimiser: torch.optim.Optimizer, saved: Tensors) -> None:
    state: dict[int, dict[str, torch.Tensor]] = {}
    for name, tensor in storage.section("optimiser", saved).items():
        number, key = name.split("/")
        state.setdefault(int(number), {})[key] = tensor.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
