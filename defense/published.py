"""The baselines. Each starts, as the default does, from a denoiser trained on the clean rows alone."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn

from ..client import InputProbing, RemoteModel, SparseCGE, root_shares
from ..client.backends.passes import Tensors, by_passes
from ..client.estimating.input_gradient import estimated
from ..core.devices import without_tf32
from ..core.probes import InputCoordinates
from ..protos.errors import InvalidArgument
from .denoisers import Frame, width_for
from .lessons import Lesson
from .networks import Autoencoder
from .recipe import Ground, Recipe


@dataclass(frozen=True)
class MSE:
    """The denoiser learns the clean rows alone. It makes no queries."""

    rows: int | None = None

    def recipe(self, ground: Ground) -> Recipe:
        return Recipe(ground.denoiser, ground)


@dataclass(frozen=True)
class ZoDS:
    """Zhang et al. 2022: estimate each row's gradient at the denoiser's output, and backpropagate it.

    "rge" takes `directions` random ones, and "cge" every value of a row. `mu` is a probe's length.
    """

    estimator: Literal["rge", "cge"] = "rge"
    directions: int = 192
    mu: float = 5e-3
    rate: float = 1e-4
    rows: int | None = None

    def recipe(self, ground: Ground) -> Recipe:
        if self.estimator == "cge":
            return _AtOutput(InputProbing("coordinates", mu=self.mu, central=False), self.rate, ground)
        if self.estimator != "rge":
            raise InvalidArgument(f"there is no estimator {self.estimator!r}; choose rge or cge")
        mu = self.mu / math.sqrt(ground.sample[0].numel())
        return _AtOutput(InputProbing("directions", self.directions, mu=mu, central=False), self.rate, ground)


@dataclass(frozen=True)
class ZoAeDS:
    """Zhang et al. 2022: an encoder and a frozen decoder follow the denoiser, and central CGE works on their code."""

    code: int = 192
    mu: float = 5e-3
    rate: float = 1e-3
    rows: int | None = None

    def recipe(self, ground: Ground) -> Recipe:
        if not ground.frame.layout:
            raise InvalidArgument(f"input {ground.name!r} is not an image, which zo-ae-ds needs; use another method")
        return _AtCode(self, ground)


@dataclass(frozen=True)
class DeepZeroDS:
    """Chen et al. 2024: Sparse-CGE on the denoiser's own weights, with `probes` of them drawn afresh for each step."""

    probes: int = 1152
    mu: float = 5e-3
    rate: float = 1e-3
    rows: int | None = None

    def recipe(self, ground: Ground) -> Recipe:
        return _AtWeights(self, ground)


class _AtOutput(Recipe):
    def __init__(self, probing: InputProbing, rate: float, ground: Ground) -> None:
        super().__init__(ground.denoiser, ground)
        self._probing, self.rate = probing, rate
        self._passes = probing.evaluations(ground.model.description, ground.name, ground.sample)
        self._passes += 1 + ground.model.sends_passes

    def cost(self, rows: int) -> int:
        return rows * self._passes

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> torch.Tensor:
        denoised = self.front(lesson.noisy)
        query, probed = lesson.query(denoised), model.probing(replace(self._probing, seed=lesson.seed))
        assert query.targets is not None
        losses = probed.loss(lesson.inputs | {lesson.name: denoised}, query.targets, loss=query.loss)
        losses.mean().backward()
        return losses.detach()


class _Coded(nn.Module):
    def __init__(self, denoiser: nn.Module, frame: Frame, coder: Autoencoder) -> None:
        super().__init__()
        self.denoiser, self.frame, self.coder = denoiser, frame, coder

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        code: torch.Tensor = self.coder.encode(self.frame.inward(x) / self.frame.spread)
        return code

    def decode(self, code: torch.Tensor) -> torch.Tensor:
        return self.frame.outward(self.coder.decode(code) * self.frame.spread)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.decode(self.encode(self.denoiser(x)))


class _AtCode(Recipe):
    front: _Coded

    def __init__(self, method: ZoAeDS, ground: Ground) -> None:
        coder = Autoencoder(ground.frame.inward(ground.sample), method.code, width_for(ground.sample) // 2)
        super().__init__(_Coded(ground.denoiser, ground.frame, coder), ground)
        self._mu, self.rate = method.mu, method.rate
        self._size = self.front.eval().encode(ground.sample[:1]).numel()

    def cost(self, rows: int) -> int:
        return rows * (2 * self._size + 2)

    def free_loss(self, lesson: Lesson) -> torch.Tensor:
        denoised = self.front.denoiser(lesson.noisy)
        return self.error(denoised, lesson) + self.error(self.front.decode(self.front.encode(denoised)), lesson)

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> torch.Tensor:
        code = self.front.encode(self.front.denoiser(lesson.noisy))

        def decoded(inputs: Tensors) -> Tensors:
            """The decoder is not linear, so each probed image must travel."""
            return {**inputs, lesson.name: self.front.decode(inputs[lesson.name].to(code.device)).cpu()}

        probes, query = InputCoordinates(lesson.name, torch.arange(self._size)), lesson.query(code)
        with torch.no_grad(), without_tf32(code.device):
            gradient = estimated(
                lambda asked: by_passes(asked, True, model.ask, decoded), query, probes, self._mu, central=True
            )
            losses = lesson.losses(model, self.front.decode(code))
        code.backward(gradient.to(code.device) / len(code))
        return losses


class _AtWeights(Recipe):
    def __init__(self, method: DeepZeroDS, ground: Ground) -> None:
        super().__init__(ground.denoiser, ground)
        weights = {name: weight for name, weight in self.front.named_parameters() if weight.requires_grad}
        shares = root_shares({name: weight.numel() for name, weight in weights.items()}, method.probes)
        self._estimator, self.rate = SparseCGE(weights, shares=shares, mu=method.mu, seed=ground.seed), method.rate

    def cost(self, rows: int) -> int:
        return rows * self._estimator.passes

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> torch.Tensor:
        self._estimator.step = step
        front = self.front.eval()  # so that a probe changes one weight, and no statistics
        passes: list[torch.Tensor] = []

        def loss() -> torch.Tensor:
            passes.append(lesson.losses(model, front(lesson.noisy)))
            return passes[-1].mean()

        with without_tf32(lesson.noisy.device):
            self._estimator.estimate(loss)
        return passes[0]
