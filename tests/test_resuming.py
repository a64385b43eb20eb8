"""A run that is stopped or killed pays for nothing twice, though the oracle never gives the same bits again."""

import contextlib
import functools
import inspect
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from services import wait_until
from support import SIXTEEN_BITS, ZORACLE, seeded, write_graph
from teachers import private_config, spent, weights
from torch import nn

from zoracle.bench import scratch
from zoracle.bench.budgets import Results, benchmark, own_task
from zoracle.bench.budgets.peers import Pycma
from zoracle.bench.defense import Trial, compared
from zoracle.client import (
    AskTell,
    CrossAdam,
    DeepZero,
    FrontEndMethod,
    MeZO,
    Plugin,
    SparseAdam,
    connect,
    distill,
    tune,
)
from zoracle.client.backends.private import Teachers
from zoracle.client.backends.transport import OracleBackend
from zoracle.core.checkpoint import Checkpoint, Saver
from zoracle.core.front_end import FrontEnd
from zoracle.core.journal import Entry, JournalFile
from zoracle.core.privacy import mu_of
from zoracle.defense import certify, defend, predict
from zoracle.oracle import serve
from zoracle.protos.errors import BadFile, BudgetExhausted

X = seeded(lambda: torch.randn(200, 24))
DATA = X, X[:, :6].argmax(1)
DENOISER = seeded(lambda: nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 24)))


def tuning(method, budget):
    return lambda model, **more: tune(model, DATA, **{"method": method, "budget": budget, "held_out": 20} | more)


def defending(model, **more):
    return defend(model, X, **{"sigma": 0.5, "budget": 9000, "denoiser": DENOISER, "free_steps": 3} | more)


JOBS = {
    "auto": tuning("auto", 12_000),
    "in flight together": tuning(CrossAdam(rows=16, probes=12, mu=1e-3), 7000),
    "sparse-adam": tuning(SparseAdam(rows=8, probes=40), 8000),
    "deepzero": tuning(DeepZero(rows=8, grasp_directions=2), 5000),
    "mezo": tuning("mezo", 2500),
    "ask-tell": tuning(AskTell(Pycma, rows=4), 700),
    "front-end": tuning(FrontEndMethod(rows=4), 6000),
    "defend": defending,
}


def voting(function, **settings):
    def job(model, plugged=False, **more):
        view = model.using(Plugin(model.description.version, front_ends=(doubling(),))) if plugged else model
        return function(view, X[:40], sigma=0.5, seed=0, **settings, **more)

    return job


@functools.cache
def doubling():
    graph = '<ir_version: 9, opset_import: ["" : 20]> g (float[N, 24] x) => (float[N, 24] y) { y = Add(x, x) }'
    return FrontEnd("x", onnx.parser.parse_model(graph).SerializeToString())


VOTES = {
    "certify": voting(certify, n=300, n0=20),
    "sequential": voting(certify, n=1000, n0=20, sequential=True, radius=0.1),
    "predict": voting(predict, n=300),
}


def benchmarking(model, checkpoint, resume=True, progress=None):
    """Give what the results say was spent."""
    results = Results.open(checkpoint, force=not resume)
    task = own_task(model, (X[:40], DATA[1][:40]), [300])
    benchmark(task, results, {"mine": MeZO(rows=16, rate=1e-2)}, seeds=1, trials=1, progress=progress)
    spent = results.tasks[task.name]["evaluations"] + sum(run.evaluations + run.scoring for run in results.runs)
    return SimpleNamespace(evaluations=spent)


class Killed(BaseException):
    """The process ends by kill -9."""


class PowerCut(Killed):
    """What the process had not synced is lost as well."""


ENDS = [Killed, PowerCut, KeyboardInterrupt, PowerCut, Killed]


