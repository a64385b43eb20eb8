"""The losses, and how a model's output is read as scores for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from ..protos.errors import WrongShape
from .choices import OutputKind
from .devices import to_device

# A model that gives probabilities can give 0, and a loss must stay finite.
SMALLEST_PROBABILITY = 1e-7
# The label of a row whose scores hold a NaN, or on which a smoothed classifier abstains.
NO_LABEL = -1


@dataclass(frozen=True)
class Head:
    """The last step from what an engine computes to what losses and callers see.

    `computed` is what the engine gives, and `declared` what the model's file gives. They differ where a final
    softmax or sigmoid was taken off the graph, so that losses come from exact logits; and where plain values, such as
    a mask's pixels, went through one. `shape` is that of a row.
    """

    computed: OutputKind
    declared: OutputKind
    shape: tuple[int, ...]
    subset: tuple[int, ...] | None = None

    @property
    def classes(self) -> int:
        """One logit or probability makes two classes; plain values make none."""
        return 0 if self.declared == "values" else max(2, self.output_shape[0])

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.declared == "values":
            return self.shape
        return (len(self.subset) if self.subset else math.prod(self.shape),)

    def scores(self, computed: torch.Tensor) -> torch.Tensor:
        """[rows, columns] logits of a classifier, where one column is the logit of class 1; else the values."""
        if self.declared == "values":
            return computed.logit(SMALLEST_PROBABILITY) if self.computed == "sigmoids" else computed
        scores = computed.reshape(len(computed), -1)
        if self.subset:
            scores = scores.index_select(1, to_device(torch.tensor(self.subset), scores.device))
        if self.computed == "sigmoids":
            return scores.logit(SMALLEST_PROBABILITY)
        return scores.clamp(SMALLEST_PROBABILITY).log() if self.computed == "probabilities" else scores

    def outputs(self, scores: torch.Tensor) -> torch.Tensor:
        """Scores in the form that the model's file gives them."""
        if "sigmoids" in (self.declared, self.computed):
            return scores.sigmoid()
        if self.declared == "probabilities":
            return scores.softmax(1)
        return scores.log_softmax(1) if self.declared == "log_probabilities" else scores


def class_logits(scores: torch.Tensor) -> torch.Tensor:
    """[rows, classes]: a single logit becomes two."""
    return F.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def cross_entropy(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """−Σ t·log p, for labels [rows] or distributions [rows, classes]."""
    return F.cross_entropy(class_logits(scores), targets, reduction="none")


def kl(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Σ t·log(t/p), for distributions [rows, classes]."""
    return F.kl_div(class_logits(scores).log_softmax(1), targets, reduction="none").sum(1)


def binary_cross_entropy(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean over outputs, each a logit of its own, for targets from 0 to 1."""
    return F.binary_cross_entropy_with_logits(scores, targets, reduction="none").reshape(len(scores), -1).mean(1)


def mse(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean over outputs of the squared error."""
    return (outputs - targets).square().reshape(len(outputs), -1).mean(1)


def margin(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The best other logit less the label's: negative where the model is right."""
    logits, label = class_logits(scores), targets[:, None]
    return logits.scatter(1, label, -math.inf).amax(1) - logits.gather(1, label)[:, 0]


def error_rate(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """1 where the predicted label is wrong."""
    return (labels(scores) != targets).to(scores.dtype)


def labels(scores: torch.Tensor) -> torch.Tensor:
    best, label = class_logits(scores).max(1)
    return label.masked_fill(best.isnan(), NO_LABEL)


LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Targets = Literal["labels", "labels or distributions", "distributions", "fractions", "values", "anything"]


@dataclass(frozen=True)
class Loss:
    """A loss for each row: of the head's scores or, if `of_outputs`, of the outputs as the model gives them.

    Where it is `weighable`, a row's gradient shrinks with its loss, so tuning may choose rows by that.
    """

    function: LossFunction
    targets: Targets
    of_outputs: bool = False
    weighable: bool = False

    def __call__(self, head: Head, computed: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """float64 [..., rows], from [..., rows, *head.shape] and the targets of the rows."""
        lead = computed.shape[: computed.ndim - len(head.shape)]
        scores = head.scores(computed.double().flatten(0, len(lead) - 1))
        if self.targets in ("values", "fractions") and targets.shape[1:] != scores.shape[1:]:
            # Where sizes are free, only now is the output's known; torch would broadcast one to the other.
            raise WrongShape(
                f"rows of y have shape {list(targets.shape[1:])}, and the output's {list(scores.shape[1:])}"
            )
        targets = targets.double() if targets.is_floating_point() else targets
        targets = targets.expand(*lead, *targets.shape[1:]).flatten(0, len(lead) - 1)
        return self.function(head.outputs(scores) if self.of_outputs else scores, targets).view(lead)


LOSSES = {
    "cross_entropy": Loss(cross_entropy, "labels or distributions", weighable=True),
    "kl": Loss(kl, "distributions", weighable=True),
    "margin": Loss(margin, "labels"),
    "error_rate": Loss(error_rate, "labels"),
    "mse": Loss(mse, "values", of_outputs=True, weighable=True),
    "binary_cross_entropy": Loss(binary_cross_entropy, "fractions", weighable=True),
}


def losses_for(head: Head) -> dict[str, Loss]:
    """The built-in losses that make sense for a model, its default first."""
    if not head.classes:
        suited = ("values", "fractions") if head.computed in ("values", "sigmoids") else ("values",)
        return {name: loss for name, loss in LOSSES.items() if loss.targets in suited}
    if head.declared == "sigmoids" and head.output_shape != (1,):
        return {"binary_cross_entropy": LOSSES["binary_cross_entropy"]} | LOSSES
    # Scores that went through a softmax are not logits of their own.
    separate = head.declared in ("logits", "sigmoids")
    return {name: loss for name, loss in LOSSES.items() if separate or loss.targets != "fractions"}
