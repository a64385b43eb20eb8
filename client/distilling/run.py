"""`distill`: from a private model and public data to a student."""

import hashlib
import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core.autocast import without_autocast
from ...core.devices import chosen_device, seeded
from ...core.manifest import require_intact
from ...core.privacy import cost_of, epsilon_of_cost, limit_of
from ...core.progress import Reporter, Watcher
from ...core.storage import PathLike
from ...protos.errors import InvalidArgument, NoSignal
from ..data import Data, DataOptions
from ..data.views import require_same_names
from ..local.fitting import outputs, require_classifier
from ..local.images import Images
from ..local.networks import built_in
from ..local.public import Public, read_public
from ..local.runtime import OnnxFile
from ..model import RemoteModel
from .answers import Answers, Ask, usual_path
from .lesson import Lesson, Method
from .propagate import Propagate
from .result import Accuracy, Distilled
from .rona import Rona

METHODS: dict[str, type[Propagate | Rona]] = {"propagate": Propagate, "rona": Rona}
# With fewer labels for each class than this, none can be spared for the report.
_LABELS_TO_SPARE = 50
_NOTHING_TO_ASK = (
    "every public row has a label, so no teacher was asked and no privacy spent; add rows without labels, or use the "
    "method rona, which asks about labelled rows too"
)
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 10, 500, 20_000


