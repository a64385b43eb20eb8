"""Five small tasks on the data that scikit-learn bundles. No default was chosen on them."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ...client import connect, export
from ...client.local.fitting import backpropagate
from ...core.devices import seeded
from ...core.storage import replacing
from ...oracle import serve
from ..demos import Pair, digits
from ..networks import digits_cnn
from ..simulated import simulated
from ..speed.models import quantise
from .tasks import Task, own_task

Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class BuiltIn:
    """The model is trained on the clean data, unless there is no `shift`; the task's data has been through that."""

    about: str
    data: Callable[[], tuple[Pair, Pair]]
    network: Callable[[], nn.Module]
    shift: Change | None
    budget: int = 16_000
    int8: bool = False


def _coloured_digits() -> tuple[Pair, Pair]:
    def coloured(x: torch.Tensor, y: torch.Tensor) -> Pair:
        ink, paper = torch.rand(2, len(x), 3, 1, 1, generator=torch.Generator().manual_seed(len(x))) / 4
        return torch.lerp(paper, 1 - ink, x), y

    train, test = digits()
    return coloured(*train), coloured(*test)


def _tumours() -> tuple[Pair, Pair]:
    """The Wisconsin breast cancer table (Wolberg, Street and Mangasarian, UCI), standardised."""
    from sklearn.datasets import load_breast_cancer

    x, y = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    x = ((x - x.mean(0)) / x.std(0)).float()
    test, train = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).tensor_split([169])
    return (x[train], y[train].long()), (x[test], y[test].long())


def _drifted(x: torch.Tensor) -> torch.Tensor:
    gain, shift = torch.randn(2, x.shape[1], generator=torch.Generator().manual_seed(0))
    drifted: torch.Tensor = x * (gain + 0.3) + shift
    return drifted


def _cast(x: torch.Tensor) -> torch.Tensor:
    return x * torch.tensor([0.3, 0.15, 0.2]).view(3, 1, 1) + torch.tensor([0.6, 0.45, 0.1]).view(3, 1, 1)


class _Transformer(nn.Module):
    """Each line of an 8×8 image is a token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(8, 16), nn.Parameter(torch.randn(8, 16) / 4)
        self.layer, self.head = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), nn.Linear(16, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.layer(self.embed(x[:, 0]) + self.places).mean(1))
        return logits


def _colour_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    )


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))


def _moved(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, 3)


TASKS = {
    "scratch": BuiltIn("A CNN learns handwritten digits from random weights.", digits, digits_cnn, None, 32_000),
    "shift": BuiltIn("A trained CNN is tuned to digits that have moved by a pixel.", digits, digits_cnn, _moved),
    "int8": BuiltIn("A front-end adapts an int8 CNN to a tint.", _coloured_digits, _colour_cnn, _cast, 8_000, True),
    "transformer": BuiltIn("A trained transformer is tuned to the moved digits.", digits, _Transformer, _moved),
    "tabular": BuiltIn("A trained MLP is tuned to a table whose columns have drifted.", _tumours, _mlp, _drifted),
}


@contextlib.contextmanager
def built_in(name: str, folder: Path, budgets: Sequence[int] = (), simulate: bool = False) -> Iterator[Task]:
    """With a server of its own. The model stays in `folder`, so that a resumed benchmark meets the very same one."""
    spec, file = TASKS[name], folder / f"{name}.onnx"
    train, test = spec.data()
    if not file.exists():
        _make(spec, train, file)
    train, test = (((spec.shift or torch.clone)(x), y) for x, y in (train, test))
    stand_in = None if spec.int8 else simulated(file, tunable="*")
    with serve(file, tunable=() if spec.int8 else "*") as server, connect(server.address) as real:
        model = stand_in if simulate and stand_in else real
        task = own_task(
            model, train, budgets or [spec.budget // 4, spec.budget // 2, spec.budget], test=test, name=name
        )
        yield replace(task, about=spec.about, stand_in=stand_in)


def _make(spec: BuiltIn, train: Pair, file: Path) -> None:
    x, y = train
    with seeded(0), torch.enable_grad():
        net = spec.network()
        optimiser = torch.optim.Adam(net.parameters(), 0.01)
        batches = ((x[rows], y[rows]) for rows in torch.randint(len(x), (300 if spec.shift else 0, 64)))
        backpropagate(net, batches, lambda step: optimiser.step(), nn.CrossEntropyLoss(label_smoothing=0.02))
    if not spec.int8:
        export(net, x, file)
        return
    with tempfile.TemporaryDirectory() as folder, replacing(file) as partial:
        quantise(export(net, x, Path(folder, "float.onnx")), x, partial)
