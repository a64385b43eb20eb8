"""Estimators against autograd, through the oracle and on a local loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DETERMINISTIC, relative_error, seeded, served
from torch import nn

from zoracle.client import CGE, RGE, InvalidArgument, SparseCGE, root_shares, zo_grasp
from zoracle.protos.errors import NotFinite, NotPermitted


def autograd(net, x, y):
    net = copy.deepcopy(net).double()
    F.cross_entropy(net(x.double()), y).backward()
    return {name: weight.grad for name, weight in net.named_parameters()}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def grads(parameters):
    return {name: parameter.grad for name, parameter in dict(parameters).items()}


@pytest.mark.parametrize("central", [False, True])
def test_cge_gives_the_gradient_at_the_stated_cost(exact_model, net, batch, central):
    offset = exact_model.zero_offset()
    estimator = CGE(offset, mu=1e-5, central=central)
    loss = estimator.estimate(exact_model.objective(*batch))
    assert loss == pytest.approx(F.cross_entropy(net(batch[0]), batch[1]).item(), rel=1e-5)
    assert relative_error(flat(grads(offset)), flat(autograd(net, *batch))) < 1e-3
    assert exact_model.spent == 12 * estimator.passes == 12 * (len(flat(offset)) * (1 + central) + 1)


def test_the_gradient_is_taken_at_the_offset(exact_model, net, batch):
    offset, moved = exact_model.zero_offset(), copy.deepcopy(net)
    for name, parameter in offset.items():
        parameter.data = seeded(lambda parameter=parameter: 0.1 * torch.randn_like(parameter))
        moved.get_parameter(name).data += parameter.data
    CGE(offset, mu=1e-5).estimate(exact_model.objective(*batch))
    assert relative_error(flat(grads(offset)), flat(autograd(moved, *batch))) < 1e-3


def test_rge_is_unbiased(model, net, batch):
    offset, exact = model.zero_offset(), flat(autograd(net, *batch))
    RGE(offset, directions=4000, mu=1e-4).estimate(model.objective(*batch))
    # The variance of the estimate is (d − 1)/q times the gradient's squared norm.
    assert relative_error(flat(grads(offset)), exact) == pytest.approx((len(exact) / 4000) ** 0.5, rel=0.15)


def test_sparse_cge_probes_its_shares_and_redraws_them(exact_model, net, batch):
    offset, exact = exact_model.zero_offset(), autograd(net, *batch)
    estimator = SparseCGE(offset, shares={"3.bias": 1.0, "6.weight": 0.1, "0.bias": 0.0}, redraw_every=2, mu=1e-5)
    active = []
    for _ in range(3):
        estimator.estimate(exact_model.objective(*batch))
        found = grads(offset)
        assert {n: int(g.count_nonzero()) for n, g in found.items() if g.any()} == {"3.bias": 6, "6.weight": 24}
        active.append(found["6.weight"] != 0)
        assert relative_error(found["6.weight"], exact["6.weight"] * active[-1]) < 1e-3
    assert torch.equal(active[0], active[1]) and not torch.equal(active[1], active[2])


@pytest.mark.parametrize(
    "make",
    [
        lambda p: SparseCGE(p, shares=0.2, mu=0.05, seed=3),
        lambda p: RGE(p, directions=9, mu=0.05, central=True, seed=3),
        lambda p: RGE(p, directions=9, rank=2, scales={"3.weight": 0.5, "6.weight": 2.0}, mu=0.05),
    ],
)
def test_a_local_loss_gives_what_the_oracle_gives_and_is_left_as_it_was(exact_model, net, batch, make):
    local, offset = copy.deepcopy(net).double().to(memory_format=torch.channels_last), exact_model.zero_offset()
    make(local.named_parameters()).estimate(lambda: F.cross_entropy(local(batch[0].double()), batch[1]))
    make(offset).estimate(exact_model.objective(*batch))
    assert relative_error(flat(grads(offset)), flat(grads(local.named_parameters()))) < 1e-4
    assert all(torch.equal(a, b.double()) for a, b in zip(local.parameters(), net.parameters(), strict=True))


def test_any_optimiser_and_scheduler_follow_backpropagation(model, net, batch):
    offset, twin = model.zero_offset(), copy.deepcopy(net)
    estimator = CGE(offset, mu=1e-5)
    optimisers = [torch.optim.SGD(p, 0.2, 0.9, nesterov=True) for p in (offset.values(), twin.parameters())]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimiser, 2) for optimiser in optimisers]
    for _ in range(4):
        twin.zero_grad()
        F.cross_entropy(twin(batch[0]), batch[1]).backward()
        estimator.estimate(model.objective(*batch))
        for stepper in (*optimisers, *schedulers):
            stepper.step()
    learnt = flat(dict(twin.named_parameters())) - flat(dict(net.named_parameters()))
    assert relative_error(flat(offset).detach(), learnt.detach().double()) < 2e-2


def test_zo_grasp_keeps_what_the_exact_scores_keep():
    """On a quadratic whose Hessian is diagonal, the score θ·H·g is known."""
    curvatures = {"steep": 9.0, "middle": 3.0, "flat": 0.1}
    weights = {name: nn.Parameter(torch.linspace(0.2, 1, 8).double().view(2, 4)) for name in curvatures}
    weights["bias"] = nn.Parameter(torch.ones(3).double())
    before = copy.deepcopy(weights)

    def loss():
        return sum(curvatures[name] * weights[name].square().sum() / 2 for name in curvatures)

    scores = torch.stack([(curvatures[name] * weights[name]).square().flatten() for name in curvatures]).detach()
    exact = (scores >= scores.flatten().topk(12).values[-1]).double().mean(1).tolist()
    shares = zo_grasp(weights, loss, density=0.5, directions=1500, mu=1e-4)
    assert list(shares.values()) == pytest.approx([*exact, 1.0], abs=0.13)
    assert all(torch.equal(weights[name], before[name]) and weights[name].grad is None for name in weights)


def test_zo_grasp_with_shared_and_with_hidden_weights(net_file, net, model, batch):
    local = copy.deepcopy(net).double()
    expected = zo_grasp(
        local.named_parameters(),
        lambda: F.cross_entropy(local(batch[0].double()), batch[1]),
        density=0.3,
        directions=32,
    )
    with served(net_file, tunable="*", **DETERMINISTIC, share_weights=True) as open_model:
        weights = open_model.weights()
        shared = zo_grasp(
            open_model.zero_offset(), open_model.objective(*batch), density=0.3, weights=weights, directions=32
        )
        assert open_model.spent == 12 * 2 * 33
    assert shared == pytest.approx(expected, abs=0.03)

    with pytest.raises(NotPermitted):
        model.weights()
    hidden = zo_grasp(
        model.zero_offset(), model.objective(*batch), density=0.3, weights=model.description.scales, directions=32
    )
    assert hidden == pytest.approx(expected, abs=0.25)
    assert sum(hidden[n] * w.numel() for n, w in weights.items() if w.ndim > 1) == pytest.approx(round(0.3 * 492))


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=30), st.integers(1, 10**5))
def test_root_shares_hand_out_the_coordinates_asked_for(sizes, wanted):
    shares = root_shares({str(n): size for n, size in enumerate(sizes)}, wanted)
    counts = [round(share * size) for share, size in zip(shares.values(), sizes, strict=True)]
    assert all(1 <= count <= size for count, size in zip(counts, sizes, strict=True))
    assert min(wanted, sum(sizes)) - 1 <= sum(counts) <= wanted + len(sizes)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: SparseCGE(p, shares=1.5), "shares"),
        (lambda p: SparseCGE(p, shares={"nope": 0.5}), "nope"),
        (lambda p: CGE(p, mu=0), "mu"),
        (lambda p: RGE(p, directions=0), "directions"),
        (lambda p: RGE([]), "no parameters"),
    ],
)
def test_bad_settings_name_their_cause(make, cause):
    with pytest.raises(InvalidArgument, match=cause):
        make([torch.zeros(3)])


def test_a_loss_that_is_not_finite_leaves_no_gradient():
    weight = torch.zeros(2)
    with pytest.raises(NotFinite):
        CGE([weight]).estimate(lambda: weight.sum().log())
    assert weight.grad is None and not weight.any()
