"""Seeded directions against their specification, written again in plain integers."""

import hashlib

import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoracle.core.probes import InputCosines, WeightDirections
from zoracle.core.signs import signs

MASK = 2**64 - 1


def splitmix64(state, number):
    z = (state + (number + 1) * 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
    return z ^ (z >> 31)


def specified(seed, name, index):
    key = int.from_bytes(hashlib.sha256(seed.to_bytes(8, "little") + name.encode()).digest()[:8], "little")
    return -1 if splitmix64(key, index // 64) >> (index % 64) & 1 else 1


def test_the_reference_is_splitmix64():
    assert [splitmix64(0, n) for n in range(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(st.integers(0, MASK), st.text(max_size=8), st.integers(0, 2**40), st.integers(1, 200))
def test_any_stretch_of_a_direction_is_as_specified(seed, name, start, count):
    found = signs([seed], name, count, start=start)[0].tolist()
    assert found == [specified(seed, name, start + place) for place in range(count)]


def test_directions_are_balanced_and_unrelated():
    a, b = signs(range(2000), "a", 50), signs(range(2000), "b", 50)
    both = torch.cat([a, b], 1)
    assert (both.T @ both / 2000 - torch.eye(100)).abs().max() < 0.1


@given(st.integers(0, 3), st.lists(st.floats(-2, 2), min_size=1, max_size=9))
def test_a_combination_is_the_sum_of_its_directions_and_keeps_their_rank(rank, sizes):
    directions, shape = WeightDirections(range(len(sizes)), {"w": 0.5}, rank, 7), (6, 2, 4)
    each = directions.vectors(slice(None), "w", shape, "cpu")
    combined = directions.combined(sizes, "w", shape, "cpu")
    torch.testing.assert_close(combined, torch.einsum("p,p...", torch.tensor(sizes), each))
    assert torch.linalg.matrix_rank(each.reshape(-1, 8), atol=1e-4) <= (rank or 8)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3))
def test_cosines_are_the_lowest_of_scipys_dct(axes):
    shape, counts = [max(pair) for pair in axes], [min(pair) for pair in axes]
    x = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    found = InputCosines("x", counts).vectors(slice(None), x).flatten(1) @ x.flatten()
    expected = scipy.fft.dctn(x[0].numpy(), norm="ortho")[tuple(map(slice, counts))]
    torch.testing.assert_close(found, torch.from_numpy(expected).flatten(), atol=1e-5, rtol=1e-4)
