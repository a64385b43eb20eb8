"""Distilling through a real server: learning, the planned ε, and never paying twice."""

import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import seeded, stock_outputs, write_graph
from teachers import LINEAR, private_config, spent, weights
from torch import nn
from typer.testing import CliRunner

from zoracle.bench.distillation import distill_demo
from zoracle.cli.main import app
from zoracle.client import Propagate, Rona, connect, distill
from zoracle.client.backends.private import Teachers
from zoracle.client.distilling import beliefs, selection
from zoracle.core.checkpoint import Checkpoint
from zoracle.core.privacy import mu_of
from zoracle.core.private_query import PrivateAnswer, onto_simplex
from zoracle.oracle import bring_teachers, create_data_set, serve
from zoracle.oracle.ledger import Database
from zoracle.protos import errors

TRUE = np.eye(4, 3, dtype=np.float32) * 2
MATRICES = TRUE + 0.1 * weights(24)


def blobs(rows, seed):
    y = torch.arange(rows) % 3
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed)) + 4 * torch.eye(3, 4)[y], y


POOL, TEST = blobs(150, 0), blobs(150, 1)
POOL[1][1:] = -1  # so only the teachers know of two classes


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    config, data_set = private_config(folder := tmp_path_factory.mktemp("distill"), MATRICES, epsilon=1e4)
    graph = LINEAR.replace("logits) {", "logits, float[n, 4] inner) {")
    auxiliary = write_graph(folder / "aux.onnx", graph, {"v": 2 * np.eye(4, dtype=np.float32), "w": TRUE / 8})
    with serve(config) as server, connect(server.address) as model:
        yield model, data_set, auxiliary


def quick(model, epsilon=8.0, student="mlp", data=POOL, **settings):
    return distill(model, student, data, epsilon, **{"held_out": TEST, "steps": 60} | settings)


@pytest.mark.parametrize(
    "method",
    [
        *(Propagate(selection=name) for name in selection.SELECTIONS),
        Propagate(kind="probabilities", hints=0.1),
        Rona(),
        Rona(kind="logits", hints=0, temperature=2, selection="random"),
    ],
    ids=repr,
)
def test_a_student_learns_what_its_twin_cannot_for_exactly_epsilon(shared, method):
    model, data_set, auxiliary = shared
    before, state = spent(data_set), torch.get_rng_state()
    twin, taught = (quick(model, epsilon, method=method, auxiliary=auxiliary) for epsilon in (0, 12.0))
    assert twin.accuracy.overall < 0.67 and (twin.epsilon, twin.queries) == (0, 0)
    assert taught.accuracy.overall > 0.75
    assert taught.epsilon == pytest.approx(12) and spent(data_set) - before == pytest.approx(mu_of(12, 1e-5) ** 2)
    assert torch.equal(state, torch.get_rng_state())


def test_rona_clips_about_the_student_to_its_distance_from_the_auxiliary_teacher(shared, monkeypatch):
    (model, _, auxiliary), sent, send = shared, [], Teachers.send
    monkeypatch.setattr(Teachers, "send", lambda self, query, id: (sent.append(query), send(self, query, id))[1])
    quick(model, method=Rona(rounds=2), auxiliary=auxiliary)
    assert [query.kind for query in sent] == ["hints"] * 4 + ["probabilities"] * 2
    for query in sent:
        logits, hints = map(torch.from_numpy, stock_outputs(auxiliary, query.inputs["x"]))
        public = hints if query.kind == "hints" else logits.softmax(1)
        assert query.radius == pytest.approx(float(max((query.centre - public).norm(), public.norm() / 4)), rel=1e-4)


