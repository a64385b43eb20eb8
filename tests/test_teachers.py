"""Training teachers: what each one may depend on, DP-SGD, and bad input."""

import copy
import json
import math
import signal

import dp_accounting
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from support import seeded, stock_outputs, write_graph
from teachers import asking, spent, teacher_files, weights
from torch import nn
from torch.utils.data import TensorDataset

from zoracle.client import DataOptions, connect, distill, train_teachers
from zoracle.client.local.public import input_of
from zoracle.client.teachers import dp_sgd, shard_of
from zoracle.client.teachers.writing import Writer
from zoracle.core import private_noise
from zoracle.core.privacy import mu_of
from zoracle.oracle import bring_teachers, check, create_data_set, serve
from zoracle.oracle.loading.session import Session
from zoracle.protos import errors


def blobs(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(rows) % 3
    return torch.randn(rows, 4, generator=generator) + 4 * F.one_hot(y, 4), y


PUBLIC, SENSITIVE = blobs(60, 0), blobs(240, 1)
PUBLIC[1][2:] = -1  # so the last class has no public label


@pytest.fixture
def data_set(tmp_path):
    return create_data_set("d", tmp_path / "ledger", epsilon=1e4)


def digests(made):
    manifest = json.loads(made.config.with_name("manifest.json").read_text())
    return [file["sha256"] for file in manifest["teachers"]], manifest


def own_network():
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("own", [False, True])
def test_removing_a_subject_with_many_rows_changes_one_teacher_and_nothing_shared(tmp_path, data_set, own):
    (x, y), ids = SENSITIVE, np.array([f"p{row % 40}" for row in range(240)])
    # The subject's rows come first, lie far out, and are spread among the others.
    x, kept = torch.where(torch.from_numpy(ids == "p0")[:, None], 50 * x, x), ids != "p0"
    settings = {"data_set": data_set, "classes": 3, "teachers": 6, "epochs": 3}
    settings |= {"architecture": seeded(own_network), "hint": "2"} if own else {}
    whole = train_teachers(PUBLIC, (x, y), tmp_path / "whole", subjects=ids, **settings)
    fewer = train_teachers(PUBLIC, (x[kept], y[kept]), tmp_path / "fewer", subjects=ids[kept], **settings)
    (before, first), (after, second) = digests(whole), digests(fewer)
    assert [k for k in range(6) if before[k] != after[k]] == [shard_of("p0", data_set.shard_key, 6)]
    assert whole.auxiliary.read_bytes() == fewer.auxiliary.read_bytes()
    assert own or first["trunk"]["sha256"] == second["trunk"]["sha256"]
    assert all(first[name] == second[name] for name in first.keys() - {"version", "teachers", "trunk"})
    assert first["hint_shape"] == [8] * own and (whole.rows, whole.subjects) == (240, 40)


@pytest.mark.parametrize(
    ("row", "pixels", "shape"),
    [
        ((9, 9), True, (1, 9, 9)),
        ((9, 9, 3), True, (3, 9, 9)),
        ((1, 9, 9), False, (1, 9, 9)),
        ((3, 9, 9), False, (3, 9, 9)),
        ((50, 6), False, (50, 6)),
        ((7,), False, (7,)),
    ],
)
def test_the_input_is_that_of_the_public_data(row, pixels, shape):
    values = np.random.default_rng(0).normal(size=(5, *row))
    assert (
        input_of((99 * values % 255).astype(np.uint8) if pixels else values, ["a", "b"], DataOptions()).shape == shape
    )


def test_teachers_from_tables_learn_a_class_that_public_data_lacks_and_share_one_trunk_pass(
    tmp_path, data_set, monkeypatch
):
    names = ["setosa", "iris b", "c"]
    for file, (x, y) in {"public.csv": PUBLIC, "sensitive.csv": SENSITIVE}.items():
        ids = [f"P{row // 2};" if file[0] == "s" else "" for row in range(len(x))]
        cells = [
            f"{one}{';'.join(map(str, row))};{[*names, -1][label]}"
            for one, row, label in zip(ids, x.tolist(), y, strict=True)
        ]
        (tmp_path / file).write_text("\r\n".join([f"{ids[0] and 'Patient;'}a;b;c;d;kind", *cells]), "utf-8-sig")
    paths = [tmp_path / name for name in ("public.csv", "sensitive.csv", "t")]
    made = train_teachers(
        *paths, data_set=data_set, subjects="patient", classes=names, teachers=12, options=DataOptions(label="kind")
    )
    runs, run = [], Session.__call__
    monkeypatch.setattr(Session, "__call__", lambda self, values: (runs.append(self.outputs), run(self, values))[1])
    x, y = blobs(90, 2)
    with asking(made.config) as teachers:
        votes = teachers.query(x, mu=50).values
        assert teachers.about.class_names == tuple(names) and made.subjects == 120
    assert (votes.argmax(1) == y).float().mean() > 0.9 and runs.count(["features"]) == 1 and len(runs) == 13
    assert stock_outputs(made.auxiliary, x)[0].shape == (90, 3)
    with pytest.raises(errors.BadFile, match="holds teachers already"):
        train_teachers(*paths, data_set=data_set, subjects="patient", classes=names)


def test_an_empty_shard_keeps_the_auxiliary_teacher_and_each_row_is_sharded_by_content(tmp_path, data_set):
    (x, y), settings = SENSITIVE, {"data_set": data_set, "subjects": "each-row", "classes": 3, "teachers": 20}
    settings["architecture"] = seeded(lambda: nn.Linear(4, 3))

    class Drawing(TensorDataset):
        """As a random transform would, it takes from torch's generator, which must couple no teachers."""

        def __getitem__(self, row):
            return (torch.rand(1), super().__getitem__(row))[1]

    public = blobs(90, 4)
    made = [train_teachers(public, Drawing(x[n:8], y[n:8]), tmp_path / str(n), **settings) for n in (0, 1)]
    (before, manifest), (after, _) = map(digests, made)
    assert sum(one != other for one, other in zip(before, after, strict=True)) == 1 and "too few" in made[0].notes[-1]
    empty = made[0].config.parent / manifest["teachers"][before.index(max(before, key=before.count))]["path"]
    assert np.array_equal(stock_outputs(empty, x)[0], stock_outputs(made[0].auxiliary, x)[0])


@pytest.mark.parametrize("build", [lambda: nn.Linear(4, 3), own_network])
def test_dp_sgd_sums_clipped_gradients_and_drops_those_that_are_not_finite(build):
    head, (x, y) = seeded(build).eval(), blobs(9, 3)
    x[::2] /= 50
    expected, shares = 0, dp_sgd.row_shares("aabbbcdefg")
    for row, label, share in zip(x, y, [1 / 2] * 2 + [1 / 3] * 3 + [1] * 4, strict=True):
        loss = F.cross_entropy((exact := copy.deepcopy(head).double())(row[None].double()), label[None])
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(exact.parameters()))])
        expected = expected + share * gradient / max(1, gradient.norm())
    found = dp_sgd.clipped_sum(head, torch.cat([x, torch.full((1, 4), math.nan)]), torch.cat([y, y[:1]]), shares)
    assert torch.allclose(found, expected, atol=1e-5)