class Fate:
    """It moves the last bits of every answer, and can end the run at a request, before or after that is charged."""

    def __init__(self, folder):
        self.folder = folder
        self.requests = 0
        self._end = None
        self._files = {}
        self._synced = {}
        self._noise = torch.Generator().manual_seed(0)

    def sync(self, descriptor):
        status = os.fstat(descriptor)
        self._synced[status.st_ino] = status.st_size

    def strikes(self, send):
        self.requests += 1
        number = self.requests
        self._strike(number, charged=False)
        answer = send()
        self._strike(number, charged=True)
        return answer

    def ask(self, send):
        answer = self.strikes(send)
        floats = {name: x for name in ("losses", "differences") if (x := getattr(answer, name)) is not None}
        noise = {name: 1e-6 * torch.randn(x.shape, generator=self._noise) for name, x in floats.items()}
        return replace(answer, **{name: x * (1 + noise[name]) for name, x in floats.items()})

    @contextlib.contextmanager
    def ending(self, requests, error=Killed, charged=True):
        """After `Killed`, the files are put back as they were at that moment, as kill -9 would have left them."""
        self._end = self.requests + requests, charged, error
        try:
            yield
        except Killed:
            self._put_back()
        assert self._end is None, "the run was over before that request"

    @contextlib.contextmanager
    def anywhere(self, calls, error):
        """As `ending`, but by a real SIGINT at the start of that many calls of the client's own functions."""

        def count(frame, event, _):
            own = frame.f_globals.get("__name__", "").startswith("zoracle.")
            if event == "call" and own and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                self.calls += 1
                # Not while a generator is being closed, where Python would ignore it.
                if self.calls >= calls and sys.exception() is None:
                    sys.setprofile(None)
                    self._keep(error)
                    struck.append(error)
                    signal.raise_signal(signal.SIGINT)

        self.calls, struck = 0, []
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(count)
            try:
                yield
            finally:
                sys.setprofile(None)
        if struck and error is not KeyboardInterrupt:
            self._put_back()

    def _keep(self, error):
        self._files = {}
        for path in self._stored():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                lost = error is PowerCut and path.suffix == ".journal"
                self._files[path] = file.read(self._synced[os.fstat(file.fileno()).st_ino] if lost else None)

    def _put_back(self):
        for path in self._stored():
            path.unlink()
        for path, content in self._files.items():
            with path.open("wb", buffering=0) as file:
                file.write(content)
                self.sync(file.fileno())

    def _stored(self):
        paths = [*self.folder.glob("run*"), *self.folder.glob("run*/**/*")]
        return [path for path in paths if path.is_file() and not path.name.startswith(".")]

    def _strike(self, number, charged):
        if self._end and self._end[:2] == (number, charged):
            error, self._end = self._end[2], None
            self._keep(error)
            raise error


@pytest.fixture
def fate(tmp_path, monkeypatch):
    fate, ask = Fate(tmp_path), OracleBackend.ask
    monkeypatch.setattr(OracleBackend, "ask", lambda *arguments: fate.ask(lambda: ask(*arguments)))
    monkeypatch.setattr(os, "fsync", fate.sync)
    return fate


@pytest.fixture
def no_export(monkeypatch):
    """Exporting a front-end is slow, and what would be exported is in the checkpoint."""
    monkeypatch.setattr("zoracle.defense.defending.require_sound", lambda *_: None)
    monkeypatch.setattr("zoracle.client.training.run.Run._plugin", lambda _: Plugin(""))


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """Two oracles in 16 bits, which share a ledger."""
    folder = tmp_path_factory.mktemp("resuming")
    text = "g (float[N, 24] x) => (float[N, 6] y) { s = Mul(x, a) h = MatMul(s, w) y = Tanh(h) }"
    tensors = seeded(lambda: {"a": torch.ones(24), "w": torch.randn(24, 6) / 5})
    file = write_graph(folder / "m.onnx", text, tensors)
    options = {"tunable": "*", "ledger": str(folder / "ledger")} | SIXTEEN_BITS
    with serve(file, **options) as one, serve(file, **options) as other:
        yield one, other


@pytest.fixture
def run(replicas, tmp_path, no_export, monkeypatch):
    """It runs a job on each replica and on both, in turn. `run.paid()` is what the ledger has gained in the test."""
    oracle, addresses = replicas[0], [replica.address for replica in replicas]
    in_turn = itertools.cycle([*addresses, ",".join(addresses)])
    monkeypatch.setattr("zoracle.client.backends.splitting._LEAST_EVALUATIONS", 64)

    def run(job, **more):
        with connect(next(in_turn)) as model:
            return (JOBS | VOTES | {"bench": benchmarking})[job](model, **{"checkpoint": tmp_path / "run"} | more)

    before = oracle.spent
    run.paid = lambda: oracle.spent - before
    return run