@pytest.mark.parametrize("method", [Propagate(), Rona()], ids=["propagate", "rona"])
def test_a_run_that_is_killed_or_stopped_at_random_and_goes_on_at_another_replica_pays_its_quote(
    shared, tmp_path, monkeypatch, method
):
    """It ends just before or after a write or a query. A kill leaves the file as it was at that moment."""
    config, data_set = private_config(tmp_path, MATRICES, epsilon=12)
    chance, file, left, moments = random.Random(0), tmp_path / "answers", [None], [0]
    settings = {"method": method, "auxiliary": shared[2], "answers": file, "steps": 2}

    def strike():
        moments[0] -= 1
        if not moments[0]:
            left[0] = file.read_bytes() if file.exists() else None
            raise KeyboardInterrupt

    def perilous(function):
        return lambda *given: (strike(), function(*given), strike())[1]

    monkeypatch.setattr(Teachers, "send", perilous(Teachers.send))
    monkeypatch.setattr(Checkpoint, "save", perilous(Checkpoint.save))
    with serve(config) as one, serve(config) as other:
        for run in itertools.count():
            moments[0] = chance.randint(1, 11)
            with connect((one, other)[run % 2].address) as model:
                try:
                    done = quick(model, 12.0, seed=run, **settings)  # each seed would choose other rows
                    break
                except KeyboardInterrupt:
                    assert left[0] == (file.read_bytes() if file.exists() else None), "so a kill is no different"
    with Database(data_set.ledger, create=False) as database, database.transaction() as connection:
        releases = connection.exec_driver_sql("SELECT count(*) FROM zoracle_releases").scalar()
    assert run > 5 and releases == done.queries
    assert spent(data_set) == pytest.approx(mu_of(12, 1e-5) ** 2, rel=1e-9)
    assert done.epsilon == pytest.approx(12) == done.data_set_epsilon


def test_a_crash_after_a_charge_costs_nothing_more_and_the_answers_serve_other_students(tmp_path, monkeypatch):
    """The run takes the whole budget, so paying for anything again would fail."""
    (config, data_set), send = private_config(tmp_path, MATRICES, epsilon=8), Teachers.send

    def crashing(self, query, request_id):
        answer = send(self, query, request_id)
        if request_id.endswith("/3"):
            raise KeyboardInterrupt
        return answer

    with serve(config) as server, connect(server.address) as model, monkeypatch.context() as patch:
        patch.setattr(Teachers, "send", crashing)
        with pytest.raises(KeyboardInterrupt):
            quick(model)
    with serve(config) as server, connect(server.address) as model:
        resumed = quick(model, seed=1)  # which would choose other rows
        student = seeded(lambda: nn.Linear(4, 3))
        again = quick(model, student=student, rate=0.2)
        with pytest.raises(errors.BudgetExhausted, match="nothing was spent"):
            quick(model, 7.0)
        with pytest.raises(errors.BadFile, match="other data, epsilon"):
            quick(model, 7.0, answers=again.answers)
    assert (resumed.reused, again.reused, again.queries) == (3, 8, 8) and again.student is student
    assert again.accuracy.overall > 0.85 and again.data_set_epsilon == pytest.approx(8)
    assert spent(data_set) == pytest.approx(mu_of(8, 1e-5) ** 2)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"epsilon": 0.5}, errors.NoSignal, "too few to teach"),
        ({"epsilon": -1}, errors.InvalidArgument, "epsilon"),
        ({"epsilon": 2e4}, errors.BudgetExhausted, "has room for"),
        ({"student": nn.Linear(4, 2)}, errors.InvalidArgument, "each of 3 classes"),
        ({"student": "cnn"}, errors.InvalidArgument, "for images"),
        ({"method": "pate"}, errors.InvalidArgument, "no method"),
        ({"method": "rona"}, errors.InvalidArgument, "auxiliary"),
        ({"auxiliary": "missing.onnx"}, errors.BadFile, "cannot load"),
        ({"trunk": nn.Linear(5, 5)}, errors.InvalidArgument, "trunk fails"),
        ({"answers": "no/such/folder"}, errors.BadFile, "cannot write"),
        ({"held_out": TEST[0]}, errors.InvalidArgument, "no labels"),
        ({"method": Propagate(invented=5)}, errors.InvalidArgument, "only images"),
        ({"data": (POOL[0], POOL[1] - 1)}, errors.WrongLabel, "label -2"),
    ],
)
def test_a_run_that_cannot_work_spends_nothing(shared, settings, error, message):
    before = spent(shared[1])
    with pytest.raises(error, match=message):
        quick(shared[0], **settings)
    assert spent(shared[1]) == before


def test_a_pool_with_no_label_at_all_is_enough(shared):
    assert quick(shared[0], 12.0, data=POOL[0]).accuracy.overall > 0.85


def test_where_every_row_has_a_label_only_rona_spends_privacy(shared):
    (model, data_set, auxiliary), before = shared, spent(shared[1])
    plain = quick(model, data=blobs(150, 3), held_out=None)
    assert spent(data_set) == before and plain.epsilon == 0 and "no teacher was asked" in plain.notes[0]
    assert plain.accuracy.rows == 15 and plain.accuracy.overall > 0.8
    assert quick(model, data=blobs(30, 3), method="rona", auxiliary=auxiliary).epsilon == 8


