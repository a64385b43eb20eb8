"""`tune` through a real server: what it learns, what it spends, and stopping and resuming."""

import copy
import os
import re
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DETERMINISTIC, SIXTEEN_BITS, seeded, served, stock_outputs, write_graph
from torch import nn

from zoracle.bench.budgets.masks import Grasped, thinly
from zoracle.bench.budgets.peers import Pycma
from zoracle.bench.demos import digits
from zoracle.client import (
    RGE,
    AskTell,
    BudgetExhausted,
    CrossAdam,
    DeepZero,
    FrontEndMethod,
    InvalidArgument,
    MeZO,
    Plugin,
    Recipe,
    SparseAdam,
    connect,
    evaluate,
    tune,
)
from zoracle.client.backends.transport import OracleBackend
from zoracle.client.methods.augmenting import crop_and_flip
from zoracle.core.checkpoint import Checkpoint
from zoracle.core.losses import LOSSES
from zoracle.defense import defend
from zoracle.oracle import apply, serve
from zoracle.protos.errors import BadFile, EmptyBatch, NotFinite, VersionMismatch

TRAIN, TEST = (((x.flatten(1), y)) for x, y in digits())
METHODS = {
    "cross-adam": (CrossAdam(rows=8, probes=70), 14_000),
    "recipe": (Recipe(partial(RGE, directions=8), partial(torch.optim.SGD, momentum=0.9)), 4_000),
    "ask-tell": (AskTell(Pycma, rows=8), 3_000),
    "recomputed": (Grasped(thinly, rows=4, keep="recomputed"), 6_000),
    "sparse-adam": (SparseAdam(probes=40), 20_000),
    "deepzero": (DeepZero(rows=16, grasp_directions=4), 30_000),
    "mezo": (MeZO(), 3_000),
    "low-rank": (MeZO(rank=2), 3_000),
    "front-end": (FrontEndMethod(rows=4), 14_000),
}


def linear_file(path, weight, bias):
    return write_graph(
        path, "g (float[N, 64] x) => (float[N, 10] y) { y = Gemm<transB = 1>(x, w, b) }", {"w": weight, "b": bias}
    )


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    weight, bias = seeded(lambda: (torch.randn(10, 64) / 8, torch.randn(10) / 8))
    return linear_file(tmp_path_factory.mktemp("tune") / "fresh.onnx", weight, bias)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    layer = seeded(lambda: nn.Linear(64, 10))
    optimiser = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(100):
        optimiser.zero_grad()
        F.cross_entropy(layer(TRAIN[0][:900]), TRAIN[1][:900]).backward()
        optimiser.step()
    return linear_file(tmp_path_factory.mktemp("tune") / "trained.onnx", layer.weight.detach(), layer.bias.detach())


def course(tuned):
    """All of a run but its timings."""
    return [(p.step, p.evaluations, p.loss, p.held_out_loss, p.held_out_accuracy) for p in tuned.history]


def assert_same_run(found, expected):
    assert found.status == "finished"
    ours, theirs = np.array(course(found), float), np.array(course(expected), float)
    np.testing.assert_array_equal(ours[:, :2], theirs[:, :2])
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    torch.testing.assert_close(dict(found.plugin.offset), dict(expected.plugin.offset), atol=1e-4, rtol=1e-3)


def stop_at(step, how):
    def progress(now):
        if now.done == step:
            how()

    return progress


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    signal.pthread_sigmask(signal.SIG_BLOCK, [])  # runs the handler now


