"""How many rows or probes to handle at once."""

import torch

# Enough that the cost of a call does not show, and so few that temporaries stay small: 16 MB of float32.
_IN_MEMORY = 1 << 22
# A network's input: on a CPU so little that its activations stay in the cache, and on a GPU enough to fill it.
_ON_A_CPU, _ON_A_GPU = 1 << 17, 1 << 21


def at_once(values: int) -> int:
    """How many things of so many `values` each to hold together."""
    return max(1, _IN_MEMORY // values)


def rows_to_run(x: torch.Tensor, device: torch.device | None = None) -> int:
    """How many rows like those of `x` to put through a network together."""
    return max(1, (_ON_A_GPU if device and device.type == "cuda" else _ON_A_CPU) // x[0].numel())
