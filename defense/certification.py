"""Cohen's CERTIFY and PREDICT, on a hidden model with or without a denoiser."""

from collections.abc import Sequence
from typing import Any

import torch

from ..client import DataOptions, RemoteModel
from ..client.data import Data, as_rows
from ..client.data.rows import spread
from ..client.pinning import Pin
from ..client.scoring import require_budget
from ..core.autocast import without_autocast
from ..core.checkpoint import Checkpoint
from ..core.devices import chosen_device
from ..core.losses import NO_LABEL
from ..core.noise import MOST_DRAWS, Noise
from ..core.progress import Reporter, Watcher
from ..core.smoothable import noisy_input, smoothing
from ..core.storage import PathLike, locked
from ..protos.errors import InvalidArgument
from .ballots import Ballots
from .bounds import radius_of, schedule
from .certificates import Certificates, Terms
from .counting import Count, Predictions
from .units import Units
from .voters import Voters

_MOST_N0 = 100_000


@without_autocast()
def certify(
    model: RemoteModel,
    data: Data,
    *,
    sigma: float,
    n: int = 10_000,
    alpha: float = 0.001,
    n0: int = 100,
    radius: float | Sequence[float] | None = None,
    sequential: bool = False,
    rows: int | None = None,
    input: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    options: DataOptions | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = True,
    progress: Watcher | None = None,
) -> Certificates:
    """For each row, a label and an ℓ₂ radius within which the smoothed model keeps it; wrong with chance `alpha`.

    `n0` draws of N(0, σ²) choose the class, and `n` fresh ones count its votes. `sigma` is in the units of the model's
    input. Radii are distances between rows of `data`, at their own size and colours, with pixels from 0 to 1.

    With `sequential`, a row stops early once each `radius` is certified or out of reach. `rows` takes only so many,
    evenly spaced. The noise is fresh unless a `seed` is given. A local denoiser runs on `device`. With a `checkpoint`,
    a run that was stopped goes on from the votes that it has, unless `resume` is false.
    """
    model.require_clear()
    about, n, n0 = model.description, _whole(n, "n"), _whole(n0, "n0")
    name = noisy_input(about, input, sigma)
    if n0 > _MOST_N0:
        raise InvalidArgument(f"n0 is {n0:,}; it only chooses the class, and may be at most {_MOST_N0:,}")
    _require_resumable(model, checkpoint)
    read = as_rows(data, about, options)
    numbers = torch.from_numpy(spread(len(read), len(read) if rows is None else _whole(rows, "rows")))
    voters = Voters(read, numbers, about, units := Units(name))
    units.require_precision(sigma)
    plan = schedule(sigma, n, alpha, radius, sequential, units.least_stretch)
    settings = float(sigma), n, n0, float(alpha), plan.radii, bool(sequential)
    terms = Terms(about.name, about.version, _plugin(model), name, str(units), *settings, voters.digest)

    count = Count(len(voters), terms, plan, units, seed)
    most, report = len(voters) * (n0 + n), Reporter(progress)

    def tell(**facts: Any) -> None:
        """Draws that an early stop spares count as done."""
        report("certifying", most - count.to_come, most, evaluations=count.evaluations, **facts)

    with locked(checkpoint):
        if saved := Checkpoint.at(checkpoint if resume else None, "tally"):
            count.restore(saved)
        ballots = Ballots(model, voters, name, sigma, chosen_device(device), count.journal)
        pin = _pin(model, voters, name, sigma)
        # A sequential run mostly needs far less than its quote, and with a checkpoint it loses nothing by running out.
        if not (sequential and checkpoint):
            job = "certifying" + ", should no row stop early," * sequential
            require_budget(model, count.to_come - ballots.asked + pin.evaluations, job)
        with pin.saving(checkpoint, saved, count.checkpoint, count.journal) as save:
            tell(quote=most, note=ballots.quote(n0 + n, len(plan.looks)) + _paid(count.evaluations + ballots.asked))
            for _ in count.steps(ballots):
                save()
                tell()
    bounds = count.bounds()
    labels = count.labels.where(bounds > 0.5, NO_LABEL)
    radii = units.radii(radius_of(bounds, sigma), torch.arange(len(voters))).clamp(min=0)
    return Certificates(labels, radii, numbers, count.votes, count.draws, voters.targets, terms, count.secret)


@without_autocast()
def predict(
    model: RemoteModel,
    data: Data,
    *,
    sigma: float,
    n: int = 100,
    alpha: float = 0.001,
    input: str | None = None,
    seed: int | None = None,
    device: str = "auto",
    options: DataOptions | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = True,
    progress: Watcher | None = None,
) -> torch.Tensor:
    """The smoothed model's label for each row, from `n` draws; −1 abstains. Any other is wrong with chance `alpha`.

    The other arguments are as in `certify`.
    """
    model.require_clear()
    about, n = model.description, _whole(n, "n")
    name = smoothing(about, input, sigma, n, alpha).input
    _require_resumable(model, checkpoint)
    read = as_rows(data, about, (options or DataOptions()).without_labels())
    voters = Voters(read, torch.arange(len(read)), about)
    identity = {"version": about.version, "plugin": _plugin(model), "data": voters.digest, "input": name}
    found = Predictions(len(read), identity | {"sigma": float(sigma), "n": n, "alpha": float(alpha)}, seed)
    total, report = len(read) * n, Reporter(progress)
    with locked(checkpoint):
        if saved := Checkpoint.at(checkpoint if resume else None, "predictions"):
            found.restore(saved)
        ballots = Ballots(model, voters, name, sigma, chosen_device(device), found.journal)
        pin = _pin(model, voters, name, sigma)
        require_budget(model, total - found.done * n - ballots.asked + pin.evaluations, "predicting")
        with pin.saving(checkpoint, saved, found.checkpoint, found.journal) as save:
            report(
                "predicting",
                found.done * n,
                total,
                quote=total,
                note=ballots.quote(n) + _paid(found.done * n + ballots.asked),
            )
            for _ in found.steps(ballots, n, alpha, about.classes):
                save()
                report("predicting", found.done * n, total, evaluations=found.done * n)
    return found.labels


def _paid(evaluations: int) -> str:
    return f"; {evaluations:,} are paid for already" if evaluations else ""


def _pin(model: RemoteModel, voters: Voters, name: str, sigma: float) -> Pin:
    def noisy(places: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = voters.inputs(places)
        return inputs | {name: Noise(name, sigma, torch.arange(len(places))).added(inputs[name])[0]}

    return Pin(model, len(voters), noisy)


def _require_resumable(model: RemoteModel, checkpoint: PathLike | None) -> None:
    if checkpoint is not None and not model.is_plain_or_plugged:
        raise InvalidArgument("a checkpoint could not tell this view from another; give `model.using(plugin)`")


def _plugin(model: RemoteModel) -> str | None:
    if not model.is_plain_or_plugged:
        return "none saved: a view of the model, made in Python"
    return model.plugin_digest if model.offset or model.fronts else None


def _whole(count: float, name: str) -> int:
    if not 1 <= count <= MOST_DRAWS // 2 or count % 1:
        raise InvalidArgument(f"{name} is {count}; it must be a whole number from 1 to 2**31")
    return int(count)