@pytest.mark.parametrize(
    ("method", "budget", "accuracy", "settings"),
    [
        ("auto", 100_000, 0.8, {}),
        ("auto", 100_000, 0.8, SIXTEEN_BITS),
        (DeepZero(rows=32), 600_000, 0.65, SIXTEEN_BITS),
        ("mezo", 40_000, 0.6, SIXTEEN_BITS),
        ("low-rank", 30_000, 0.3, {}),
    ],
)
def test_it_learns_within_its_quote_and_bakes_in_to_the_same_score(fresh, method, budget, accuracy, settings, tmp_path):
    reports = []
    with serve(fresh, tunable="*", **settings) as server, connect(server.address) as model:
        tuned = tune(
            model, TRAIN, budget=budget, method=method, progress=lambda now: reports.append((now, server.spent))
        )
        (first, spent_by_then), spent = reports[0], server.spent
        score = evaluate(model.using(tuned.plugin), TEST)
    assert spent_by_then == 0
    assert 0.9 * budget < spent == tuned.evaluations <= first.quote <= budget
    assert score.accuracy > accuracy
    assert tuned.best.held_out_loss == min(p.held_out_loss for p in tuned.history if p.held_out_loss is not None)

    tuned.plugin.save(tmp_path / "plugin")
    apply(fresh, Plugin.load(tmp_path / "plugin"), tmp_path / "baked.onnx")
    logits = torch.from_numpy(stock_outputs(tmp_path / "baked.onnx", TEST[0])[0])
    assert float(F.cross_entropy(logits, TEST[1])) == pytest.approx(score.loss, rel=1e-4)
    if method == "low-rank":
        assert torch.linalg.matrix_rank(tuned.plugin.offset["w"], rtol=1e-4) == 4


def test_the_default_needs_no_retuning_for_data_in_other_units(tmp_path):
    weight, bias = seeded(lambda: (torch.randn(10, 64) / 8, torch.randn(10) / 8))
    with served(linear_file(tmp_path / "m.onnx", weight / 1e5, bias), tunable="*") as model:
        tuned = tune(model, (TRAIN[0] * 1e5, TRAIN[1]), budget=100_000)
    assert tuned.best.held_out_accuracy > 0.8


def test_the_published_recipe_is_sgd_on_the_weights_themselves(fresh):
    """With every coordinate active and every row in the batch, it must follow backpropagation."""
    x, y = TRAIN[0][:20], TRAIN[1][:20]
    method = DeepZero(sparsity=0, epochs=50, mu=1e-5, weight_decay=0.05, grasp_directions=1)
    with served(fresh, tunable="*", **DETERMINISTIC, share_weights=True) as model:
        tuned, weights = tune(model, (x, y), method=method, held_out=(x, y)), model.weights()
    twin = {name: nn.Parameter(weight.clone()) for name, weight in weights.items()}
    optimiser = torch.optim.SGD(twin.values(), 0.1, 0.9, weight_decay=0.05)
    rates = [*(0.1 * n / 3 for n in (1, 2, 3)), *(0.05 * (1 + np.cos(np.pi * n / 47)) for n in range(47))]
    for rate, point in zip(rates, tuned.history[1:], strict=True):
        optimiser.zero_grad()
        optimiser.param_groups[0]["lr"] = rate
        loss = F.cross_entropy(F.linear(x, twin["w"], twin["b"]), y)
        assert point.loss == pytest.approx(loss.item(), rel=1e-3)
        loss.backward()
        optimiser.step()


@pytest.mark.parametrize("layout", ["chw", "hwc"])
def test_crops_and_flips_are_shifted_copies(layout):
    image = torch.arange(1.0, 3 * 8 * 16 + 1).view(3, 8, 16)
    order = [("chw").index(axis) for axis in layout]
    found = crop_and_flip(image.permute(order).expand(300, -1, -1, -1), layout, np.random.default_rng(0))
    shifts = [F.pad(image, (2, 2, 1, 1))[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    possible = {x.permute(order).numpy().tobytes() for shifted in shifts for x in (shifted, shifted.flip(2))}
    assert {x.numpy().tobytes() for x in found} == possible


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2, 3))])
def test_200_rows_never_buy_a_worse_model(trained, seed):
    rows = slice(900 + 100 * seed, 1100 + 100 * seed)
    with served(trained, tunable="*") as model:
        tuned = tune(model, (TRAIN[0][rows], TRAIN[1][rows]), budget=100_000, seed=seed)
        assert evaluate(model.using(tuned.plugin), TEST).accuracy >= evaluate(model, TEST).accuracy


def test_a_ruinous_step_size_keeps_the_zero_offset(trained):
    with served(trained, tunable="*") as model:
        tuned = tune(model, TRAIN, budget=30_000, method=SparseAdam(rate=30))
    assert min(p.held_out_accuracy for p in tuned.history if p.held_out_accuracy is not None) < 0.8
    assert tuned.best == tuned.before and not tuned.plugin.offset


