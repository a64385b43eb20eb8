"""How glibc's allocator treats freed tensors. With another C library, nothing here has any effect."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8  # from malloc.h
_LARGEST_KEPT, _LARGEST_KEPT_WHEN_SPARING = 32 << 20, 1 << 20


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@functools.cache
def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and faulting the next one in can double a pass."""
    # With an arena for each thread, every call's thread would keep the largest request that it had seen.
    settings = {_TRIM_THRESHOLD: 512 << 20, _TOP_PAD: 64 << 20, _MMAP_THRESHOLD: _LARGEST_KEPT, _ARENA_MAX: 2}
    if glibc := _glibc():
        for parameter, size in settings.items():
            glibc.mallopt(parameter, size)


@contextlib.contextmanager
def sparing() -> Iterator[None]:
    """Hand freed tensors back at once. The gaps between those that are kept can double the size of a pass."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
        glibc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_WHEN_SPARING)
    try:
        yield
    finally:
        if glibc:
            glibc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
