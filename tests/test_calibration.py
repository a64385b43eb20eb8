"""Calibration, crosses and `plan`, against autograd and closed forms."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import SIXTEEN_BITS, seeded, served, write_graph

from zoracle.bench.budgets import quadratics
from zoracle.bench.demos import digits
from zoracle.client import BudgetExhausted, CrossAdam, evaluate, plan, tune
from zoracle.client.estimating.calibration import calibrate, calibration_passes, local_gauge
from zoracle.client.estimating.crosses import Cross
from zoracle.client.methods.layout import rows_by_loss
from zoracle.client.tuning import Job
from zoracle.protos.errors import NoSignal

TRAIN, TEST = ((x.flatten(1), y) for x, y in digits())
WEIGHTS = seeded(lambda: {"a": torch.randn(64, 12) / 4, "b": torch.randn(12, 10), "t": torch.randn(8, 8) / 2})
# `t` meets each line of an image, so its gradient is a sum of eight outer products.
NETWORK = """g (float[N, 64] x) => (float[N, 10] y) {
    lines = Constant<value_ints = [-1, 8, 8]>() flat = Constant<value_ints = [-1, 64]>()
    tokens = Reshape(x, lines) mixed = MatMul(tokens, t) joined = Reshape(mixed, flat)
    h = MatMul(joined, a) r = %s(h) y = MatMul(r, b) }"""


def network(folder, activation):
    return write_graph(folder / "m.onnx", NETWORK % activation, WEIGHTS)


def loss_of(weights, x, y, activation):
    return F.cross_entropy(activation((x.view(-1, 8, 8) @ weights["t"]).flatten(1) @ weights["a"]) @ weights["b"], y)


def set_up(model, method, budget):
    setting, split = Job.of(model, TRAIN, method, "", None, 0, None).setting(budget)
    learner = method.learner(setting)
    learner.set_up(model, None)
    return learner, split


@pytest.mark.parametrize("settings", [{}, SIXTEEN_BITS])
def test_plan_finds_the_hessian_of_a_hidden_model(settings, tmp_path):
    """With eight rows to train on, every batch is the same, and autograd gives the very Hessian that is probed."""
    x, y = TRAIN[0][:8], TRAIN[1][:8]
    with served(network(tmp_path, "Tanh"), tunable="b", **settings) as model:
        quoted = []
        found = plan(model, (x, y), held_out=(x, y), budget=400_000, progress=quoted.append)
        assert found.spent == model.spent <= quoted[0].quote < 40_000
        scale = model.description.scales["b"]
    hessian = torch.autograd.functional.hessian(lambda b: loss_of(WEIGHTS | {"b": b}, x, y, torch.tanh), WEIGHTS["b"])
    values = torch.linalg.eigvalsh(hessian.reshape(120, 120) * scale**2)
    assert found.trace == pytest.approx(float(values.sum()), rel=0.1)
    assert found.top_eigenvalue == pytest.approx(float(values[-1]), rel=0.5)
    assert found.smooth and found.dimension == 120 and 1 < found.effective_dimension < 20


def test_plan_foretells_the_run_and_the_command_says_the_same(zoracle, exact_server, exact_model, tmp_path):
    x, y = digits()[0]
    np.savez(tmp_path / "d.npz", x=x.numpy(), y=y.numpy())
    found = plan(exact_model, (x, y), budget=4_000, method="mezo")
    tuned = tune(exact_model, (x, y), budget=4_000, method="mezo")
    assert (found.steps, found.evaluations) == (len(tuned.history) - 1, tuned.evaluations) and found.seconds > 0
    _, said, _ = zoracle(
        "plan", exact_server.address, "--data", tmp_path / "d.npz", "--budget", 4_000, "--method", "mezo", "--json"
    )
    assert json.loads(said)["trace"] == pytest.approx(found.trace, rel=1e-3)


def test_a_plan_that_cannot_be_paid_for_costs_nothing(tmp_path):
    with served(network(tmp_path, "Relu"), tunable="*", budget=1000) as model:
        with pytest.raises(BudgetExhausted, match="planning costs"):
            plan(model, TRAIN, budget=100_000)
        assert model.spent == 0


@pytest.mark.parametrize("noise", [1e-4, 1e-2])
def test_added_noise_is_measured_and_sets_mu(noise):
    problem = quadratics.Quadratic(100, 1, noise)
    found = calibrate(local_gauge(problem.parameters, problem), batches=128)
    assert not found.smooth and noise / 3 < found.noise < 3 * noise and problem.queries <= calibration_passes(128)
    assert found.trace == pytest.approx(problem.eigenvalues.sum(), rel=0.15)
    squares = problem.eigenvalues.sum() ** 2 + 2 * (problem.eigenvalues**2).sum()
    assert found.mu == pytest.approx((8 * noise**2 / squares) ** 0.25, rel=0.5)


def test_queries_do_not_grow_with_the_dimension():
    small, large = (quadratics.by_dimension(dimension, 10, 32, 0) for dimension in (100, 10_000))
    assert large["queries"] < 2 * small["queries"] and large["classical"] > 50 * large["queries"]


def test_a_flat_loss_is_named():
    with pytest.raises(NoSignal, match="flat"):
        calibrate(local_gauge({"x": torch.zeros(3)}, lambda: 1.0))


def test_the_default_learns_through_a_staircase_of_weights(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 10] y) { h = MatMul(x, w) y = Round(h) }"""
    with served(
        write_graph(tmp_path / "m.onnx", text, {"w": seeded(lambda: torch.randn(64, 10) / 4)}), tunable="*"
    ) as model:
        assert not set_up(model, CrossAdam(), 40_000)[0].calibration.smooth
        tuned = tune(model, TRAIN, budget=40_000, method=CrossAdam(rows=8, probes=30))
        assert evaluate(model.using(tuned.plugin), TEST).loss < 0.85 * evaluate(model, TEST).loss