def test_invented_images_teach_a_class_that_no_public_row_has(tmp_path):
    """Public images are bright at the left or at the right. The class that they lack is bright at both."""

    def images(y, seed):
        sides = torch.tensor([[1.0, 0], [0, 1], [1, 1]])[y].repeat_interleave(4, 1)
        return sides[:, None, None] + 0.1 * torch.randn(len(y), 1, 8, 8, generator=torch.Generator().manual_seed(seed))

    biases = [np.float32([0, 0, -0.6 + k / 1e3]) for k in range(8)]
    graph = "g (float[n, 1, 8, 8] x) => (float[n, 3] y) { f = Flatten(x)\n y = Gemm(f, w, b) }"
    w = np.tile(np.repeat([[1, 0, 1], [0, 1, 1]], 4, 0), (8, 1)).astype(np.float32) / 32
    files = [write_graph(tmp_path / f"{k}.onnx", graph, {"w": w, "b": b}) for k, b in enumerate(biases)]
    config = bring_teachers(files, create_data_set("d", tmp_path / "ledger", epsilon=1e4), tmp_path / "t")
    y, test = torch.arange(200) % 2, torch.arange(30) % 3
    with serve(config) as server, connect(server.address) as model:
        data = images(y, 0), y.where(torch.arange(200) < 4, -1)
        taught = quick(model, 60.0, "cnn", data, held_out=(images(test, 1), test))
    assert taught.accuracy.by_class["2"] > 0.8 and taught.accuracy.overall > 0.8


def test_the_posterior_is_nearer_the_truth_than_the_simplex_or_the_raw_answer():
    generator = torch.Generator().manual_seed(0)
    truth = torch.eye(10)[torch.randint(10, (2000,), generator=generator)]
    raw = truth + 0.35 * torch.randn(2000, 10, generator=generator)
    found = [
        (guess - truth).square().mean()
        for guess in (beliefs.denoised(PrivateAnswer(raw, 0.35)), onto_simplex(raw), raw)
    ]
    assert found == sorted(found)


def test_selections_choose_as_they_say():
    p = torch.randn(60, 4, generator=torch.Generator().manual_seed(0)).softmax(1)
    open_rows = torch.arange(60) % 5 > 0
    chosen = {name: seeded(lambda: selection.selected(name, p, p, open_rows, 9)) for name in selection.SELECTIONS}  # noqa: B023
    assert all(len(rows.unique()) == 9 and open_rows[rows].all() for rows in chosen.values())
    gaps = (p.sort().values[:, -1] - p.sort().values[:, -2]).where(open_rows, 9)
    assert set(chosen["margin"].tolist()) == set(gaps.argsort()[:9].tolist())
    divergence, centres = (p[:, None] * (p[:, None] / p).log()).sum(2), chosen["k-center"]
    for count in range(1, 9):
        assert centres[count] == divergence[:, centres[:count]].amin(1).where(open_rows, -1).argmax()


