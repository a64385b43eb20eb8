"""The one source of privacy noise: OpenDP's exact discrete Gaussian. It takes no seed.

Noise drawn in floating point leaks through its low bits (Mironov, 2012), so sums are released as integers.
"""

import functools
import math
from typing import Any

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]

# Callers scale their sums so that one subject moves them by at most this, in Euclidean norm.
SENSITIVITY = 1 << 24


def noised(total: Integers, mu: float) -> Integers:
    """A μ-private release of `total`."""
    return np.array(_gaussian(mu)(np.ascontiguousarray(total).ravel()), np.int64).reshape(total.shape)


@functools.lru_cache(16)
def _gaussian(mu: float) -> Any:
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    space = domains.vector_domain(domains.atom_domain(T="i64")), metrics.l2_distance(T="i64")
    return measurements.make_gaussian(*space, scale=math.nextafter(SENSITIVITY / mu, math.inf))