@pytest.mark.parametrize("path", ["difference", "general"])
def test_crosses_give_a_dense_layers_whole_gradient_and_leave_other_matrices_alone(tmp_path, path):
    with served(network(tmp_path, "Tanh"), tunable="*", path=path) as model:
        learner, split = set_up(model, CrossAdam(rows=6, probes=500, pool=1), 100_000)
        spent, batch = model.spent, split.batch(0, learner.rows)
        learner.measure(model, learner.prepare(0), 0)
        assert model.spent - spent == learner.step_cost == 6 * (1 + 64 + (64 + 12 - 1) + (12 + 10 - 1))
    weights = {name: x.clone().requires_grad_() for name, x in WEIGHTS.items()}
    loss_of(weights, batch.inputs["x"], batch.targets, torch.tanh).backward()
    for name, weight in weights.items():
        assert F.cosine_similarity(learner.space.parameters[name].grad.flatten(), weight.grad.flatten(), 0) > 0.9


@given(st.integers(2, 30), st.integers(2, 30), st.integers(0, 1000), st.data())
def test_a_cross_spans_its_block(height, width, seed, data):
    random, probes = np.random.default_rng(seed), data.draw(st.integers(3, height + width - 1))
    left, right = (
        torch.from_numpy(random.uniform(1, 2, (3, n)) * random.choice([-1, 1], (3, n))) for n in (height, width)
    )
    gradients, weights = left[:, :, None] * right[:, None], torch.tensor([0.2, 0.3, 0.5]).double()
    cross = Cross.draw((torch.ones(height), torch.ones(width)), probes, random)
    assert len(cross.indices.unique()) == probes
    expected = torch.einsum("r,rij->ij", weights, gradients)[cross.rows][:, cross.columns]
    torch.testing.assert_close(cross.block(gradients.flatten(1).T[cross.indices], weights), expected)


def test_a_pivot_of_zero_or_of_rounding_does_no_harm():
    cross, slopes = Cross(torch.arange(3), torch.arange(3), 3), torch.ones(5, 2)
    slopes[0] = torch.tensor([0, 1e-9])
    assert cross.block(slopes, torch.ones(2).double()).abs().max() < 5


@given(st.lists(st.floats(0, 50), min_size=4, max_size=16), st.integers(1, 4))
def test_rows_drawn_by_their_loss_give_an_unbiased_mean(losses, count):
    values = torch.arange(1.0, len(losses) + 1).double()
    draws = [rows_by_loss(torch.tensor(losses), count, start) for start in np.arange(0.5, 200) / 200]
    assert math.fsum(float(values[rows] @ weights) for rows, weights in draws) / 200 == pytest.approx(
        values.mean(), rel=0.25
    )


def test_a_run_without_a_budget_keeps_to_its_quote_though_noise_doubles_its_probes(tmp_path):
    text = "g (float[N, 64] x) => (float[N, 10] y) { r = Round(a) h = MatMul(x, r) y = MatMul(h, b) }"
    quotes = []

    def stop(now):
        quotes.append(now.quote)
        if now.done:
            raise KeyboardInterrupt

    with served(
        write_graph(tmp_path / "m.onnx", text, {"a": 4 * WEIGHTS["a"], "b": WEIGHTS["b"] / 9}), tunable="a"
    ) as model:
        tuned = tune(model, TRAIN, method=CrossAdam(rows=8, probes=20), progress=stop)
    assert tuned.plan.step_cost > 8 * 2 * 20 and tuned.plan.evaluations <= quotes[0]