@pytest.mark.parametrize(
    ("method", "budget"), [(CrossAdam(rate=50, rows=8, probes=70), 20_000), (MeZO(rate=30, directions=16), 20_000)]
)
def test_a_run_that_diverges_goes_back_slows_down_and_learns(fresh, method, budget):
    with served(fresh, tunable="*", **DETERMINISTIC) as model:
        whole = tune(model, TRAIN, budget=budget, method=method)
        assert whole.status == "finished" and whole.retreats and whole.evaluations == model.spent <= budget
        assert evaluate(model.using(whole.plugin), TEST).loss < 0.9 * evaluate(model, TEST).loss
        half = tune(model, TRAIN, budget=budget, method=method, progress=stop_at(whole.plan.steps // 2, ctrl_c))
        assert half.retreats
        assert_same_run(tune(model, TRAIN, budget=budget, method=method, resume=half), whole)


def test_a_divergence_met_while_scoring_is_survived(fresh, monkeypatch):
    ask = OracleBackend.ask

    def overflowing(self, query, request_id):
        if "check " in request_id and not failed:
            failed.append(request_id)
            raise NotFinite("overflow")  # as the oracle refuses an offset, at no charge
        return ask(self, query, request_id)

    failed = []
    monkeypatch.setattr(OracleBackend, "ask", overflowing)
    with served(fresh, tunable="*") as model:
        tuned = tune(model, TRAIN, budget=30_000)
        assert (tuned.status, tuned.retreats, tuned.evaluations) == ("finished", 1, model.spent)
    assert tuned.best.step > 10


def test_a_run_that_overflows_stops_and_says_so(trained):
    with served(trained, tunable="*") as model, pytest.warns(UserWarning, match="diverged"):
        tuned = tune(
            model, TRAIN, budget=100_000, method=DeepZero(rows=8, rate=1e9, weight_decay=1, grasp_directions=1)
        )
    assert tuned.status == "diverged" and tuned.evaluations == model.spent and not tuned.plugin.offset


@pytest.mark.parametrize("name", METHODS)
def test_ctrl_c_between_steps_and_within_one_changes_nothing(fresh, name, tmp_path, monkeypatch):
    method, budget = METHODS[name]
    arguments = {"data": TRAIN, "budget": budget, "method": method, "checkpoint": tmp_path / "run"}
    with served(fresh, tunable="*", **DETERMINISTIC) as model:
        whole = tune(model, **arguments | {"checkpoint": None})

    ask = OracleBackend.ask

    def answered_but_lost(self, query, request_id):
        answer = ask(self, query, request_id)
        if "step 6/" in request_id and (query.probes is not None or name == "ask-tell"):
            ctrl_c()
        return answer

    with serve(fresh, tunable="*", **DETERMINISTIC) as server:
        with connect(server.address) as model:
            first = tune(model, **arguments, progress=stop_at(3, ctrl_c))
        with connect(server.address) as model, monkeypatch.context() as patch:
            patch.setattr(OracleBackend, "ask", answered_but_lost)
            second = tune(model, **arguments)
        with connect(server.address) as model:
            resumed = tune(model, **arguments)
        assert [(run.status, run.history[-1].step) for run in (first, second)] == [
            ("interrupted", 3),
            ("interrupted", 6),
        ]
        assert_same_run(resumed, whole)
        assert server.spent == resumed.evaluations == whole.evaluations


@pytest.mark.parametrize("name", ["cross-adam", "mezo"])
def test_a_lost_server_and_then_a_spent_budget_change_nothing(fresh, name, monkeypatch):
    method, budget = METHODS[name]
    with served(fresh, tunable="*", **DETERMINISTIC) as model:
        whole = tune(model, TRAIN, budget=budget, method=method)
    with (
        serve(fresh, tunable="*", **DETERMINISTIC) as one,
        connect(one.address, patience=0) as model,
        pytest.warns(match="server lost"),
    ):
        run = tune(model, TRAIN, budget=budget, method=method, progress=stop_at(5, one.stop))
    with served(fresh, tunable="*", **DETERMINISTIC, budget=budget // 3) as model, pytest.warns(match="out of budget"):
        run = tune(model, TRAIN, budget=budget, method=method, resume=run)
        assert run.status == "out of budget" and 5 < run.history[-1].step < whole.plan.steps
    with served(fresh, tunable="*", **DETERMINISTIC) as model:
        assert_same_run(tune(model, TRAIN, budget=budget, method=method, resume=run), whole)


def test_a_finished_run_costs_nothing_again_and_a_larger_budget_extends_it(fresh, tmp_path):
    with served(fresh, tunable="*") as model:
        short = tune(model, TRAIN, budget=20_000, checkpoint=tmp_path / "run")
        assert_same_run(tune(model, TRAIN, checkpoint=tmp_path / "run"), short)
        assert model.spent == short.evaluations
        longer = tune(model, TRAIN, budget=60_000, checkpoint=tmp_path / "run")
        assert 55_000 < model.spent == longer.evaluations <= 60_000
    assert course(longer)[: len(short.history)] == course(short)
    assert longer.best.held_out_loss < short.best.held_out_loss


def test_a_checkpoint_is_refused_by_another_run_and_left_whole(fresh, trained, tmp_path):
    path = tmp_path / "run"
    with served(fresh, tunable="*") as model:
        tune(model, TRAIN, budget=10_000, checkpoint=path)
        saved = path.read_bytes()
        for change, cause in (({"data": TEST}, "data"), ({"seed": 1}, "seed"), ({"method": "mezo"}, "method")):
            with pytest.raises(BadFile, match=cause):
                tune(model, **{"data": TRAIN, "budget": 10_000, "checkpoint": path} | change)
    with served(trained, tunable="*") as model, pytest.raises(VersionMismatch):
        tune(model, TRAIN, budget=10_000, checkpoint=path)
    assert path.read_bytes() == saved
    with pytest.raises(BadFile, match="checkpoint, not a zoracle plugin"):
        Plugin.load(path)
    path.write_bytes(saved[:-9])
    with pytest.raises(BadFile, match="cannot read"):
        Checkpoint.at(path)


def test_methods_that_differ_only_in_a_lambda_do_not_resume_each_other(fresh):
    def recipe(directions):
        return Recipe(lambda *given, **more: RGE(*given, directions=directions, **more))

    with served(fresh, tunable="*") as model:
        first = tune(model, TRAIN, budget=1000, method=recipe(2))
        assert tune(model, TRAIN, method=recipe(2), resume=first).evaluations == model.spent
        for other in (recipe(3), Recipe(lambda *given, **more: RGE(*given, directions=2, central=True, **more))):
            with pytest.raises(BadFile, match="method"):
                tune(model, TRAIN, method=other, resume=first)


def test_tuning_on_top_of_a_plugin_gives_one_plugin_that_does_both(fresh):
    with served(fresh, tunable="*") as model:
        first = tune(model, TRAIN, budget=30_000, method="sparse-adam")
        for method in ("auto", "mezo"):
            second = tune(model.using(first.plugin), TRAIN, budget=20_000, method=method, held_out=TEST)
            assert second.before.held_out_loss == pytest.approx(evaluate(model.using(first.plugin), TEST).loss)
            assert second.best.held_out_loss == pytest.approx(evaluate(model.using(second.plugin), TEST).loss, rel=1e-4)
            assert second.best.step > 0, method


def test_without_a_budget_it_plans_for_what_the_oracle_has_left(fresh):
    with served(fresh, tunable="*", budget=25_000) as model:
        tuned = tune(model, TRAIN)
        assert tuned.status == "finished" and model.remaining < 2_500


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"budget": 30}, BudgetExhausted, "too few"),
        ({"method": "magic"}, InvalidArgument, "deepzero"),
        ({"loss": "hinge"}, InvalidArgument, "hinge"),
        ({"data": (TRAIN[0][:5], TRAIN[1][:5])}, EmptyBatch, "5 rows"),
        ({"data": TRAIN[0]}, InvalidArgument, "no targets"),
        ({"data": (TRAIN[0], TRAIN[1] + 1)}, InvalidArgument, "10"),
        ({"checkpoint": "/no/such/folder/run"}, BadFile, "cannot write"),
        ({"method": SparseAdam(rows=0, probes=-1)}, InvalidArgument, "rows"),
    ],
)
def test_bad_arguments_name_their_cause_and_cost_nothing(fresh, change, error, cause):
    with served(fresh, tunable="*") as model:
        with pytest.raises(error, match=cause):
            tune(model, **{"data": TRAIN, "budget": 10_000} | change)
        assert model.spent == 0