def test_dp_sgd_is_charged_each_time_and_then_answers_without_noise(tmp_path, monkeypatch):
    data_set, steps, noised = create_data_set("d", tmp_path / "ledger", epsilon=5), [], private_noise.noised
    write, spent_when_written = Writer.teacher, []
    monkeypatch.setattr(Writer, "teacher", lambda *given: spent_when_written.append(spent(data_set)) or write(*given))
    settings = {"data_set": data_set, "classes": 3, "dp_sgd_epsilon": 5.0, "epochs": 12, "rate": 0.2}
    settings |= {"architecture": seeded(lambda: nn.Linear(4, 3)), "subjects": range(240)}

    def ctrl_c(progress):
        if progress.done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_teachers(PUBLIC, SENSITIVE, tmp_path / "t", progress=ctrl_c, **settings)
    assert spent(data_set) == 0 and not list(tmp_path.rglob("*.onnx"))
    monkeypatch.setattr(private_noise, "noised", lambda *given: steps.append(given[1]) or noised(*given))
    made = train_teachers(PUBLIC, SENSITIVE, tmp_path / "t", **settings)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp_accounting.GaussianDpEvent(1 / steps[0]), 12)
    assert len(steps) == 12 and len(set(steps)) == 1 and accountant.get_epsilon(1e-5) == pytest.approx(5, abs=5e-3)
    assert spent_when_written == [pytest.approx(mu_of(5, 1e-5) ** 2)]
    with pytest.raises(errors.BudgetExhausted):
        train_teachers(PUBLIC, SENSITIVE, tmp_path / "t", force=True, **settings)
    assert len(steps) == 12
    x, y = blobs(90, 2)
    with serve(made.config) as server, connect(server.address) as model:
        teachers, answer = model.teachers, model.teachers.query(x, "probabilities")
        with pytest.raises(errors.InvalidArgument, match="trained at epsilon 5"):
            distill(model, "mlp", PUBLIC, 4.9)
        student = distill(model, "mlp", PUBLIC, 5.0, held_out=(x, y), steps=60, answers=tmp_path / "answers")
        assert student.epsilon == 5 and student.rows == 58 and student.accuracy.overall > 0.8
        assert answer.sd == 0 and (answer.values.argmax(1) == y).float().mean() > 0.85
        assert teachers.about.training_epsilon == pytest.approx(5) == teachers.budget.epsilon_spent
    assert len(steps) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subjects": range(7)}, "7 subject ids for 240"),
        ({"subjects": ["a"] * 239 + [" "]}, "row 239 has no subject"),
        ({"subjects": [1.0] * 239 + [math.nan]}, "row 239 has no subject"),
        ({"subjects": "patient"}, "named columns"),
        ({"subjects": "missing.txt"}, "cannot read"),
        ({"classes": 2}, "has the label 2"),
        ({"classes": 1}, "from 2"),
        ({"teachers": 0}, "from 1 to"),
        ({"teachers": 3, "dp_sgd_epsilon": 1.0}, "one teacher"),
        ({"architecture": "vit"}, "no architecture"),
        ({"architecture": nn.Linear(5, 3)}, "fails on rows"),
        ({"architecture": nn.Linear(4, 2)}, "each of 3 classes"),
        ({"hint": "nowhere"}, "no layer"),
        ({"sensitive": SENSITIVE[0]}, "needs one label"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, data_set, change, message):
    settings = {"sensitive": SENSITIVE, "subjects": range(240), "classes": 3} | change
    with pytest.raises(errors.InvalidArgument, match=message):
        train_teachers(PUBLIC, out=tmp_path / "t", data_set=data_set, **settings)
    assert not (tmp_path / "t").exists()