@without_autocast()
def distill(
    model: RemoteModel,
    student: nn.Module | str,
    public_data: Data,
    epsilon: float = 2.0,
    *,
    method: Method | str = "propagate",
    held_out: Data | None = None,
    answers: PathLike | None = None,
    auxiliary: PathLike | None = None,
    trunk: nn.Module | None = None,
    steps: int | None = None,
    rate: float = 1e-2,
    flip: bool | None = None,
    seed: int = 0,
    options: DataOptions | None = None,
    progress: Watcher | None = None,
) -> Distilled:
    """Train `student` in place, or a built-in one by name, on public data and a private model's noisy answers.

    The queries are planned to cost `epsilon`, at the data set's δ. With 0, none is asked: that is the student's twin.
    A row of `public_data` with the label −1 has none. Paid answers go to the file `answers` as they arrive, by default
    under ~/.local/state/zoracle. The same data, epsilon and method use them again for free, with any student or seed.

    `auxiliary` is the owner's auxiliary.onnx, for RONA and for hints. `trunk` is a public, frozen module whose features
    spread labels over the pool. `flip` says whether a mirror image keeps its class. See docs/privacy.md.
    """
    teachers, method = model.teachers, named_method(method) if isinstance(method, str) else method
    about, classes = teachers.about, teachers.description.classes
    cost = limit_of(epsilon, about.delta)
    if len(about.model.inputs) != 1:
        raise InvalidArgument("distill takes a model with one input; for others, ask through model.teachers.query")
    if epsilon and cost_of(about.training_mu) > cost:
        raise InvalidArgument(f"the teacher was trained at epsilon {about.training_epsilon:.4g}; allow at least that")
    if epsilon and method.needs_auxiliary and auxiliary is None:
        raise InvalidArgument("the adaptive bound needs the owner's auxiliary.onnx; give it as auxiliary (--auxiliary)")
    if (steps is not None and steps < 1) or not 0 < rate < 1e3:
        raise InvalidArgument("steps and rate must be above 0")

    spec, options = about.model.inputs[0], options or DataOptions()
    whole = read_public(public_data, spec, about.class_names, options)
    images, (kept, spared) = Images.of(spec, whole.x, flip), _split(whole, classes)
    scored = spared if held_out is None else read_public(held_out, spec, about.class_names, options)
    require_same_names(
        "features", [("the public data", whole.feature_names), ("the held-out data", scored.feature_names)]
    )
    if not len(scored := scored[scored.labelled]) and held_out is not None:
        raise InvalidArgument("the held-out rows have no labels to score the student on")

    # Giving `held_out`, or leaving it out, moves rows in or out of the pool, and must not buy the answers again.
    choices = [kept, whole] if held_out is None else [whole, kept]
    pools: dict[str, tuple[Public, Public]] = {}
    for public in choices if epsilon and len(spared) else choices[:1]:
        # Answers of a teacher that DP-SGD trained are free, so a new one is asked anew.
        pool, version = method.pool(public, images, classes), about.model.version if about.training_mu else ""
        terms = about.data_set, about.class_names, version, public.fingerprint, len(pool), cost
        pools[hashlib.sha256("".join([*map(repr, terms), method.identity]).encode()).hexdigest()[:32]] = public, pool
    identities = list(pools)
    public, pool = pools[identities[0]]
    if not epsilon and not len(public.labelled):
        raise NoSignal("with no public label and an epsilon of 0, there is nothing to learn from")

    def planned() -> list[Ask]:
        return method.plan(about, 0 if about.training_mu else cost, pool)

    path, report = Path(answers or usual_path(identities)) if epsilon else None, Reporter(progress)
    with seeded(seed, chosen_device("auto")):
        student = built_in(student, public.x, images, classes) if isinstance(student, str) else student
        require_classifier(student, public.x, classes, "student")
        helper = None if auxiliary is None else OnnxFile(auxiliary)
        if auxiliary is not None:
            require_intact(auxiliary)
        with Answers(teachers, path, identities, planned, report) as bought:
            public, pool = pools[bought.identity]
            steps = steps or min(max(_EPOCHS * (len(public) + len(pool)) // 2 // 64, _FEWEST_STEPS), _MOST_STEPS)
            method.teach(Lesson(student, pool, len(public), images, about, bought, trunk, helper, steps, rate, report))
    if held_out is None and public is whole:
        scored = scored[scored.labelled[:0]]  # the student has learnt from the rows that it could have spared
    if not outputs(student, public.x[:64]).isfinite().all():
        raise NoSignal("the student diverged; lower rate (--rate) and run again, which costs no more privacy")
    predicted = outputs(student, scored.x).argmax(1) if len(scored) else scored.y
    paid = cost_of(about.training_mu) + sum(ask.cost for ask in bought.plan) if bought.plan else 0
    spent = epsilon_of_cost(paid, about.delta)
    notes = [] if bought.plan or not epsilon else [_NOTHING_TO_ASK]
    notes += [] if len(scored) else ["no labelled rows could be spared for an accuracy; give held_out (--held-out)"]
    return Distilled(
        student=student,
        example=public.x[[0, -1]],
        method=method.name,
        epsilon=min(epsilon, math.ceil(spent * 1e6) / 1e6),
        delta=about.delta,
        data_set_epsilon=bought.data_set_epsilon,
        queries=len(bought.plan),
        reused=bought.reused,
        rows=sum(ask.rows for ask in bought.plan),
        answers=bought.path if bought.plan else None,
        accuracy=Accuracy.of(predicted, scored.y, about.class_names),
        notes=tuple(notes),
    )


def named_method(name: str, **settings: Any) -> Method:
    if name not in METHODS:
        raise InvalidArgument(f"there is no method {name!r}; there are {', '.join(METHODS)}")
    if unknown := settings.keys() - {field.name for field in fields(METHODS[name])}:
        raise InvalidArgument(f"the method {name} has no setting {min(unknown)}")
    return METHODS[name](**settings)


def _split(public: Public, classes: int) -> tuple[Public, Public]:
    """A tenth of the labelled rows, if there are plenty. Saved answers name rows by place, so no seed moves it."""
    labelled, held = public.labelled, torch.zeros(len(public), dtype=torch.bool)
    if len(labelled) >= _LABELS_TO_SPARE * classes:
        order = torch.randperm(len(labelled), generator=torch.Generator().manual_seed(0))
        held[labelled[order[: len(labelled) // 10]]] = True
    return public[~held] if held.any() else public, public[held]
