"""`zoracle bench budgets` and `zoracle bench scratch`."""

import csv
import json
import math
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from support import DETERMINISTIC, seeded, served, write_graph

from zoracle.bench import scratch
from zoracle.bench.budgets import METHODS, Results, benchmark, own_task, write_report
from zoracle.bench.budgets.harness import search
from zoracle.bench.budgets.peers import Torchzero
from zoracle.bench.budgets.results import Mark, Outcome
from zoracle.bench.budgets.summary import summarised
from zoracle.bench.demos import digits
from zoracle.bench.simulated import simulated
from zoracle.client import RGE, BudgetExhausted, Recipe, connect
from zoracle.client.methods.ask_tell import Problem
from zoracle.oracle import serve
from zoracle.protos.errors import BadFile

X, Y = (part[:200] for part in digits()[0])
DATA = X.flatten(1)[:, 20:36], Y
SLOW = Recipe(partial(RGE, directions=15), rate=0.1)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    text = "g (float[N, 16] x) => (float[N, 10] y) { y = MatMul(x, w) }"
    return write_graph(tmp_path_factory.mktemp("bench") / "m.onnx", text, {"w": seeded(lambda: torch.randn(16, 10))})


def test_every_method_learns_and_is_charged_by_the_ledger(linear, tmp_path):
    results = Results.open(tmp_path)
    with serve(linear, tunable="*") as server, connect(server.address) as model:
        task = own_task(model, DATA, [3000])
        for name, entry in METHODS.items():
            spent, sent = server.spent, model.backend.meter.bytes_sent
            benchmark(task, results, {name: entry}, seeds=1, trials=0)
            run = results.runs[-1]
            assert (run.method, run.status) == (name, "finished") and 2000 < run.evaluations <= 3000
            assert run.scoring == len(run.curve) * len(task.test) and run.curve[-1].evaluations == run.evaluations
            assert 0 < run.bytes_sent < model.backend.meter.bytes_sent - sent
            assert name == "default" or server.spent - spent == run.evaluations + run.scoring
            assert name == "nevergrad" or run.final_loss < run.curve[0].loss, name


def test_a_stopped_benchmark_goes_on_and_pays_nothing_twice(linear, tmp_path):
    def run(folder, stop_after=math.inf):
        def progress(now):
            if model.spent > stop_after:
                raise KeyboardInterrupt

        results = Results.open(tmp_path / folder)
        benchmark(own_task(model, DATA, [1500]), results, {"mine": SLOW}, seeds=2, trials=2, progress=progress)
        return [(run.purpose, run.knobs, run.evaluations, run.final_loss) for run in results.runs]

    with served(linear, tunable="*", **DETERMINISTIC) as model:
        whole, cost = run("whole"), model.spent
    with served(linear, tunable="*", **DETERMINISTIC) as model:
        with pytest.raises(KeyboardInterrupt):
            run("stopped", cost - 600)
        assert run("stopped") == run("stopped") == whole and model.spent == cost
        assert [purpose for purpose, *_ in whole] == ["trial", "trial", "scored", "scored"]
        with pytest.raises(BadFile, match="another model, data"):
            benchmark(own_task(model, (DATA[0] * 2, Y), [1500]), Results.open(tmp_path / "stopped"), {"mine": SLOW})


def test_a_benchmark_that_cannot_be_paid_for_costs_nothing(linear, tmp_path):
    with served(linear, tunable="*", budget=50_000) as model:
        with pytest.raises(BudgetExhausted, match="ask for less"):
            benchmark(own_task(model, DATA, [10_000]), Results.open(tmp_path))
        assert model.spent == 0


