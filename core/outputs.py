"""Which of a model's outputs to take losses of, and what its numbers appear to be."""

import math
from collections.abc import Collection

import torch

from ..protos.errors import BadModel
from .choices import OutputKind
from .description import FREE
from .losses import Head


def chosen_output(floats: Collection[str], wanted: str | None) -> str:
    """One of the names of the outputs that hold floats."""
    wanted = wanted or ("logits" if "logits" in floats else next(iter(floats)) if len(floats) == 1 else None)
    if wanted is not None and wanted in floats:
        return wanted
    if not floats:
        raise BadModel("the model has no output of floats, such as logits or probabilities, to take a loss of")
    raise BadModel(f"set output to the one to take losses of: the model has {', '.join(floats)}")


def head_for(
    sample: torch.Tensor, shape: tuple[int, ...], kind: OutputKind | None, classes: tuple[int, ...] | None = None
) -> Head:
    """The head of an output whose rows have `shape`. A `kind` that is not given is judged from the `sample` rows."""
    if FREE in shape or sum(size > 1 for size in shape) > 1:
        if kind not in (None, "values") or classes:
            raise BadModel(f"rows of the output have shape {list(shape)}, which are not the scores of classes")
        return Head("values", "values", shape)
    columns, sample = math.prod(shape), sample.reshape(len(sample), -1).double()
    kind = kind or _apparent_kind(sample)
    if kind == "probabilities" and columns == 1:
        kind = "sigmoids"
    if not could_be(kind, sample):
        span = f"run from {sample.min():.3g} to {sample.max():.3g}, and a row sums to {sample[0].sum():.3g}"
        raise BadModel(f"output_kind is {kind}, but the model's outputs are not: they {span}")
    if classes and (kind == "values" or columns == 1):
        raise BadModel("classes picks among the scores of several classes, and the model's output has none")
    if classes and (max(classes) >= columns or len({*classes}) < len(classes)):
        raise BadModel(f"classes must be distinct numbers from 0 to {columns - 1}")
    return Head(kind, kind, shape, classes)


def could_be(kind: OutputKind, outputs: torch.Tensor) -> bool:
    """Whether [rows, columns] fit a kind, with room for int8 rounding. A NaN fits any."""
    if kind == "log_probabilities":
        return not (outputs.logsumexp(1).abs() > 0.1).any()
    if kind not in ("probabilities", "sigmoids"):
        return True
    # Each probability of an int8 softmax may be rounded down by half a step.
    sums, lost = outputs.sum(1), 0.1 + outputs.shape[1] / 512
    whole = kind == "sigmoids" or not ((sums > 1.1) | (sums < 1 - lost)).any()
    return whole and not ((outputs < -1e-4) | (outputs > 1.01)).any()


def _apparent_kind(sample: torch.Tensor) -> OutputKind:
    """For trees, and for softmaxes that are hidden or spelt out. Logits do not sum to exactly 1 by chance."""
    if sample.shape[1] == 1:
        return "values"
    if sample.min() >= -1e-4 and (sample.sum(1) - 1).abs().max() < 0.02:
        return "probabilities"
    return "log_probabilities" if sample.logsumexp(1).abs().max() < 2e-3 else "logits"
