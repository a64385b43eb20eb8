"""The models that are timed. All have fresh weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...client import export
from ...core.devices import seeded
from ..networks import ResNet, small_cnn

_WIDTH, _HEADS, _TOKENS = 768, 12, 30_522


class _Encoder(nn.Module):
    """A transformer's layer, with its norms before each half as in ViT, or after as in BERT."""

    def __init__(self, norm_first: bool) -> None:
        super().__init__()
        self.norm_first, self.norms = norm_first, nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(2))
        self.query, self.key, self.value, self.out = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        halves: list[Callable[[torch.Tensor], torch.Tensor]] = [self._attention, self.mlp]
        for half, norm in zip(halves, self.norms, strict=True):
            x = x + half(norm(x)) if self.norm_first else norm(x + half(x))
        return x

    def _attention(self, x: torch.Tensor) -> Any:
        q, k, v = (part(x).unflatten(2, (_HEADS, -1)).transpose(1, 2) for part in (self.query, self.key, self.value))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _Patches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Conv2d(3, _WIDTH, 16, 16)
        self.first, self.places = (nn.Parameter(0.02 * torch.randn(1, count, _WIDTH)) for count in (1, 197))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.first.expand(x.shape[0], -1, -1), self.project(x).flatten(2).mT], 1) + self.places


class _Words(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(_TOKENS, _WIDTH), nn.Embedding(512, _WIDTH)
        self.norm = nn.LayerNorm(_WIDTH)

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.norm(self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device)))


class _FirstToken(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0]


def _vit() -> nn.Sequential:
    head = nn.Sequential(nn.LayerNorm(_WIDTH), _FirstToken(), nn.Linear(_WIDTH, 1000))
    return nn.Sequential(_Patches(), *(_Encoder(True) for _ in range(12)), head)


def _distilbert() -> nn.Sequential:
    head = nn.Sequential(_FirstToken(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 2))
    return nn.Sequential(_Words(), *(_Encoder(False) for _ in range(6)), head)


def _pooled(dense: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense)


def _resnet50() -> nn.Sequential:
    from torchvision.models import resnet50

    net = resnet50()
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    return nn.Sequential(stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4, _pooled(net.fc))


def _mobilenet() -> nn.Sequential:
    from torchvision.models import mobilenet_v2

    net = mobilenet_v2()
    return nn.Sequential(*net.features, _pooled(net.classifier))


def _mlp() -> nn.Sequential:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))


@dataclass(frozen=True)
class Subject:
    """A row of one axis and `tokens` is text. The loop restarts at the children of a Sequential."""

    build: Callable[[], nn.Sequential | ResNet]
    row: tuple[int, ...]
    batch_statistics: bool = False
    tokens: int = 0
    int8: bool = False

    def batch(self, rows: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        generator, shape = torch.Generator().manual_seed(seed), (rows, *self.row)
        y = torch.randint(2 if self.tokens else 10, (rows,), generator=generator)
        if self.tokens:
            return torch.randint(self.tokens, shape, generator=generator), y
        return torch.randn(shape, generator=generator), y

    @torch.no_grad()
    def network(self) -> nn.Sequential | ResNet:
        """Frozen statistics are those of a batch, so that activations keep their size from layer to layer."""
        with seeded(0):
            net = self.build()
        norms = [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        if norms:
            net(self.batch(4, 0)[0])
        return net.train(self.batch_statistics)

    def file(self, net: nn.Module, path: Path) -> Path:
        """A file that is there already is taken as it is."""
        if not path.exists():
            x = self.batch(32 if self.int8 else 2, 0)[0]
            if self.int8:
                quantise(export(net, x, path.with_suffix(".float.onnx")), x, path)
            else:
                export(net, x, path, batch_statistics=self.batch_statistics)
        return path


def quantise(source: Path, x: torch.Tensor, path: Path) -> None:
    """A static int8 copy of a model with one input, calibrated on the batch `x`."""
    import onnx
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(batches, None)

    name, folded = onnx.load(source).graph.input[0].name, path.with_suffix(".folded.onnx")
    batches = ({name: part.numpy()} for part in x.split(64))
    quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
    quantization.quantize_static(
        folded, path, Batches(), activation_type=quantization.QuantType.QUInt8, reduce_range=True
    )
    folded.unlink()


_CIFAR, _IMAGENET = (3, 32, 32), (3, 224, 224)

MODELS = {
    "mlp": Subject(_mlp, (784,)),
    "cnn": Subject(small_cnn, _CIFAR),
    "cnn-batch": Subject(small_cnn, _CIFAR, batch_statistics=True),
    "resnet20": Subject(ResNet, _CIFAR),
    "resnet20-batch": Subject(ResNet, _CIFAR, batch_statistics=True),
    "resnet20-int8": Subject(ResNet, _CIFAR, int8=True),
    "resnet32-batch": Subject(lambda: ResNet(32), _CIFAR, batch_statistics=True),
    "resnet56": Subject(lambda: ResNet(56), _CIFAR),
    "resnet50": Subject(_resnet50, _IMAGENET),
    "mobilenet": Subject(_mobilenet, _IMAGENET),
    "vit": Subject(_vit, _IMAGENET),
    "distilbert": Subject(_distilbert, (64,), tokens=_TOKENS),
}
