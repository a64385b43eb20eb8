"""Which rows to ask about. Each way takes the present beliefs [rows, classes], and a point for each row."""

from collections.abc import Callable

import torch

from ...protos.errors import InvalidArgument

Selection = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]

# Greedy ways compare each choice with every candidate, so they look at a sample of a large pool.
_CANDIDATES = 20_000


def random(beliefs: torch.Tensor, points: torch.Tensor, count: int) -> torch.Tensor:
    return torch.randperm(len(beliefs))[:count]


def margin(beliefs: torch.Tensor, points: torch.Tensor, count: int) -> torch.Tensor:
    """The rows whose two likeliest classes are closest."""
    return _doubt(beliefs).topk(count).indices


def k_center(beliefs: torch.Tensor, points: torch.Tensor, count: int) -> torch.Tensor:
    """RONA's greedy cover: next, the row that is furthest from all chosen ones, by the KL divergence of beliefs."""
    among = torch.randperm(len(beliefs))[: max(_CANDIDATES, count)]
    p = beliefs[among].clamp(min=1e-9)
    logs = p.log()
    own = (p * logs).sum(1)
    return among[_furthest_first(lambda row: own - p @ logs[row], len(p), count)]


def diverse(beliefs: torch.Tensor, points: torch.Tensor, count: int) -> torch.Tensor:
    """Doubtful rows that are unlike each other: of the most doubtful, next the largest doubt × distance."""
    doubt, among = _doubt(beliefs).topk(min(len(beliefs), max(count, min(4 * count, _CANDIDATES))))
    near = points[among]
    squares = near.square().sum(1)
    return among[_furthest_first(lambda row: doubt * (squares - 2 * near @ near[row] + squares[row]), len(near), count)]


SELECTIONS: dict[str, Selection] = {"diverse": diverse, "margin": margin, "k-center": k_center, "random": random}


def require_selection(name: str) -> None:
    if name not in SELECTIONS:
        raise InvalidArgument(f"there is no selection {name!r}; there are {', '.join(SELECTIONS)}")


def selected(
    name: str, beliefs: torch.Tensor, points: torch.Tensor, open_rows: torch.Tensor, count: int
) -> torch.Tensor:
    """`count` different rows, of those that the mask `open_rows` marks."""
    rows = open_rows.nonzero()[:, 0]
    return rows if count >= len(rows) else rows[SELECTIONS[name](beliefs[rows], points[rows], count)]


def _doubt(beliefs: torch.Tensor) -> torch.Tensor:
    best = beliefs.topk(2).values
    return 1 - best[:, 0] + best[:, 1]


def _furthest_first(distances: Callable[[int], torch.Tensor], rows: int, count: int) -> torch.Tensor:
    chosen, nearest = [0], torch.full((rows,), torch.inf)
    while len(chosen) < count:
        nearest = torch.minimum(nearest, distances(chosen[-1]))
        nearest[chosen[-1]] = -torch.inf
        chosen.append(int(nearest.argmax()))
    return torch.tensor(chosen)