@pytest.mark.parametrize("job", JOBS)
def test_a_run_that_is_killed_or_stopped_at_random_pays_for_nothing_twice(job, run, fate, tmp_path, monkeypatch, sized):
    if job == "in flight together":
        monkeypatch.setattr("zoracle.client.methods.layout._FEW_VISITS", 1000)
    whole = run(job, checkpoint=None)
    requests, chance = fate.requests, random.Random(job)
    for attempt in range(sized(1, 20)):
        before = run.paid()
        for life, error in enumerate(ENDS):
            monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", chance.choice([0, 0.01, 30]))
            with fate.ending(chance.randint(3, max(3, requests // 6)), error, charged=chance.random() < 0.7):
                run(job, resume=life > 0)
        resumed = run(job)
        assert resumed.status == "finished" and len(resumed.history) == len(whole.history)
        assert run.paid() - before == resumed.evaluations == whole.evaluations, attempt
        assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("plugged", [False, True], ids=["bare", "plugged"])
@pytest.mark.parametrize("job", VOTES)
def test_votes_that_are_killed_or_stopped_at_random_are_bought_once(job, plugged, run, fate, monkeypatch, sized):
    whole = run(job, plugged=plugged, checkpoint=None)
    price, chance = run.paid(), random.Random(f"{job} {plugged}")
    # The oracle seems ever faster or slower, so that requests hold several rows, or a part of one row's draws.
    clock = itertools.accumulate(iter(lambda: chance.choice([0.5, 2, 8]), None))
    monkeypatch.setattr("zoracle.defense.ballots._LONGEST_SECONDS", 2)
    monkeypatch.setattr("zoracle.client.backends.passes._LEAST_VALUES", 24 * 60)
    for attempt in range(sized(1, 20)):
        before = run.paid()
        monkeypatch.setattr("zoracle.defense.ballots.time", SimpleNamespace(monotonic=lambda: next(clock)))
        for life, error in enumerate(ENDS):
            monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", chance.choice([0, 0.01, 30]))
            with (
                contextlib.suppress(KeyboardInterrupt),
                fate.ending(chance.randint(2, 3), error, chance.random() < 0.7),
            ):
                run(job, plugged=plugged, resume=life > 0)
        monkeypatch.setattr("zoracle.defense.ballots.time", time)
        # As with a key whose budget is exactly the quote.
        monkeypatch.setattr(OracleBackend, "remaining", lambda _, left=before + price: left - run.paid())
        resumed = run(job, plugged=plugged)
        monkeypatch.setattr(OracleBackend, "remaining", lambda _: None)
        assert run.paid() - before == price, attempt
        if job == "predict":
            assert torch.equal(resumed, whole) and price == 40 * 300
        else:
            assert torch.equal(resumed.votes, whole.votes) and resumed.evaluations == price


@pytest.mark.parametrize(
    "job",
    [
        job if job in ("mezo", "bench") else pytest.param(job, marks=pytest.mark.full)
        for job in [*JOBS, *VOTES, "bench"]
    ],
)
def test_a_job_that_is_ended_at_any_of_its_calls_pays_what_an_unbroken_one_does(job, run, fate, monkeypatch, sized):
    monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", 1000)
    with fate.anywhere(float("inf"), None):
        run(job, checkpoint=fate.folder / "whole")
    calls, price, chance = fate.calls, run.paid(), random.Random(job)
    for attempt in range(sized(1, 3)):
        before, file = run.paid(), fate.folder / f"run{attempt}"
        for error in ENDS:
            monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", chance.choice([0, 1000]))
            with fate.anywhere(chance.randrange(calls // 3), error):
                run(job, checkpoint=file)
        ended = run(job, checkpoint=file)
        assert run.paid() - before == price and (job == "predict" or ended.evaluations == price), attempt


def test_a_benchmark_is_finished_by_a_key_that_has_exactly_its_quote(run, fate, monkeypatch):
    told = []
    price = run("bench", checkpoint=fate.folder / "whole", progress=told.append).evaluations
    requests, quote = fate.requests, told[0].quote
    assert run.paid() == price <= quote
    monkeypatch.setattr(OracleBackend, "remaining", lambda _: price + quote - 1 - run.paid())
    with pytest.raises(BudgetExhausted):
        run("bench")
    monkeypatch.setattr(OracleBackend, "remaining", lambda _: price + quote - run.paid())
    for error in ENDS:
        with contextlib.suppress(KeyboardInterrupt), fate.ending(requests // 6, error):
            run("bench")
    assert run("bench").evaluations == price == run.paid() - price


def test_a_benchmark_takes_in_what_another_has_measured_since_its_folder_was_opened(replicas, tmp_path):
    early = Results.open(tmp_path)
    with connect(replicas[0].address) as model:
        price = benchmarking(model, tmp_path).evaluations
        task = own_task(model, (X[:40], DATA[1][:40]), [300])
        benchmark(task, early, {"mine": MeZO(rows=16, rate=1e-2)}, seeds=1, trials=1)
        assert model.spent == price and early == Results.open(tmp_path)


@pytest.mark.full
def test_the_benchmark_of_defenses_pays_what_it_reports(replicas, fate, tmp_path_factory):
    file = next(tmp_path_factory.getbasetemp().glob("resuming*/m.onnx"))
    serving = {"ledger": str(file.with_name("ledger"))} | SIXTEEN_BITS
    training, certifying = {"denoiser": DENOISER, "free_steps": 3}, {"n": 300, "n0": 20, "rows": 20}
    trial = Trial(file, X, DATA, 0.5, 6000, serving=serving, training=training, certifying=certifying)
    before, chance = replicas[0].spent, random.Random(0)
    outcomes = functools.partial(compared, trial, ["undefended", "focused"], fate.folder / "run")
    for error in ENDS:
        with contextlib.suppress(KeyboardInterrupt), fate.ending(chance.randint(2, 4), error):
            [*outcomes()]
    with contextlib.ExitStack() as later:
        [*outcomes(lambda now: now.stage == "certifying focused" and later.enter_context(fate.ending(2)))]
    assert sum(each.evaluations + each.certifying_evaluations for each in outcomes()) == replicas[0].spent - before


@pytest.mark.full
def test_the_shares_of_zo_grasp_are_bought_once(fate, tmp_path):
    data = seeded(lambda: (torch.rand(8, 3, 32, 32), torch.randint(10, (8,))))
    whole, broken = (scratch.Experiment("cnn", data, tmp_path / name, engine=SIXTEEN_BITS) for name in ("one", "run"))
    with whole.model(simulate=False) as model:
        scratch.shares(whole, model, "zo-grasp", 4)
        price = model.spent
        with fate.ending(2):
            scratch.shares(broken, model, "zo-grasp", 4)
        scratch.shares(broken, model, "zo-grasp", 4)
        assert model.spent == 2 * price > 0


def test_distilling_that_is_killed_or_stopped_at_random_spends_epsilon_once(fate, tmp_path, monkeypatch, sized):
    """The run takes the data set's whole budget."""
    send, chance = Teachers.send, random.Random(0)
    monkeypatch.setattr(Teachers, "send", lambda *arguments: fate.strikes(lambda: send(*arguments)))
    pool = X[:60, :4], torch.arange(60).where(torch.arange(60) < 3, -1)
    for attempt in range(sized(1, 10)):
        config, data_set = private_config(tmp_path, weights(24), epsilon=8)
        with serve(config) as one, serve(config) as other:
            in_turn, earlier = itertools.cycle([one, other]), one.spent

            def taught(seed, in_turn=in_turn, attempt=attempt):
                with connect(next(in_turn).address) as model:
                    return distill(model, "mlp", pool, 8.0, steps=8, seed=seed, answers=tmp_path / f"run{attempt}")

            for seed, error in enumerate(chance.sample(ENDS, 3)):
                with (
                    contextlib.suppress(KeyboardInterrupt),
                    fate.ending(chance.randint(1, 3), error, chance.random() < 0.7),
                ):
                    taught(seed)
            assert taught(0).rows == one.spent - earlier
        assert spent(data_set) == pytest.approx(mu_of(8, 1e-5) ** 2)


def test_a_resumed_run_says_what_it_replays(run, fate, monkeypatch):
    monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", 1000)
    with fate.ending(20, charged=False):
        run("mezo")
    told, paid = [], run.paid()
    with fate.ending(1):
        run("mezo", progress=told.append)
    assert f"replaying {paid - told[0].evaluations:,} that are paid for" in told[0].note


@pytest.mark.parametrize("command", ["certify", "predict"])
def test_a_command_with_no_folder_for_its_votes_goes_on_all_the_same(command, replicas, fate, zoracle, state, tmp_path):
    (one, other), before = replicas, replicas[0].spent
    np.save(tmp_path / "x.npy", X[:40].numpy())
    options = ["--data", tmp_path / "x.npy", "--sigma", 0.5, "--n", 1000, *["--radius", 0] * (command == "certify")]
    with fate.ending(2, KeyboardInterrupt):
        status, _, said = zoracle(command, one.address, *options)
    assert status == 130 and "run the same command" in said
    status, out, _ = zoracle(command, other.address, *options, "--json")
    assert json.loads(out)["evaluations"] == one.spent - before == 40 * (1100 if command == "certify" else 1000)
    assert status == 0 and not list(state.iterdir())


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_a_plain_pass_that_is_killed_or_stopped_buys_each_row_once(
    command, replicas, fate, zoracle, state, monkeypatch
):
    monkeypatch.setattr("zoracle.client.data.batching._BATCH_BYTES", 10 * X[0].nbytes)
    np.savez(data := fate.folder / "data.npz", x=X, y=DATA[1])
    whole = json.loads(zoracle(command, replicas[0].address, "--data", data, "--json")[1])
    before, chance = replicas[0].spent, random.Random(command)
    # As with a key whose budget is exactly the quote.
    monkeypatch.setattr(OracleBackend, "remaining", lambda _: before + 200 - replicas[0].spent)
    for life, error in enumerate([Killed, KeyboardInterrupt, Killed, Killed]):
        with pytest.MonkeyPatch.context() as patch, fate.ending(chance.randint(1, 4), error, charged=life != 2):
            if error is Killed:  # no last checkpoint is written, so only the journal has the answers
                patch.setattr(Saver, "now", first_only(Saver.now))
            zoracle(command, replicas[life % 2].address, "--data", data)
    asked = fate.requests
    status, out, _ = zoracle(command, replicas[0].address, "--data", data, "--json")
    resumed = json.loads(out)
    assert resumed.pop("loss", 0) == pytest.approx(whole.pop("loss", 0), rel=1e-4) and resumed == whole
    assert status == 0 and not list(state.iterdir())
    assert replicas[0].spent - before == whole["evaluations"] == 200 and fate.requests - asked < 20


def first_only(save):
    calls = itertools.count()

    def now(saver):
        if next(calls):
            raise Killed
        save(saver)

    return now


@pytest.mark.parametrize("job", ["auto", "defend"])
def test_without_a_file_the_result_carries_the_answers_of_a_step_that_was_cut_short(job, run, fate):
    stopped = True
    for requests in (2, 3, 4, 2, 5, 3):
        with fate.ending(requests, KeyboardInterrupt, charged=False):
            stopped = run(job, checkpoint=None, resume=stopped)
        assert (stopped.status, stopped.evaluations) == ("interrupted", run.paid())
    assert run(job, checkpoint=None, resume=stopped).evaluations == run.paid()


@pytest.mark.parametrize("budget", [9000, 30_000])
def test_a_killed_run_may_go_on_under_another_budget(budget, run, fate):
    with fate.ending(40):
        run("auto")
    with fate.ending(1):
        run("auto", budget=budget)
    with fate.ending(10):
        run("auto", budget=budget)
    assert 0.9 * budget < run("auto", budget=budget).evaluations == run.paid() <= budget


def test_answers_that_no_longer_fit_the_run_are_not_used_but_count_against_its_budget(run, fate, monkeypatch):
    monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", 1000)
    with fate.ending(40, charged=False):
        run("auto")
    lost = run.paid()
    # As on another machine, the client's own arithmetic gives other bits.
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (step(self), nudge(self.param_groups[0]["params"])))
    resumed = run("auto")
    assert resumed.evaluations == run.paid() <= 12_000 and resumed.history[3].evaluations > lost


def nudge(parameters):
    for parameter in parameters:
        parameter.data += 1e-6


def test_the_journal_holds_only_what_the_checkpoint_lacks(run, fate, tmp_path, monkeypatch):
    def on_disk(seconds):
        monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", seconds)
        with fate.ending(40):
            run("mezo", resume=False)
        return len(JournalFile(tmp_path / "run", Checkpoint.at(tmp_path / "run").journal.name).read())

    assert on_disk(1000) > 30 > on_disk(0)


def test_a_last_checkpoint_that_cannot_be_written_costs_neither_the_result_nor_an_answer(run, monkeypatch):
    def full(*_):
        raise BadFile("cannot write run: No space left on device")

    monkeypatch.setattr("zoracle.core.checkpoint._SAVE_SECONDS", 1000)
    with monkeypatch.context() as patch, pytest.warns(match="No space left"):
        tuned = run("mezo", progress=lambda now: now.done == 3 and patch.setattr(Checkpoint, "save", full))
    assert tuned.status == "finished"
    assert run("mezo").evaluations == tuned.evaluations == run.paid()


def test_a_torn_or_damaged_record_is_dropped_with_all_after_it(tmp_path):
    entries = [Entry(number, f"clé {number}", 10 * number, bytes(range(number))) for number in (1, 2, 3)]
    file, path = JournalFile(tmp_path / "run", "name"), tmp_path / "run.journal"
    file.drop()
    ends = [path.stat().st_size]
    for entry in entries:
        file.append(entry)
        ends.append(path.stat().st_size)
    file.close()
    whole = path.read_bytes()
    for place in range(ends[0], len(whole)):
        sound = entries[: sum(end <= place for end in ends[1:])]
        for tail in (b"", bytes([whole[place] ^ 1]) + whole[place + 1 :], b"\xff" * 100):
            path.write_bytes(whole[:place] + tail)
            assert file.read() == sound
    path.write_bytes(whole + bytes(100))  # as a power cut can leave it
    assert file.read() == entries and JournalFile(tmp_path / "run", "another run").read() == []


def test_a_killed_runs_files_are_refused_by_another_run_and_so_is_a_journal_of_another_kind(run, fate, tmp_path):
    with fate.ending(10):
        run("mezo")
    paid, journal = run.paid(), tmp_path / "run.journal"
    with pytest.raises(BadFile, match="another method"):
        run("sparse-adam")
    for content, cause in ((journal.read_bytes().replace(b" 1 ", b" 2 ", 1), "upgrade"), (b"my notes", "move it")):
        journal.write_bytes(content)
        with pytest.raises(BadFile, match=cause):
            run("mezo")
        assert journal.read_bytes() == content and run.paid() == paid


@pytest.mark.parametrize("job", ["auto", "defend", "certify", "predict", "bench"])
def test_a_second_run_with_the_same_checkpoint_is_refused(job, run):
    refusals = []

    def start_another(progress):
        if progress.done and not refusals:
            with pytest.raises(BadFile, match="another run is writing") as refusal:
                run(job, resume=False)
            refusals.append(refusal)

    first = run(job, progress=start_another)
    assert refusals and run.paid() == (40 * 300 if job == "predict" else first.evaluations)


def test_the_command_keeps_a_second_one_out_and_goes_on_after_a_real_kill(replicas, fate, zoracle, tmp_path):
    (one, other), before = replicas, replicas[0].spent
    np.savez(tmp_path / "data.npz", x=DATA[0].numpy(), y=DATA[1].numpy())
    options = ["--data", tmp_path / "data.npz", "--budget", "6e4", "--out", tmp_path / "plugin"]
    with subprocess.Popen([ZORACLE, "tune", one.address, *options], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: one.spent - before > 15_000, 120)
            process.send_signal(signal.SIGSTOP)
            status, _, said = zoracle("tune", other.address, *options, "--force")
            assert status != 0 and "another run is writing" in said
        finally:
            process.kill()
    assert (tmp_path / "plugin.checkpoint.journal").exists()
    status, out, _ = zoracle("tune", other.address, *options, "--json")
    assert status == 0 and 55_000 < json.loads(out)["evaluations"] == one.spent - before <= 60_000
    assert not [*tmp_path.glob("*.journal"), *tmp_path.glob(".*.lock")]


def test_a_file_and_then_its_new_name_are_synced(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "plugin"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    Plugin("").save(path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
