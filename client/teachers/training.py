"""From public and sensitive data to a folder that an oracle can serve."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ...core.autocast import without_autocast
from ...core.checkpoint import uninterrupted
from ...core.description import Input
from ...core.devices import chosen_device, seeded
from ...core.manifest import AUXILIARY, MOST_TEACHERS, DataSet, teachers_folder
from ...core.privacy import MU_RANGE, limit_of, mu_of, mu_within, suggested_teachers, too_few_teachers
from ...core.progress import Reporter, Watcher
from ...core.storage import PathLike
from ...protos.codec import DTYPES
from ...protos.errors import InvalidArgument
from ..data import Data, DataOptions
from ..data.rows import repeatable
from ..data.views import require_same_names
from ..local.fitting import outputs
from ..local.networks import Tapped
from ..local.public import input_of, names_of, read_public
from . import dp_sgd
from .heads import Ridge, built_in_head, taught
from .overlap import Overlap, require_other_files
from .sensitive import Subjects, read_sensitive, without_ids
from .shared import BATCH_ROWS, Features, shared_by_all, stateless
from .subjects import shard_of_canonical
from .writing import Writer

_THIN_SHARD = 3  # rows for each class
_TRIAL_ROWS = 16  # public ones, to try a trunk on


@dataclass(frozen=True)
class TrainedTeachers:
    """`rows`, `subjects` and `notes` are facts about the sensitive data, for the owner's eyes only."""

    config: Path
    auxiliary: Path
    teachers: int
    suggested_teachers: int
    training_epsilon: float | None
    rows: int
    subjects: int
    seconds: float
    notes: tuple[str, ...]


