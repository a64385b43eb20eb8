"""Private distillation on local teachers, through a real server. It never spends a hosted model's privacy."""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..client import RemoteModel, connect
from ..client.distilling import Distilled, Propagate, distill
from ..client.local.public import UNLABELLED
from ..client.teachers import TrainedTeachers, train_teachers
from ..core.devices import chosen_device
from ..core.privacy import LARGEST_EPSILON, mu_of, suggested_teachers, useful_rows
from ..core.progress import Watcher
from ..oracle import create_data_set, serve
from ..protos.errors import InvalidArgument
from .demos import Demo, Pair, digits

DELTA = 1e-5


@dataclass(frozen=True)
class Task:
    """Most `public` rows have the label −1. Each `sensitive` row is a subject of its own."""

    public: Pair
    sensitive: Pair
    test: Pair
    classes: int

    @staticmethod
    def of(train: Pair, test: Pair, public: int, labels: int, seed: int = 0) -> "Task":
        """`public` random rows of `train`, with `labels` spread evenly over the classes. The rest are sensitive."""
        if not 0 < labels < public < len(train[0]):
            raise InvalidArgument(f"of {len(train[0]):,} rows, {public:,} cannot be public with {labels:,} labels")
        order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(seed))
        (x, y), classes = (part[order] for part in train), int(max(train[1].max(), test[1].max())) + 1
        places = torch.nn.functional.one_hot(y[:public]).cumsum(0).gather(1, y[:public, None])[:, 0]
        known = torch.zeros(public, dtype=torch.bool).index_fill(0, places.argsort(stable=True)[:labels], True)
        return Task((x[:public], y[:public].where(known, UNLABELLED)), (x[public:], y[public:]), test, classes)


@dataclass(frozen=True)
class Trial:
    """Accuracies on the test rows. The `twin` is the same student, trained in the same way with no teacher."""

    student: float
    twin: float
    epsilon: float
    teachers: int
    evaluations: int
    seconds: float


@dataclass(frozen=True)
class DistillDemo(Demo):
    """`before` is the accuracy of the student's twin, which has no teacher."""

    epsilon: float
    delta: float
    teachers: int


def digits_task(seed: int = 0) -> Task:
    """The bundled digits: 300 public with one label for each class, 1,137 sensitive, and 360 to test."""
    return Task.of(*digits(seed), public=300, labels=10, seed=seed)


@contextlib.contextmanager
def local_teachers(task: Task, seed: int = 0, **settings: Any) -> Iterator[tuple[RemoteModel, TrainedTeachers]]:
    """A connection to teachers that `train_teachers` makes with these `settings`, under a budget of their own."""
    with tempfile.TemporaryDirectory() as folder:
        data_set = create_data_set("bench", Path(folder, "ledger"), epsilon=LARGEST_EPSILON, delta=DELTA)
        settings |= {"data_set": data_set, "subjects": range(len(task.sensitive[0])), "classes": task.classes}
        shape = task.public[0].shape[1:]
        made = train_teachers(task.public, task.sensitive, Path(folder, "t"), input_shape=shape, seed=seed, **settings)
        with serve(made.config) as server, connect(server.address) as model:
            yield model, made


def fresh_student(model: RemoteModel, task: Task, epsilon: float, student: str = "auto", **settings: Any) -> Distilled:
    """From new answers, and scored on the test rows."""
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder, "answers")
        return distill(model, student, task.public, epsilon, held_out=task.test, answers=answers, **settings)


def trial(
    epsilon: float,
    seed: int = 0,
    task: Task | None = None,
    teachers: int | None = None,
    progress: Watcher | None = None,
    **settings: Any,
) -> Trial:
    """Train teachers on `task`, by default the bundled digits; serve them; and distil with and without them.

    There are as many `teachers` as are suggested, if that leaves each two rows of a class. Where `epsilon` is too small
    for them to teach anything, they are asked about one row for each class all the same. `settings` go to `distill`.
    """
    began, task = time.monotonic(), task or digits_task(seed)
    most = max(1, len(task.sensitive[0]) // (2 * task.classes))
    teachers = teachers or min(suggested_teachers(mu_of(epsilon, DELTA) or math.inf), most)
    settings = {"seed": seed, "progress": progress, "method": forced(teachers, epsilon, task.classes)} | settings
    with local_teachers(task, seed, teachers=teachers, progress=progress) as (model, _):
        twin, taught = (fresh_student(model, task, spent, **settings) for spent in (0, epsilon))
    scores = taught.accuracy.overall or 0.0, twin.accuracy.overall or 0.0
    return Trial(*scores, taught.epsilon, teachers, taught.rows, time.monotonic() - began)


def distill_demo(epsilon: float = 8.0, seed: int = 0, progress: Watcher | None = None) -> DistillDemo:
    """Teach a CNN that has one label for each digit, from teachers of the other, sensitive digits."""
    done = trial(epsilon, seed, progress=progress)
    ran = done.evaluations, done.seconds, str(chosen_device("auto")), "private"
    return DistillDemo(done.twin, done.student, *ran, done.epsilon, DELTA, done.teachers)


def forced(teachers: int, epsilon: float, classes: int) -> Propagate:
    """The default method, made to ask even where the teachers are too few."""
    return Propagate(rows=classes if useful_rows(teachers, mu_of(epsilon, DELTA)) < classes else None)


@dataclass(frozen=True)
class Timing:
    """Seconds. `training` takes in the public fit and the files, and `query` the noise and the ledger."""

    training: float
    start: float
    query: float
    one_row: float


def timed_teachers(teachers: int = 250, rows: int = 2000) -> Timing:
    """On random images of MNIST's size and number: the work does not depend on what they show."""
    generator = torch.Generator().manual_seed(0)
    data = torch.rand(60_000, 1, 28, 28, generator=generator), torch.randint(10, (60_000,), generator=generator)
    task, began = Task.of(data, data, public=10_000, labels=100), time.monotonic()
    with local_teachers(task, teachers=teachers) as (model, made):
        start = time.monotonic() - began - made.seconds

        def timed(count: int) -> float:
            asked = time.monotonic()
            model.teachers.query(task.public[0][:count], mu=0.5)
            return time.monotonic() - asked

        return Timing(made.seconds, start, timed(rows), sorted(timed(1) for _ in range(5))[2])
