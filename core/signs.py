"""Seeded ±1 directions that are the same on every device and library version.

The key is the first 8 bytes, little-endian, of SHA-256(seed as 8 little-endian bytes ‖ name in UTF-8).
Word j is output j of SplitMix64 started at the key. Value i is −1 where bit i mod 64 of word i div 64 is set.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .devices import to_device

_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_MIXING = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)), (31, 0))


def derive_seed(seed: int, label: str) -> int:
    """A 64-bit number that depends on both arguments, and on nothing else."""
    return int.from_bytes(hashlib.sha256(seed.to_bytes(8, "little") + label.encode()).digest()[:8], "little")


@functools.cache
def _signs_of_bytes(device: torch.device) -> torch.Tensor:
    return to_device((1.0 - 2.0 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)).float(), device)


def signs(
    seeds: Sequence[int],
    name: str,
    count: int,
    *,
    start: int = 0,
    scale: float = 1.0,
    device: torch.device | str = "cpu",
) -> torch.Tensor:
    """Values `start` to `start + count` of each seed's direction for tensor `name`, scaled: float32 [seeds, count]."""
    first, skip = divmod(start, 64)
    keys = to_device(as_keys([derive_seed(seed, name) for seed in seeds]), device)
    octets = splitmix(keys, first, (skip + count + 63) // 64).view(torch.uint8)
    table = _signs_of_bytes(octets.device)
    values = torch.nn.functional.embedding(octets.int(), table if scale == 1 else table * scale)
    return values.flatten(1)[:, skip : skip + count]


def as_keys(numbers: Sequence[int]) -> torch.Tensor:
    """Numbers from 0 to 2**64 − 1 as int64 with the same bits."""
    return torch.from_numpy(np.array(numbers, np.uint64).view(np.int64))


def splitmix(keys: torch.Tensor, first: int, count: int) -> torch.Tensor:
    """Outputs `first` to `first + count` of SplitMix64 from each key, as int64 [keys, count] on the keys' device."""
    words = keys[:, None] + torch.arange(first + 1, first + count + 1, device=keys.device).mul_(_GOLDEN)
    mixed: Any = words.numpy() if words.is_cpu else words  # in place either way; numpy is the quicker
    for shift, factor in _MIXING:
        high = mixed >> shift
        high &= (1 << 64 - shift) - 1  # torch has no arithmetic on uint64, and an int64 shifts its sign in
        mixed ^= high
        if factor:
            mixed *= factor
    return words
