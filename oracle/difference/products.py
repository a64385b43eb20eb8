"""The rules for convolutions, MatMul and Gather, where most time goes, with short cuts for pinned changes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from .change import Change, Site, pick, widened
from .windows import convolve, windows

Tensor = torch.Tensor
FOLDING_DEVICES = ("cuda",)


def product(
    left: Callable[[Site, Change, Tensor], Change], right: Callable[[Site, Tensor, Change], Change], either: bool
) -> Callable[[Site], Change]:
    """f(a, b) linear in each: D = f(D_a, b) + f(a + μ·D_a, D_b), which holds the term in μ·D_a·D_b."""

    def rule(site: Site) -> Change:
        (a, b), (d_a, d_b) = site.x, site.changes
        if d_b is None:
            return left(site, site.change, b)
        if d_a is None:
            return right(site, a, d_b)

        def probed(x: Tensor, change: Change) -> Tensor:
            return torch.addcmul(x, site.widened(change, x.shape), site.mu)

        # The smaller operand takes that term, unless it is a weight, with which a stack shares one product.
        if either and b.ndim > 2 and b.numel() < a.numel():
            terms = left(site, d_a, probed(b, d_b)), right(site, a, d_b)
        else:
            terms = left(site, d_a, b), right(site, probed(a, d_a), d_b)
        return Change(site.widened(terms[0], site.shape).add_(site.widened(terms[1], site.shape)))

    return rule


def _carried(site: Site, change: Change, like: Tensor) -> Tensor:
    return widened(change, like.shape, site.where).to(site.carry)


def conv_of_moved_input(site: Site, change: Change, weight: Tensor) -> Change:
    x, groups = site.x[0], site.attrs.get("group", 1)
    depthwise = groups == x.shape[1] == len(weight)
    if [axis for axis, _ in change.pins] == [1 - x.ndim] and (groups == 1 or depthwise):
        # One input channel moves: a small matrix product over the kernel's taps.
        taps = windows(x.shape[2:], weight.shape[2:], site.attrs).taps(change.d[:, 0].to(site.carry))
        kernel = pick(weight, 0 if depthwise else 1, site.where[change.pins[0][1]]).flatten(1).to(site.carry)
        y = (torch.stack(taps).flatten(1).T @ kernel.T).view(*taps[0].shape, -1).movedim(-1, 1)
        return Change(y, change.pins if depthwise else ())
    d, weight = _carried(site, change, x), site.carried(weight)
    if d.device.type in FOLDING_DEVICES and can_fold(x, weight, **site.attrs):
        return Change(folded_convolve(d, weight))
    return Change(convolve(d, weight, **site.attrs))


def conv_of_moved_weight(site: Site, x: Tensor, change: Change) -> Change:
    weight = site.x[1]
    if change.d.numel() > 1 or not change.pins:
        return Change(convolve(site.carried(x), _carried(site, change, weight), **site.attrs))
    # One weight moves one output channel, by a shifted copy of one input channel.
    pins, zero = dict(change.pins), torch.zeros(1, dtype=torch.int64, device=x.device)
    out, into, *taps = (site.where[pins[axis]] if axis in pins else zero for axis in range(-weight.ndim, 0))
    geometry = windows(x.shape[2:], weight.shape[2:], site.attrs)
    y = geometry.padded(pick(x, 1, out // (len(weight) // site.attrs.get("group", 1)) * weight.shape[1] + into))
    for axis, tap in enumerate(taps):
        places = torch.arange(geometry.counts[axis], device=x.device) * geometry.strides[axis]
        y = pick(y, 2 + axis, places + tap * geometry.dilations[axis])
    return Change(y * change.d, ((1 - x.ndim, pins[-weight.ndim]),) if -weight.ndim in pins else ())


def can_fold(x: Tensor, weight: Tensor, **attrs: object) -> bool:
    """Whether this is a plain 3×3 convolution with so few channels that cuDNN is slow on it."""
    if x.ndim != 4 or x.shape[-1] % 2 or max(weight.shape[:2]) > 16 or attrs.get("group", 1) != 1:
        return False
    return windows(x.shape[2:], weight.shape[2:], attrs)[:5] == ((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))


def folded_convolve(x: Tensor, weight: Tensor) -> Tensor:
    """The same result from twice the channels at half the width: each pair of pixels counts as one."""
    rows, channels, height, width = x.shape
    # Over the six pixels of three pairs, a pair's first pixel reads 1 to 3, and its second 2 to 4.
    wide = torch.stack([F.pad(weight, (1, 2)), F.pad(weight, (2, 1))]).unflatten(-1, (3, 2))
    folded = wide.permute(0, 1, 5, 2, 3, 4).reshape(2 * len(weight), 2 * channels, 3, 3)
    pairs = x.movedim(1, -1).reshape(rows, height, width // 2, 2 * channels).movedim(-1, 1)
    y = convolve(pairs, folded, pads=(1, 1, 1, 1))
    return y.movedim(1, -1).reshape(rows, height, width, len(weight)).movedim(-1, 1)


def _matmul(site: Site, change: Change, other: Tensor, *, moved: int) -> Change:
    """`moved` is the operand that moves. A pin on its summed axis leaves one term; one on the other stays."""
    like, pins = site.x[moved], dict(change.pins)
    summed, kept = (-2, -1) if moved else (-1, -2)
    if summed in pins and min(like.ndim, other.ndim) > 1:
        stays = ((kept, pins[kept]),) if kept in pins else ()
        d = site.widened(change, like.shape, ((summed, pins[summed]), *stays))
        return Change(d * pick(other, kept, site.where[pins[summed]]), stays)
    d, other = _carried(site, change, like), site.carried(other)
    return Change(other @ d if moved else d @ other)


def gather(site: Site) -> Change:
    """Linear in the table. One entry of an embedding moves one column, in the places that look its row up."""
    (table, indices), pins = site.x, dict(site.change.pins)
    if site.attrs.get("axis", 0) == 0 and table.ndim == 2 and len(pins) == 2:
        looked_up = indices % len(table) == site.where[pins[-2]][0]
        return Change(looked_up[..., None] * site.change.d[0], ((-1, pins[-1]),))
    return Change(site.f(site.widened(site.change, table.shape), indices))


conv = product(conv_of_moved_input, conv_of_moved_weight, either=False)
transposed_conv = product(
    lambda site, d, weight: Change(site.f(_carried(site, d, site.x[0]), site.carried(weight))),
    lambda site, x, d: Change(site.f(site.carried(x), _carried(site, d, site.x[1]))),
    either=False,
)
matmul = product(
    lambda site, d, b: _matmul(site, d, b, moved=0), lambda site, a, d: _matmul(site, d, a, moved=1), either=True
)