def test_brought_teachers_may_be_scikit_learns_but_must_share_the_classes(tmp_path, data_set):
    from skl2onnx import to_onnx
    from sklearn.tree import DecisionTreeClassifier

    x, y = (part.numpy() for part in SENSITIVE)
    trees = [
        DecisionTreeClassifier(random_state=0).fit(x[rows], y[rows]) for rows in (slice(99), slice(99, 240), slice(2))
    ]
    for number, tree in enumerate(trees):
        onnx.save(to_onnx(tree, x[:1], target_opset={"": 20, "ai.onnx.ml": 3}), tmp_path / f"{number}.onnx")
    files = sorted(tmp_path.glob("*.onnx"))
    with pytest.raises(errors.BadModel, match="whole public list of classes"):
        bring_teachers(files, data_set, tmp_path / "t")
    with asking(bring_teachers(files[:2], data_set, tmp_path / "t")) as teachers:
        answer = teachers.query(PUBLIC[0], "probabilities", mu=100)
    expected = np.mean([tree.predict_proba(PUBLIC[0].numpy()) for tree in trees[:2]], 0)
    assert answer.values.numpy() == pytest.approx(expected, abs=6 * answer.sd)
    values = write_graph(
        tmp_path / "v.onnx", "g (float[n, 4] x) => (float[n, 1] y) { y = ReduceMax(x, a) }", {"a": [1]}
    )
    with pytest.raises(errors.BadModel, match="must be a classifier"):
        bring_teachers([values], data_set, tmp_path / "v")


def test_check_says_when_the_teachers_are_too_few(tmp_path):
    data_set = create_data_set("d", tmp_path / "ledger", epsilon=8)
    for count, warned in ((1, True), (6, False)):
        report = check(bring_teachers(teacher_files(tmp_path, weights(count)), data_set, tmp_path / str(count)))
        assert not report.problems and ("too few to teach" in report.private[0].notes[-1]) == warned


def test_a_teacher_that_is_paid_for_is_published_in_spite_of_ctrl_c_or_a_second_run(tmp_path, data_set, monkeypatch):
    settings = {"data_set": data_set, "classes": 3, "dp_sgd_epsilon": 5.0, "epochs": 1, "subjects": range(240)}
    settings["architecture"] = seeded(lambda: nn.Linear(4, 3))
    write = Writer.teacher

    def disturbed(*given):
        monkeypatch.setattr(Writer, "teacher", write)
        with pytest.raises(errors.BadFile, match="another run is writing"):
            train_teachers(PUBLIC, SENSITIVE, tmp_path / "t", **settings)
        signal.raise_signal(signal.SIGINT)
        return write(*given)

    monkeypatch.setattr(Writer, "teacher", disturbed)
    with pytest.raises(KeyboardInterrupt):
        train_teachers(PUBLIC, SENSITIVE, tmp_path / "t", **settings)
    assert spent(data_set) == pytest.approx(mu_of(5, 1e-5) ** 2)
    with asking(tmp_path / "t" / "oracle.toml") as teachers:
        assert teachers.about.training_epsilon == pytest.approx(5)


def test_a_damaged_auxiliary_teacher_is_refused_before_anything_is_spent(tmp_path, data_set):
    head = seeded(lambda: nn.Linear(4, 3))
    settings = {"data_set": data_set, "classes": 3, "subjects": "each-row", "teachers": 6, "architecture": head}
    made = train_teachers(PUBLIC, SENSITIVE, tmp_path / "t", epochs=1, **settings)
    stored = onnx.load(made.auxiliary).graph.initializer[0].raw_data
    (tmp_path / "damaged.onnx").write_bytes(made.auxiliary.read_bytes().replace(stored, bytes(len(stored))))
    with serve(made.config) as server, connect(server.address) as model:
        with pytest.raises(errors.BadFile, match="as its checksum shows"):
            distill(model, "mlp", PUBLIC, 50.0, method="rona", auxiliary=tmp_path / "damaged.onnx", steps=2)
        assert spent(data_set) == 0
        assert distill(model, "mlp", PUBLIC, 50.0, method="rona", auxiliary=made.auxiliary, steps=2).queries
