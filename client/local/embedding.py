"""A map from rows to a few hundred numbers in which a linear model learns from few labels. It is fitted without any.

Features are projected on the directions that vary between rows, but not when an image is distorted. Beside them go a
row's coordinates on the graph of nearest neighbours (Belkin and Niyogi, 2003), along which labels spread.
"""

import torch
import torch.nn.functional as F
from torch import nn

from ...protos.errors import InvalidArgument
from .features import Patches, random_features
from .fitting import outputs
from .images import Images

_SAMPLE, _ANCHORS = 4000, 10_000
_DIRECTIONS, _COORDINATES, _NEIGHBOURS = 256, 100, 10
# Of the coordinates, beside features of norm 1.
_GRAPH_WEIGHT = 0.6


class Projection(nn.Module):
    mean: torch.Tensor
    directions: torch.Tensor

    def __init__(self, features: torch.Tensor, distorted: torch.Tensor | None) -> None:
        """`distorted` are the features of the same rows, each changed in a way that should not matter."""
        super().__init__()
        self.register_buffer("mean", features.mean(0))
        centred = features - self.mean
        axes = torch.svd_lowrank(centred, min(400, *centred.shape), 2)[2]
        if distorted is not None:
            variances, turn = _principal((distorted - features) @ axes)
            axes = axes @ turn * (variances + 0.3 * variances.mean() + 1e-20).rsqrt()
        variances, turn = _principal(centred @ axes)
        # Half way to white: faint directions count for more, but not for as much as strong ones.
        gains = (variances + 1e-4 * variances.mean() + 1e-20) ** -0.25
        self.register_buffer("directions", (axes @ turn * gains)[:, -_DIRECTIONS:].contiguous())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize((features - self.mean) @ self.directions)


class Neighbours(nn.Module):
    """Adds to a point the mean coordinates of its nearest anchors."""

    anchors: torch.Tensor
    coordinates: torch.Tensor

    def __init__(self, anchors: torch.Tensor) -> None:
        super().__init__()
        self._count = min(_NEIGHBOURS, max(1, round(len(anchors) ** 0.25)))
        self.register_buffer("anchors", anchors.T.contiguous())
        self.register_buffer("coordinates", _eigenmap(torch.cat([*map(self._nearest, anchors.split(500))])))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return torch.cat([points, _GRAPH_WEIGHT * F.normalize(self.coordinates[self._nearest(points)].mean(1))], 1)

    def _nearest(self, points: torch.Tensor) -> torch.Tensor:
        return (points @ self.anchors).topk(self._count).indices


@torch.no_grad()
def embedding(x: torch.Tensor, images: Images | None, trunk: nn.Module | None) -> tuple[nn.Module, torch.Tensor]:
    """The map that is fitted to the rows `x`, on top of a frozen `trunk` or of built-in features; and their points."""
    if trunk is None and not images and not x.is_floating_point():
        raise InvalidArgument("the rows are integers, such as tokens, which have no built-in features; give a trunk")
    base = nn.Sequential(trunk or (Patches(x, images) if images else random_features(x)), nn.Flatten())
    order = torch.randperm(len(x))
    sample, rest = order[:_SAMPLE], order[_SAMPLE:]
    try:
        features = outputs(base, x[sample])
    except Exception as error:
        raise InvalidArgument(f"the trunk fails on rows of shape {list(x.shape[1:])}: {error}") from error
    if not features.isfinite().all():
        raise InvalidArgument("the trunk gives a NaN or an infinity for the public rows")
    # A trained trunk has its own invariances, and may be slow.
    projection = Projection(features, outputs(base, images.distorted(x[sample])) if images and not trunk else None)
    points = projection(features)
    if len(rest):
        points = torch.cat([points, outputs(nn.Sequential(base, projection), x[rest])])
    neighbours = Neighbours(points[:_ANCHORS])
    return nn.Sequential(base, projection, neighbours), outputs(neighbours, points[order.argsort()])


def _principal(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Mean squares along the principal axes, the smallest first; and those axes."""
    variances, axes = torch.linalg.eigh(rows.T.double() @ rows.double() / len(rows))
    return variances.clamp(min=0).float(), axes.float()


def _eigenmap(nearest: torch.Tensor) -> torch.Tensor:
    """The slowest modes of a random walk on the graph whose edges are `nearest`, by subspace iteration."""
    from scipy import sparse

    count, each = nearest.shape
    ends = torch.arange(count).repeat_interleave(each).numpy(), nearest.flatten().numpy()
    edges = sparse.csr_array((torch.ones(count * each).numpy(), ends), (count, count))
    edges = edges + edges.T
    scale = torch.from_numpy(edges.sum(1)).rsqrt()[:, None]

    def step(vectors: torch.Tensor) -> torch.Tensor:
        return scale * torch.from_numpy(edges @ (scale * vectors).numpy())

    kept = max(1, min(_COORDINATES, count // 8))
    basis = torch.randn(count, min(count, kept + 20))
    for _ in range(6):
        for _ in range(8):
            basis = step(basis)
        basis = torch.linalg.qr(basis).Q
    speeds, turn = torch.linalg.eigh(basis.T @ step(basis))
    modes: torch.Tensor = (scale * basis @ turn * speeds**8)[:, -kept:]
    return modes - modes.mean(0)