def test_the_command_takes_a_method_of_ones_own_and_keeps_names_as_text(zoracle, linear, tmp_path):
    hostile = tmp_path / "=<b>$x$.onnx"
    hostile.write_bytes(linear.read_bytes())
    np.savez(tmp_path / "d.npz", x=DATA[0].numpy(), y=Y.numpy())
    (tmp_path / "mine.py").write_text("from zoracle.client import CGE, Recipe\nwhole = Recipe(CGE, rate=1, rows=4)")
    common = ["bench", "budgets", hostile, "--tunable", "*", "--data", tmp_path / "d.npz", "--out", tmp_path / "out"]
    more = ["--method", "rge", "--method", f"{tmp_path / 'mine.py'}:whole", "--seeds", 2, "--trials", 0, "--json"]
    _, said, _ = zoracle(*common, "--budget", 500, "--budget", 2000, *more)
    cells = {(cell["method"], cell["budget"]): cell for cell in json.loads(said)["tasks"][0]["cells"]}
    assert "too few" in cells["whole", 500]["status"] and cells["whole", 2000]["evaluations"] == 3 * 4 * 161

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(page := (tmp_path / "out/report.html").read_text("utf-8"))
    assert "svg" in tags and not tags & {"b", "script", "img", "link"} and "=&lt;b&gt;$x$" in page
    with (tmp_path / "out/results.csv").open(encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert {line["task"] for line in lines} == {"'=<b>$x$"} and lines[-1]["evaluations"] == lines[-1]["run_evaluations"]


def test_a_folder_with_other_results_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(BadFile, match="--force"):
        Results.open(tmp_path)
    write_report(Results.open(tmp_path, force=True))
    assert Results.open(tmp_path).runs == []


def test_the_quick_report_has_every_section(zoracle, tmp_path, request):
    if not request.config.getoption("--full"):
        pytest.skip("it takes most of a minute; run with --full")
    zoracle("bench", "budgets", "--quick", "--out", tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(title in page for title in ("tabular", "against dimension", "Certified accuracy", "against ε"))


def test_a_target_counts_from_where_the_mean_stays_there(tmp_path):
    def outcome(method, role, seed, losses):
        curve = [Mark(100 * n, n, loss, None) for n, loss in enumerate(losses)]
        return Outcome("t", method, role, "scored", 400, seed, "", {}, False, "finished", 400, curve=curve)

    ours = [outcome("default", "default", 0, [9, 1, 6, 2, 1]), outcome("default", "default", 1, [9, 1, 2, 3, 1])]
    others = [outcome("peer", "peer", 0, [9, 8, 7, 5, 3]), outcome("rge", "published", 0, [9, 8, 7, 5, 2])]
    target = summarised(Results(tmp_path, runs=ours + others), "t").targets["loss"]
    assert (target.method, target.value, target.default_reached, target.share) == ("peer", 3, 300, 0.75)


@pytest.mark.parametrize("best", [{"rate": 0.9, "rows": 16}, {"rate": 0.1, "rows": 64}, {"rate": 0.01111, "rows": 8}])
def test_tuning_takes_its_trials_and_no_more(best):
    def loss(knobs):
        tried.append(knobs)
        return sum(math.log(knobs[name] / best[name]) ** 2 for name in best)

    tried = []
    assert search({"rate": 0.1, "rows": 16}, 8, loss) == pytest.approx(best, rel=1e-3) and len(tried) == 8


@pytest.mark.parametrize("central", [False, True])
def test_torchzero_by_ask_and_tell_is_torchzero_itself(central):
    import torchzero

    ours, x = Torchzero(Problem(5, 0.1, 400, 7), 1e-3, central), torch.zeros(5, dtype=torch.float64, requires_grad=True)
    estimator = torchzero.m.RandomizedFDM(1e-3, 8 if central else 16, "central" if central else "forward", seed=7)
    theirs = torchzero.Optimizer([x], estimator, torchzero.m.Adam(), torchzero.m.LR(0.1))
    for _ in range(2):  # the schedule is flat for these
        points = ours.ask()
        ours.tell(points, [float(((point - np.arange(5)) ** 4).sum()) for point in points])
        theirs.step(lambda backward=True: ((x.detach() - torch.arange(5)) ** 4).sum())
    np.testing.assert_allclose(ours.recommend(), x.detach().numpy(), atol=1e-6)


def test_the_simulation_gives_what_real_probes_do(linear):
    x, y = DATA[0][:5], Y[:5]
    with served(linear, tunable="*", **DETERMINISTIC) as model:
        for probes in ({"coordinates": {"w": [3, 77]}, "mu": 1e-3}, {"seeds": [1, 2], "central": True, "mu": 0.5}):
            real, ideal = (m.differences(x, y, per_row=True, **probes) for m in (model, simulated(linear, tunable="*")))
            torch.testing.assert_close(ideal, real, rtol=2e-3, atol=1e-6)


def test_deepzeros_experiments_run_on_its_small_cnn(tmp_path):
    data = seeded(lambda: (torch.rand(40, 3, 32, 32), torch.randint(10, (40,))))
    experiment = scratch.Experiment("cnn", data, tmp_path)
    with experiment.model(simulate=True) as model:
        sizes = {name: tensor.size for name, tensor in model.description.tunable.items()}
        found = {way: scratch.shares(experiment, model, way, 8) for way in scratch.SHARES}
        assert sum(sizes.values()) == 6670 and scratch.misplaced(found["grasp"], found["grasp"], model) == 0
    for shares in found.values():
        assert sum(shares[name] * sizes[name] for name in sizes) == pytest.approx(172 + 650, abs=2)
    train = partial(scratch.train, experiment, "root", data, budget=30_000, rows=4, simulate=True)
    stopped, ended = train(minutes=0), train(minutes=9)
    assert (stopped["status"], ended["status"], ended["steps"]) == ("interrupted", "finished", ended["planned_steps"])
