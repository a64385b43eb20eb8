"""Bringing labels, class names and regression targets to what a model's losses take."""

import math
import re
import unicodedata
from pathlib import Path

import numpy as np

from ...core.description import FREE, Description, fits, shape_text
from ...core.losses import LOSSES
from ...protos.errors import BadFile, InvalidArgument, NotFinite, WrongDtype, WrongLabel, WrongShape
from .options import DataOptions, listed, option, some
from .rows import Array, Where, first

_WHOLE = re.compile(r"[+-]?\d{1,15}([.,]0{1,2})?")


class TargetFit:
    """The way from the targets of one source to int64 labels [rows] or float32 [rows, *the model's output].

    `known` are all of the source's targets, if they are at hand; their names settle the order of the classes.
    """

    def __init__(self, known: Array, model: Description, options: DataOptions, where: Where) -> None:
        self._model = model
        self.inferred: list[str] = []
        self._order: list[str] | None = None
        if not model.classes or known.size != len(known):
            return
        text = known.dtype.kind in "US"
        if options.classes not in (None, "sorted"):
            order = listed_classes(str(options.classes), model.classes)
            # Numbers are labels already, unless the classes are themselves named by numbers.
            if text or any(map(_WHOLE.fullmatch, order)):
                self._order = order
        elif text or options.classes:
            names, codes = _names(known)
            if options.classes or not all(map(_WHOLE.fullmatch, names)):
                self._order = self.inferred = _sorted_classes(names, codes, model.classes, options, where)

    def __call__(self, values: Array, where: Where) -> Array:
        if values.dtype.kind not in "biufUS":
            raise WrongDtype(f"{where(0)}: y holds {values.dtype} values, which are neither numbers nor names")
        if values.dtype.kind == "f" and (wrong := ~np.isfinite(values)).any():
            raise NotFinite(f"{where(first(wrong))}: y holds {values[wrong][0]}")
        if self._model.classes and values.size == len(values):
            return self._labels(values.reshape(-1), where)
        if values.dtype.kind in "US":
            raise WrongLabel(f"{where(0)}: y holds the text {str(values.flat[0])!r}, but the model takes numbers")
        return self._values(values, where)

    def _labels(self, values: Array, where: Where) -> Array:
        if self._order is not None or values.dtype.kind in "US":
            names, codes = _names(values)
            order = self._order or [str(label) for label in range(self._model.classes)]
            places = {name: label for label, name in enumerate(order)}
            labels = np.array([places.get(name, -1) for name in names])[codes]
        else:
            labels = values
        if (wrong := (labels < 0) | (labels >= self._model.classes) | (labels % 1 != 0)).any():
            row = first(wrong)
            classes = some(self._order) if self._order else f"0 to {self._model.classes - 1}"
            raise WrongLabel(
                f"{where(row)} has the label {values[row].item()!r}, but the model's classes are {classes}; "
                f"correct it, or set {option('classes')} to the labels in the model's order"
            )
        return labels.astype(np.int64)

    def _values(self, values: Array, where: Where) -> Array:
        model, row = self._model, values.shape[1:]
        shape = (model.classes,) if model.classes and row == (model.classes,) else model.output_shape
        if len(row) <= 1 and FREE not in shape and math.prod(row) == math.prod(shape):
            values = values.reshape(len(values), *shape)
        # Only its owner knows what a loss that is not built in takes.
        if any(loss not in LOSSES for loss in model.losses):
            return values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        if not fits(values.shape[1:], shape):
            labels = "labels [rows] or " if model.classes else ""
            raise WrongShape(f"{where(0)}: y has shape {list(row)}; the model takes {labels}{shape_text(shape)}")
        if model.classes and (wrong := (values < 0) | (values > 1)).any():
            raise WrongLabel(f"{where(first(wrong))}: y holds {values[wrong][0]}; a class's share is from 0 to 1")
        return values.astype(np.float32)


def _canonical(name: str) -> str:
    """One spelling for a number, so that the folder 007 and the cell 7.0 are the same class."""
    name = unicodedata.normalize("NFC", name.strip())  # macOS spells accents in folder names otherwise
    return str(int(re.split("[.,]", name)[0])) if _WHOLE.fullmatch(name) else name


def _names(values: Array) -> tuple[list[str], Array]:
    """The distinct names, and each row's place among them."""
    found, codes = np.unique(values.reshape(-1), return_inverse=True)
    names, merged = np.unique([_canonical(name) for name in found.astype(str)], return_inverse=True)
    return names.tolist(), merged[codes]


def listed_classes(text: str, classes: int | None) -> list[str]:
    if "," in text:
        names = listed(text)
    else:
        try:
            names = Path(text).expanduser().read_text("utf-8-sig").strip().splitlines()
        except (OSError, UnicodeError) as error:
            raise BadFile(f"{option('classes')} is not 'sorted', a list or a file of names: {error}") from None
    names = [_canonical(name) for name in names]
    classes = len(names) if classes is None else classes
    if len(names) != classes or len(set(names)) != classes:
        raise InvalidArgument(
            f"{option('classes')} has {len(names)} names, {len(set(names))} of them different; "
            f"the model has {classes} classes"
        )
    return names


def _sorted_classes(names: list[str], codes: Array, classes: int, options: DataOptions, where: Where) -> list[str]:
    """Names in the order that torchvision and scikit-learn give them, if no other reading is as likely."""
    remedy = f"set {option('classes')} to all {classes} names in the model's order"
    rarest = int(np.bincount(codes).argmin())
    place = f"{where(first(codes == rarest))} has the class {names[rarest]!r}"
    if len(names) != classes:
        raise WrongLabel(f"{place}, one of {len(names)} ({some(names)}), but the model has {classes}; {remedy}")
    if all(map(_WHOLE.fullmatch, names)):
        return sorted(names, key=int)
    if options.classes is None:
        if len({name.casefold() for name in names}) < classes or any(map(_WHOLE.fullmatch, names)):
            raise WrongLabel(f"{place}, and the classes {some(names)} may hold a slip; correct it, or {remedy}")
        if names != sorted(names, key=_as_people_sort):
            raise WrongLabel(
                f"{place}, and the classes {some(names)} sort in more than one way; "
                f"{remedy}, or to 'sorted' for this one"
            )
    return names


def _as_people_sort(name: str) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name.casefold()))]