@without_autocast()
def train_teachers(
    public: Data,
    sensitive: Data,
    out: PathLike,
    *,
    data_set: DataSet,
    subjects: Subjects,
    classes: int | str | Sequence[str],
    teachers: int | None = None,
    dp_sgd_epsilon: float | None = None,
    architecture: str | nn.Module = "linear",
    trunk: nn.Module | None = None,
    hint: str | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    input_shape: Sequence[int] | None = None,
    input_dtype: str = "float32",
    seed: int = 0,
    options: DataOptions | None = None,
    force: bool = False,
    progress: Watcher | None = None,
) -> TrainedTeachers:
    """Write the auxiliary teacher, the teachers, a manifest and a config into the folder `out`.

    `subjects` says whose each sensitive row is. `classes` is their number or their names: the list is public, so it is
    never taken from sensitive data. With `dp_sgd_epsilon`, one teacher is trained by DP-SGD, and the data set is
    charged that before the teacher is written. docs/privacy.md explains the rest.
    """
    began, tell, names = time.monotonic(), Reporter(progress), names_of(classes)
    whole = mu_of(data_set.epsilon, data_set.delta)
    suggested = min(suggested_teachers(whole), MOST_TEACHERS)
    count = _count(teachers, dp_sgd_epsilon, suggested, epochs, rate)
    training_mu = mu_within(limit_of(dp_sgd_epsilon or 0, data_set.delta))
    if dp_sgd_epsilon and training_mu < MU_RANGE[0]:
        raise InvalidArgument(f"an epsilon of {dp_sgd_epsilon} is too small to train with")
    if input_dtype not in DTYPES or (input_dtype != "float32" and not input_shape):
        raise InvalidArgument(f"input_dtype is one of {', '.join(DTYPES)}; any but float32 needs input_shape too")
    hint = hint or ("middle" if architecture == "mlp" else None)
    with seeded(0):  # a mistyped name is refused before the work
        head = built_in_head(architecture, 1, len(names)) if isinstance(architecture, str) else architecture
    if hint:
        Tapped(head, hint)
    options = without_ids(subjects, replace(options or DataOptions(), classes=None))
    require_other_files(public, sensitive)
    with teachers_folder(out, data_set, force) as folder, contextlib.ExitStack() as stack:
        tell("reading")
        with repeatable(seed):
            spec = Input("x", input_dtype, tuple(input_shape)) if input_shape else input_of(public, names, options)
            known = read_public(public, spec, names, options)
        given = read_sensitive(sensitive, subjects, spec, names, options)
        rows, ids = given.rows, given.ids
        require_same_names("features", [("the public data", known.feature_names), (rows.source, rows.feature_names)])
        overlap = Overlap(known.x, len(rows))

        tell("fitting on public data")
        # A built-in head may move far from the auxiliary teacher: the votes average out what each overfits.
        first_rate, own_rate = (1e-3, 1e-3) if isinstance(architecture, nn.Module) else (1e-2, 3e-2)
        with seeded(seed, chosen_device("auto")):
            shared = shared_by_all(known, spec, len(names), architecture, trunk, epochs or 30, rate or first_rate)
        hint_shape = tuple(outputs(Tapped(shared.auxiliary, hint, True), shared.features).shape[1:]) if hint else ()
        writer = Writer(folder, shared.trunk, shared.auxiliary, hint, known.x[:2], shared.features)
        writer.require_exported(shared.auxiliary)

        def examples(indices: torch.Tensor, features_of: Features) -> tuple[torch.Tensor, torch.Tensor]:
            xs, ys = [], []
            for batch in indices.split(BATCH_ROWS):
                inputs, y = rows.take(batch)
                assert y is not None
                overlap.add(batch, inputs[spec.name])
                xs.append(features_of(inputs[spec.name]))
                ys.append(y)
            return torch.cat(xs), torch.cat(ys)

        def sharded() -> Iterator[nn.Module]:
            places = torch.tensor([shard_of_canonical(subject, data_set.shard_key, count) for subject in ids])
            shards = places.argsort(stable=True).split(places.bincount(minlength=count).tolist())
            with stateless(shared.trunk, known.x[:_TRIAL_ROWS]):
                for number, indices in enumerate(shards):
                    tell("training teachers", number, count)
                    if not len(indices):
                        yield shared.auxiliary
                        continue
                    x, y = examples(indices, shared.features_of)
                    yield taught(shared.auxiliary, x, y, epochs or 10, rate or own_rate, shared.images, seed + number)
            overlap.require_none()

        def by_dp_sgd() -> Iterator[nn.Module]:
            data_set.require_room(training_mu)
            dp_sgd.require_trainable(shared.auxiliary, shared.features)
            with stateless(shared.trunk, known.x[:_TRIAL_ROWS]):
                x, y = examples(torch.arange(len(rows)), dp_sgd.row_by_row(shared.trunk, known.x[:_TRIAL_ROWS]))
            overlap.require_none()
            shares = torch.ones(len(rows)) if given.each_row else dp_sgd.row_shares(ids)
            steps = epochs or 40
            step_size = rate or (0.15 if isinstance(shared.auxiliary, Ridge) else 3 * first_rate)
            teacher = dp_sgd.trained_privately(
                shared.auxiliary, x, y, shares, training_mu, steps, step_size, lambda done: tell("DP-SGD", done, steps)
            )
            stack.enter_context(uninterrupted())  # what is paid for is published
            data_set.charge_training(training_mu, folder.version)
            yield teacher

        files = [writer.teacher(*numbered) for numbered in enumerate(by_dp_sgd() if training_mu else sharded())]
        writer.auxiliary()
        config = folder.publish(
            protection="dp-sgd" if training_mu else "sharded",
            inputs=(spec,),
            class_names=names,
            hint_shape=hint_shape,
            trunk=writer.trunk,
            teachers=files,
        )
    notes = [] if training_mu else [too_few_teachers(count, len(names), whole, data_set.delta)]
    if len(rows) < _THIN_SHARD * len(names) * count:
        notes.append(f"a teacher has {len(rows) / count:.1f} rows on average, which may be too few to learn from")
    facts = (
        len(rows),
        len(rows) if given.each_row else len(set(ids)),
        time.monotonic() - began,
        tuple(filter(None, notes)),
    )
    return TrainedTeachers(config, folder.path / AUXILIARY, count, suggested, dp_sgd_epsilon, *facts)


def _count(teachers: int | None, epsilon: float | None, suggested: int, epochs: int | None, rate: float | None) -> int:
    if (epochs is not None and epochs < 1) or (rate is not None and not 0 < rate < 1e6):
        raise InvalidArgument("epochs and rate must be above 0")
    if epsilon is not None and (teachers not in (None, 1) or not epsilon > 0):
        raise InvalidArgument("DP-SGD trains one teacher, at an epsilon above 0; leave out teachers")
    if teachers is not None and not 1 <= teachers <= MOST_TEACHERS:
        raise InvalidArgument(f"teachers is {teachers:,}; it must lie from 1 to {MOST_TEACHERS:,}")
    return 1 if epsilon else teachers or suggested
