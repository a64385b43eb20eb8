"""The values that some settings may take. They stand apart from torch, so that reading settings does not load it."""

from typing import Literal, get_args

DEVICES = r"^(auto|cpu|cuda(:\d{1,2})?)$"

OutputKind = Literal["logits", "probabilities", "log_probabilities", "sigmoids", "values"]

AnswerKind = Literal["votes", "probabilities", "logits", "hints"]
ANSWER_KINDS: tuple[AnswerKind, ...] = get_args(AnswerKind)