def test_the_commands_from_a_data_set_to_a_compared_student(tmp_path, monkeypatch):
    def run(line, **more):
        result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False, **more)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    x, y = blobs(900, 2)
    np.savez("sensitive.npz", x=x, y=y, patient=np.arange(900) // 2)
    np.savez("labelled.npz", x=TEST[0][:3] + 1, y=TEST[1][:3])
    np.savez("test.npz", x=TEST[0], y=TEST[1])
    np.save("pool.npy", POOL[0])
    (tmp_path / "own.py").write_text("from torch import nn\ndef student(): return nn.Linear(4, 3)")
    assert run("data-sets create clinic --epsilon 8")["budgets"][0]["suggested_teachers"] == 120
    sources = "--public labelled.npz --public pool.npy --sensitive sensitive.npz --subjects patient --classes 3"
    assert run(f"teachers {sources} --data-set clinic --teachers 30 --architecture mlp --out t")["subjects"] == 450
    config = tmp_path / "t" / "oracle.toml"
    config.write_text(f"keys = true\n{config.read_text()}")
    key = {"ZORACLE_KEY": run("keys create t/oracle.toml lab --unlimited")["key"]}
    run("data-sets share clinic lab --epsilon 7")
    assert run("check t/oracle.toml")["private"][0]["queries"] == ["votes", "probabilities", "logits", "hints"]
    with serve(config) as server:
        line = f"distill {server.address} --data labelled.npz --data pool.npy --held-out test.npz --out s.onnx"
        report = run(f"{line} --epsilon 6 --student own.py:student --rate 0.1 --steps 100", env=key)
        left = run(f"describe {server.address}", env=key)
        with pytest.raises(errors.BadFile, match="exists"):
            run(line, env=key)
    assert json.loads((tmp_path / "s.onnx.json").read_text()) == report | {"format": 1}
    assert (report["epsilon"], report["delta"], report["parameters"]) == (pytest.approx(6), 1e-5, 15)
    assert report["accuracy"] == (stock_outputs("s.onnx", TEST[0])[0].argmax(1) == TEST[1].numpy()).mean() > 0.8
    assert left["epsilon_spent"] == pytest.approx(6) and 2 < left["epsilon_remaining"] < 4
    compared = run("compare t/oracle.toml s.onnx --data test.npz")
    assert compared["student"] == report["accuracy"] and compared["teachers"] > 0.9 and compared["times_smaller"] > 15


@pytest.mark.full
def test_the_demo_beats_the_twin():
    demo = distill_demo()
    assert demo.after > demo.before and demo.after > 0.88 and demo.epsilon == pytest.approx(8)


def test_neither_random_transforms_nor_a_change_of_held_out_buys_the_answers_again(shared, tmp_path):
    (model, data_set, _), (x, y) = shared, blobs(300, 2)
    y[200:] = -1

    class Jittered(torch.utils.data.Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return x[index] + 0.01 * (torch.randn(4) + np.random.rand()), y[index]

    for epsilon, order, file in (
        (7.0, (None, TEST), tmp_path / "a"),
        (8.0, (None, TEST), None),
        (9.0, (TEST, None), None),
    ):
        settings = {"data": Jittered(), "steps": 2, "answers": file}
        first, paid = quick(model, epsilon, held_out=order[0], **settings), spent(data_set)
        again = quick(model, epsilon, held_out=order[1], **settings)
        assert again.reused == first.queries > 0 and spent(data_set) == paid
    assert again.accuracy.overall is None, "the rows that it could have spared are in the pool"


def test_a_held_out_table_with_its_columns_in_another_order_is_refused(shared, tmp_path):
    for name in ("abcd", "dcba"):
        np.savetxt(tmp_path / f"{name}.csv", np.column_stack(TEST), "%g", ",", header=",".join(f"{name}y"), comments="")
    with pytest.raises(errors.InvalidArgument, match="held-out data has the features 'd'"):
        quick(shared[0], data=tmp_path / "abcd.csv", held_out=tmp_path / "dcba.csv")


@pytest.mark.parametrize("held_out", [(TEST, TEST), (None, TEST), (TEST, None)], ids=["alike", "spared", "held out"])
def test_two_runs_at_once_make_one_purchase(shared, monkeypatch, held_out):
    """With these many labels, a run without held-out data has another pool."""
    (model, data_set, _), save = shared, Checkpoint.save
    before, waits, second = spent(data_set), threading.Event(), []
    x, y = blobs(300, 2)
    settings = {"data": (x, y.where(torch.arange(300) < 200, -1)), "steps": 2}

    def watch(now):
        if "wait" in now.stage or "asking" in now.stage:
            waits.set()

    def meeting_another(*arguments):
        """The second run begins before the first has written anything."""
        if not second:
            second.append(None)
            second[0] = thread.submit(quick, model, seed=1, held_out=held_out[1], progress=watch, **settings)
            assert waits.wait(60)
        return save(*arguments)

    monkeypatch.setattr(Checkpoint, "save", meeting_another)
    with ThreadPoolExecutor(1) as thread:
        first = quick(model, held_out=held_out[0], **settings)
    assert (first.reused, second[0].result().reused) == (0, first.queries)
    assert spent(data_set) - before == pytest.approx(mu_of(8, first.delta) ** 2, rel=1e-3)


def test_a_method_with_another_name_or_a_new_field_finds_the_saved_answers(shared):
    @dataclass(frozen=True)
    class Renamed(Propagate):
        patience: int = 3

    first = quick(shared[0])
    assert quick(shared[0], method=Renamed()).reused == first.queries
    # As the first release named it in the files that it left.
    assert Rona().identity == "Rona(rows=None, rounds=5, selection='k-center', kind='probabilities', hints=None)"