def test_the_result_draws_itself(fresh):
    with served(fresh, tunable="*") as model:
        tuned = tune(model, copy.deepcopy(TRAIN), budget=10_000)
    assert tuned._repr_png_().startswith(b"\x89PNG")
    assert tuned.plot().axes[1].lines[0].get_ydata()[-1] == tuned.history[-1].held_out_accuracy


def test_the_plugin_includes_an_offset_that_the_run_started_from(fresh):
    with served(fresh, tunable="*") as model:
        start = model.at(tune(model, TRAIN, budget=3e4).plugin.offset)
        tuned = tune(start, TRAIN, budget=np.int64(20_000), seed=np.int64(1), held_out=TEST)
        assert evaluate(model.using(tuned.plugin), TEST).loss == pytest.approx(tuned.best.held_out_loss, rel=1e-4)


def test_the_default_keeps_to_the_owners_limits(fresh):
    with served(fresh, tunable="*", queries=["losses"], limits={"offset": 0.01, "weight_probe": 1e-3}) as model:
        tuned = tune(model, TRAIN, budget=60_000)
    assert tuned.status == "finished" and tuned.best.held_out_accuracy is None
    assert float(tuned.plugin.offset["w"].abs().max()) == pytest.approx(0.01, rel=1e-4)


def test_a_refusal_half_way_keeps_the_work(fresh):
    with served(fresh, tunable="*", limits={"offset": 0.3}) as model, pytest.warns(match="failed"):
        tuned = tune(model, TRAIN, budget=40_000, method="mezo")
    assert tuned.status == "failed" and "limit" in tuned.reason and tuned.history[-1].step > 0


