"""Seeded ±1 directions that are the same on every device and library version.

The key is the first 8 bytes, little-endian, of SHA-256(seed as 8 little-endian bytes ‖ name in UTF-8).
Word j is output j of SplitMix64 started at the key. Value i is −1 where bit i mod 64 of word i div 64 is set.
"""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import torch


def derive_seed(seed: int, label: str) -> int:
    """A 64-bit number that depends on both arguments, and on nothing else."""
    return int.from_bytes(hashlib.sha256(seed.to_bytes(8, "little") + label.encode()).digest()[:8], "little")


@functools.cache
def _signs_of_bytes(device: torch.device) -> torch.Tensor:
    return (1.0 - 2.0 * (torch.arange(256)[:, None] >> torch.arange(8) & 1)).float().to(device)


def signs(
    seeds: Sequence[int], name: str, count: int, *, start: int = 0, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Values `start` to `start + count` of each seed's direction for tensor `name`: float32 [seeds, count]."""
    first, skip = divmod(start, 64)
    keys = np.array([derive_seed(seed, name) for seed in seeds], np.uint64)[:, None]
    words = keys + np.arange(first + 1, first + (skip + count + 63) // 64 + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    words = (words ^ words >> 30) * 0xBF58476D1CE4E5B9
    words = (words ^ words >> 27) * 0x94D049BB133111EB
    octets = torch.from_numpy((words ^ words >> 31).astype("<u8", copy=False).view(np.uint8)).to(device)
    values = torch.nn.functional.embedding(octets.int(), _signs_of_bytes(octets.device))
    return values.flatten(1)[:, skip : skip + count]
