"""Keeping a caller's `torch.autocast` out of a job."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Autocast keeps its 16-bit copy of each weight until its block ends, so a job within it would never see a step.

    It would also round probes and noise. Like any such context manager, this can decorate a function.
    """
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