def test_a_front_end_keeps_to_the_budget_where_rows_affect_one_another(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 10] y) { a = Constant<value_ints = [0]>()
        m = ReduceMean(x, a) c = Sub(x, m) y = MatMul(c, w) }"""
    with served(write_graph(tmp_path / "m.onnx", text, {"w": seeded(lambda: torch.randn(64, 10))})) as model:
        tuned = tune(model, TRAIN, budget=20_000)
        assert model.spent == tuned.evaluations <= 20_000 and tuned.history[-1].held_out_loss is not None


def test_the_architecture_pages_loss_and_estimator_work_together(fresh):
    page, defined = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(), {}
    with mock.patch.dict(LOSSES):
        for title in ("A loss", "An estimator"):
            exec(re.search(rf"### {title}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], defined)
        with served(fresh, tunable="*") as model:
            errors = torch.from_numpy(stock_outputs(fresh, TEST[0])[0]).softmax(1) - F.one_hot(TEST[1])
            torch.testing.assert_close(model.loss(*TEST, loss="brier"), errors.square().sum(1))
            tuned = tune(model, TRAIN, budget=100_000, method=defined["method"], loss="brier")
    assert tuned.status == "finished" and tuned.best.held_out_accuracy > tuned.before.held_out_accuracy + 0.2


def test_a_held_out_table_with_its_columns_in_another_order_is_refused(fresh, tmp_path):
    for name, order in (("train", range(64)), ("held", reversed(range(64)))):
        header, table = ",".join([*(f"p{n}" for n in order), "label"]), np.column_stack([TEST[0][:40], TEST[1][:40]])
        np.savetxt(tmp_path / f"{name}.csv", table, "%g", ",", header=header, comments="")
    with served(fresh, tunable="*") as model:
        for job in (tune, partial(defend, sigma=0.2)):
            with pytest.raises(InvalidArgument, match=r"held\.csv has the features 'p63'"):
                job(model, tmp_path / "train.csv", held_out=tmp_path / "held.csv")
        assert model.spent == 0
