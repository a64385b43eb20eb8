"""`defend`: from a model, unlabelled data and a budget to a denoiser, as a plugin."""

import hashlib
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ..client import DataOptions, RemoteModel, Trained
from ..client.data import Data, Rows, as_rows
from ..client.data.views import Numbered
from ..client.training import Run
from ..client.training.learner import require_positive
from ..client.training.resuming import checked_start, identity, started
from ..client.training.split import Split
from ..core.autocast import without_autocast
from ..core.devices import chosen_device, seeded
from ..core.permissions import how_to_grant
from ..core.progress import Watcher
from ..core.signs import derive_seed
from ..core.smoothable import noisy_input
from ..core.storage import PathLike, locked
from ..protos.errors import InvalidArgument, NotPermitted
from .denoisers import Frame, built
from .fidelity import Fidelity, fidelity, require_sound
from .focused import Focused
from .learner import FreeLearner, PaidLearner
from .lessons import LOSS, Lessons
from .published import MSE, DeepZeroDS, ZoAeDS, ZoDS
from .recipe import Ground, Method
from .sizes import DEFAULT_BUDGET, sizes

METHODS: dict[str, Method] = {
    "focused": Focused(),
    "mse": MSE(),
    "zo-ds": ZoDS(),
    "zo-ds-cge": ZoDS("cge"),
    "zo-ae-ds": ZoAeDS(),
    "deepzero": DeepZeroDS(),
}
_SAMPLE_ROWS = 64
# Noise this many times the spread of the data leaves nothing to learn from, and means that σ is in other units.
_LOUDEST = 30


@dataclass(frozen=True)
class Defended(Trained):
    """As `Trained`. Held-out accuracy is agreement with the model's clean label under noise.

    `fidelity` is of the plugin on held-out rows: its PSNR, and a picture.
    """

    fidelity: Fidelity = field(repr=False)


@without_autocast()
def defend(
    model: RemoteModel,
    data: Data,
    *,
    sigma: float,
    budget: int | None = None,
    method: str | Method = "auto",
    denoiser: str | nn.Module = "auto",
    free_steps: int | None = None,
    input: str | None = None,
    held_out: Data | int | None = None,
    seed: int = 0,
    device: str = "auto",
    options: DataOptions | None = None,
    checkpoint: PathLike | None = None,
    resume: Trained | bool = True,
    progress: Watcher | None = None,
) -> Defended:
    """Learn a denoiser under which the model keeps its labels when N(0, σ²) is added to its input.

    `sigma` is in the units of the input. Labels in `data` are not used. `denoiser` is "unet", "dncnn", "dense", or any
    module from noisy rows to clean ones, which is copied. It first takes `free_steps` on the clean rows alone, on
    `device`. Budgets, held-out rows, stopping and resuming are as in `tune`.
    """
    budget, seed = checked_start(model, budget, seed)
    about, where = model.description, chosen_device(device)
    name, (called, chosen) = noisy_input(about, input, sigma), _chosen(method)
    if not isinstance(chosen, MSE) and not ({"labels", "losses"} <= set(about.queries) and LOSS in about.losses):
        grant = how_to_grant(about, "losses")
        raise NotPermitted(f"{called} needs labels and the loss {LOSS}; {grant}. The method mse needs neither")
    if free_steps is not None and free_steps < isinstance(chosen, MSE):
        raise InvalidArgument(f"free_steps is {free_steps}; it cannot be negative, and the method mse needs some")
    options = (options or DataOptions()).without_labels()
    rows = Numbered(as_rows(data, about, options))
    held: Rows | int | None = None
    if held_out is not None:
        held = held_out if isinstance(held_out, int) else Numbered(as_rows(held_out, about, options), len(rows))
    splits = []

    def start(first_budget: int | None, budget: int | None) -> Run:
        first_budget, budget = first_budget or DEFAULT_BUDGET, budget or DEFAULT_BUDGET
        splits.append(split := Split(rows, held, first_budget, seed))
        sample = split.batch(0, _SAMPLE_ROWS).inputs[name].float()
        frame = Frame(sample)
        if sigma > _LOUDEST * frame.spread:
            span = f"run from {sample.min():.3g} to {sample.max():.3g}"
            raise InvalidArgument(f"sigma is {sigma:g}, but values of {name!r} {span}; give sigma in those units")
        with seeded(derive_seed(seed, "denoiser"), where):
            ground = Ground(model, name, sample, frame, built(denoiser, frame, sample, sigma), first_budget, seed)
            if isinstance(denoiser, nn.Module):
                require_sound(name, ground.denoiser, sample)
            recipe = chosen.recipe(ground).to(where)
        shares = sizes(recipe, first_budget, chosen.rows, free_steps, len(split.training), sample[0].numel())
        given = recipe, ground, shares, split, Lessons(name, sigma, seed, where)
        count = len(rows) + (len(held) if isinstance(held, Rows) else 0)
        learner = PaidLearner(*given, count) if recipe.cost(1) else FreeLearner(*given)
        own = {"sigma": repr(float(sigma)), "input": name, "denoiser": _digest(denoiser)}
        own["number of free steps"] = str(shares.free_steps)
        known = identity(model, called, repr(chosen), seed, split) | own
        return Run(model, learner, learner.judge, budget, known, learner.free_steps)

    with locked(checkpoint):
        trained = started(start, model, budget, checkpoint, resume).train(progress, checkpoint)
    new = trained.plugin.front_ends[: len(trained.plugin.front_ends) - len(model.fronts)]
    view = replace(model, fronts=tuple((front.input, front) for front in new))
    return Defended(**vars(trained), fidelity=fidelity(view, splits[-1].held_rows, splits[-1].held, name, sigma))


def _chosen(method: str | Method) -> tuple[str, Method]:
    if not isinstance(method, str):
        require_positive(method)
        return next((name for name in METHODS if type(METHODS[name]) is type(method)), type(method).__name__), method
    name = "focused" if method == "auto" else method
    if name not in METHODS:
        raise InvalidArgument(f"there is no method {method!r}; choose auto, {', '.join(METHODS)}")
    return name, METHODS[name]


def _digest(denoiser: str | nn.Module) -> str:
    if isinstance(denoiser, str):
        return denoiser
    values = (x.detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for x in denoiser.state_dict().values())
    return hashlib.sha256(b"".join([repr(denoiser).encode(), *values])).hexdigest()
