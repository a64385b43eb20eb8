"""Denoisers, trained against a real oracle and judged with the hidden model's own file."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DETERMINISTIC, SIXTEEN_BITS, seeded, served, stock_outputs, write_graph
from torch import nn

from zoracle.bench import defense as benchmark
from zoracle.bench.classifiers import fitted
from zoracle.bench.demos import defend_demo, digits
from zoracle.bench.networks import digits_cnn
from zoracle.client import BudgetExhausted, InputProbing, InvalidArgument, NotPermitted, Plugin, connect, export
from zoracle.client.data import as_rows
from zoracle.client.data.views import Numbered
from zoracle.defense import DeepZeroDS, Focused, ZoAeDS, ZoDS, defend
from zoracle.defense.denoisers import Frame, built
from zoracle.defense.focused import _drawn
from zoracle.defense.lessons import Labels, Lessons
from zoracle.defense.recipe import Ground
from zoracle.oracle import apply, serve
from zoracle.protos.errors import BadFile, WrongShape

(TRAIN, TRAIN_LABELS), (TEST, TEST_LABELS) = digits()
SIGMA = 0.4
NOISY = TEST.repeat(4, 1, 1, 1) + SIGMA * torch.randn(1440, 1, 8, 8, generator=torch.Generator().manual_seed(0))
QUICK = {"sigma": SIGMA, "free_steps": 4, "held_out": 40, "denoiser": "dense"}


@pytest.fixture(scope="module")
def cnn():
    return seeded(lambda: fitted(digits_cnn(), TRAIN, TRAIN_LABELS, 150, 2e-2)).requires_grad_(False)


@pytest.fixture(scope="module")
def cnn_file(cnn, tmp_path_factory):
    return export(cnn, TRAIN, tmp_path_factory.mktemp("cnn") / "digits.onnx")


@pytest.fixture(scope="module")
def cnn_server(cnn_file):
    with serve(cnn_file, path="general", **DETERMINISTIC) as server:
        yield server


@pytest.fixture
def hidden(cnn_server):
    with connect(cnn_server.address) as model:
        yield model


@pytest.fixture
def narrow(cnn_file):
    with served(cnn_file, **SIXTEEN_BITS) as model:
        yield model


def accuracy(cnn, front):
    return float((cnn(front(NOISY)).argmax(1) == TEST_LABELS.repeat(4)).float().mean())


def test_the_default_learns_without_labels_and_the_owner_can_bake_it_in(cnn, cnn_file, tmp_path):
    told = []
    with served(cnn_file) as hidden:
        defended = defend(hidden, TRAIN, sigma=SIGMA, budget=120_000, free_steps=80, progress=told.append)
    assert defended.status == "finished" and hidden.spent == defended.evaluations <= told[0].quote <= 120_000
    after_free_steps = defended.history[80]
    assert defended.best.held_out_loss < 0.9 * after_free_steps.held_out_loss
    assert told[80].evaluations == told[2].evaluations, "free steps make no queries"

    (front,) = defended.plugin.front_ends
    assert accuracy(cnn, front) > accuracy(cnn, lambda x: x) + 0.08
    psnr = -10 * math.log10(F.mse_loss(front(NOISY), TEST.repeat(4, 1, 1, 1)))
    assert defended.fidelity.denoised == pytest.approx(psnr, abs=0.4) and psnr > defended.fidelity.noisy + 3
    assert defended.fidelity.noisy == pytest.approx(-20 * math.log10(SIGMA), abs=0.2)
    apply(cnn_file, defended.plugin, tmp_path / "robust.onnx")
    np.testing.assert_allclose(stock_outputs(tmp_path / "robust.onnx", NOISY)[0], cnn(front(NOISY)), atol=1e-3)


def test_the_mse_baseline_asks_nothing_even_of_a_model_without_losses(cnn_file):
    with served(cnn_file, queries="labels", path="general", budget=0) as model:
        defended = defend(model, (TRAIN, TRAIN_LABELS + 99), method="mse", **QUICK | {"free_steps": 60})
        with pytest.raises(NotPermitted, match="mse needs neither"):
            defend(model, TRAIN, **QUICK)
    assert (defended.status, defended.evaluations, model.spent) == ("finished", 0, 0)
    assert defended.fidelity.denoised > defended.fidelity.noisy + 5


def linear_denoiser():
    return seeded(lambda: nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 1, 3, padding=1)))


@pytest.mark.parametrize(
    ("method", "agreement"),
    [
        (ZoDS("cge", mu=1e-3), 0.999),
        (ZoDS(directions=512), 0.9),
        (ZoAeDS(code=32), 0.999),
        (DeepZeroDS(probes=39, mu=1e-3), 0.99),
        (Focused(focus=0, share=1, probing=InputProbing(mu=1e-3)), 0.9),
    ],
    ids=["zo-ds-cge", "zo-ds", "zo-ae-ds", "deepzero", "focused"],
)
def test_a_paid_step_in_16_bits_follows_backpropagation_at_its_stated_cost(cnn, narrow, method, agreement):
    spec, rows = narrow.description.inputs[0], Numbered(as_rows(TRAIN, narrow.description))
    ground = Ground(narrow, spec.name, TRAIN[:64], Frame(TRAIN[:64]), linear_denoiser(), 1000, 0)
    recipe = seeded(lambda: method.recipe(ground))
    lessons = Lessons(spec.name, SIGMA, 0, torch.device("cpu"))
    lesson = Labels(len(rows)).of(lessons.lesson(rows.take(torch.arange(16)), "", recipe.draws), narrow)
    assert torch.equal(lesson.labels, cnn(lesson.clean).argmax(1)) and torch.equal(lesson.clean[-16:], TRAIN[:16])
    assert (lesson.noisy - lesson.clean).std() == pytest.approx(SIGMA, rel=0.1)

    loss = recipe.train().measure(narrow, lesson, 0).mean().item()
    assert narrow.spent == 16 + recipe.cost(16)
    learnt = {name: weight for name, weight in recipe.named_parameters() if weight.grad is not None}
    denoised = recipe.front(lesson.noisy)
    exact = F.cross_entropy(cnn(denoised), lesson.labels)
    assert loss == pytest.approx(exact.item(), rel=1e-4) and not any("decoder" in name for name in learnt)
    wanted = torch.autograd.grad(
        exact + isinstance(method, Focused) * recipe.error(denoised, lesson), [*learnt.values()]
    )
    found, wanted = (torch.cat([x.flatten() for x in each]) for each in ([w.grad for w in learnt.values()], wanted))
    assert F.cosine_similarity(found, wanted, 0) > agreement and 0.5 < found.norm() / wanted.norm() < 1.5


@pytest.mark.parametrize("method", ["zo-ae-ds", DeepZeroDS(probes=20)], ids=["zo-ae-ds", "deepzero"])
def test_the_other_methods_run_whole_within_their_budget(hidden, method):
    defended = defend(hidden, TRAIN, method=method, budget=7000, **QUICK)
    assert defended.status == "finished" and 5000 < hidden.spent == defended.evaluations <= 7000
    assert defended.history[-1].loss > 0 and defended.history[4].loss is None


def test_a_run_that_is_stopped_anywhere_ends_as_one_that_was_not(hidden, cnn_server, tmp_path, monkeypatch):
    """The denoiser has batch statistics, which a step that is cut short has already moved."""
    module = seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Conv2d(4, 1, 1)))
    arguments = QUICK | {"budget": 8000, "denoiser": module}
    # Exporting is slow, and what would be exported is in the checkpoint.
    monkeypatch.setattr("zoracle.defense.defending.require_sound", lambda *_: None)
    monkeypatch.setattr("zoracle.client.training.run.Run._plugin", lambda _: Plugin(hidden.description.version))
    whole, ask, calls = defend(hidden, TRAIN, **arguments), type(hidden.backend).ask, []

    def interrupted(backend, query, request_id):
        answer = ask(backend, query, request_id)
        calls.append(query)
        if len(calls) in (2, 7, 16, 22):
            raise KeyboardInterrupt
        return answer

    monkeypatch.setattr(type(hidden.backend), "ask", interrupted)
    with connect(cnn_server.address) as again:
        runs = [defend(again, TRAIN, checkpoint=tmp_path / "run", **arguments) for _ in range(5)]
        assert [run.status for run in runs] == ["interrupted"] * 4 + ["finished"]
        assert again.spent == runs[-1].evaluations == whole.evaluations
        for name, values in whole.checkpoint.tensors.items():
            assert torch.equal(runs[-1].checkpoint.tensors[name], values), name
        longer = defend(again, TRAIN, checkpoint=tmp_path / "run", **arguments | {"budget": 12_000})
        assert whole.evaluations < longer.evaluations == again.spent <= 12_000
        for change in ({"sigma": 0.5}, {"denoiser": "dense"}, {"free_steps": 5}):
            with pytest.raises(BadFile, match="another"):
                defend(again, TRAIN, checkpoint=tmp_path / "run", **arguments | change)


def test_a_callers_autocast_changes_nothing(hidden, monkeypatch):
    monkeypatch.setattr("zoracle.client.training.run.Run._plugin", lambda _: Plugin(hidden.description.version))
    plain = defend(hidden, TRAIN, budget=6000, **QUICK)
    with torch.autocast("cpu", torch.bfloat16):
        within = defend(hidden, TRAIN, budget=6000, **QUICK)
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(within.checkpoint.tensors, plain.checkpoint.tensors, atol=0, rtol=0)


@given(st.lists(st.floats(0, 1), min_size=4, max_size=8), st.integers(2, 4))
@settings(max_examples=5)
def test_drawn_rows_give_an_unbiased_sum(sizes, count):
    sizes = torch.tensor(sizes)
    draws = seeded(lambda: [_drawn(sizes, count) for _ in range(1500)])
    total = sum(torch.zeros(len(sizes)).index_add(0, rows, weights * sizes[rows]) for rows, weights in draws)
    torch.testing.assert_close(total / 1500, sizes, atol=0.12, rtol=0)


def test_mistakes_are_refused_before_anything_is_spent(hidden):
    for change, error, cause in [
        ({"sigma": 64}, InvalidArgument, "run from 0 to 1"),
        ({"sigma": -1}, InvalidArgument, "sigma"),
        ({"method": "zods"}, InvalidArgument, "zo-ds"),
        ({"method": Focused(share=0)}, InvalidArgument, "share"),
        ({"method": ZoDS(rate=-1)}, InvalidArgument, "rate"),
        ({"method": "mse", "free_steps": 0}, InvalidArgument, "free_steps"),
        ({"denoiser": "resnet"}, InvalidArgument, "unet"),
        ({"denoiser": nn.Identity()}, InvalidArgument, "no parameters"),
        ({"denoiser": nn.Conv2d(1, 1, 3)}, WrongShape, r"into \[1, 6, 6\]"),
        ({"denoiser": nn.Conv2d(3, 3, 1)}, WrongShape, "must map"),
        ({"denoiser": nn.BatchNorm2d(1, track_running_stats=False)}, InvalidArgument, "mixes the rows"),
        ({"budget": 500}, BudgetExhausted, "too few"),
        ({"device": "tpu"}, InvalidArgument, "cuda"),
    ]:
        with pytest.raises(error, match=cause):
            defend(hidden, TRAIN, **QUICK | change)
    assert hidden.spent == 0


@settings(max_examples=8)
@given(st.integers(8, 37), st.integers(8, 37), st.sampled_from([1, 2, 3, 4, 6]), st.sampled_from(["chw", "hwc", "hw"]))
def test_built_in_denoisers_take_any_image_in_any_units(height, width, channels, layout):
    shape = tuple({"c": channels, "h": height, "w": width}[axis] for axis in layout)
    x = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))

    def denoised(name, gain, shift):
        sample = gain * x + shift
        frame = Frame(sample)
        assert frame.layout == layout
        denoiser = seeded(lambda: built(name, frame, sample, 0.25 * gain)).eval()
        seeded(lambda: [nn.init.normal_(weight, std=0.1) for weight in denoiser.parameters()])
        return (denoiser(sample) - shift) / gain

    for name in ("unet", "dncnn"):
        torch.testing.assert_close(denoised(name, 255, -100), denoised(name, 1, 0), atol=1e-3, rtol=1e-3)
        assert denoised(name, 1, 0).shape == x.shape


@pytest.mark.parametrize("options", [{}, SIXTEEN_BITS])
def test_a_table_with_a_second_input_gets_a_dense_denoiser(options, tmp_path):
    text = """two (float[N, 6] x, int64[N, 1] flip) => (float[N, 2] logits) {
        f = Cast<to=1>(flip)  a = MatMul(x, w)  logits = Mul(a, f) }"""
    # Only the first column is ever used, but the model leans on the others too, which noise exploits.
    weights = {"w": np.float32([[1, -1], *[[2, -2]] * 5])}
    signs = torch.tensor([1, -1]).repeat(100)
    data = {"x": F.pad(signs[:, None].float(), (0, 5)), "flip": signs.sort().values[:, None]}
    with served(write_graph(tmp_path / "two.onnx", text, weights), **options) as model:
        defended = defend(model, data, sigma=0.4, budget=6000, free_steps=30, method=Focused(head=True))
    assert defended.before.held_out_accuracy < 0.85 and defended.best.held_out_accuracy > 0.95
    assert defended.checkpoint.tensors["learner/recipe/head.weight"].shape == (2, 256)
    assert len(defended.fidelity.plot().axes) == 24


@pytest.mark.full
def test_the_benchmark_compares_methods_under_the_same_noise(cnn_file, tmp_path):
    training, certifying = {"free_steps": 30, "denoiser": "dense"}, {"n": 60, "n0": 10, "rows": 60}
    test = (TEST, TEST_LABELS)
    trial = benchmark.Trial(cnn_file, TRAIN, test, SIGMA, 30_000, 0, True, training=training, certifying=certifying)
    plain, default, reference = benchmark.compared(trial, ["undefended", "focused", "backpropagation"], tmp_path)
    assert min(default.accuracy[SIGMA], reference.accuracy[SIGMA]) > plain.accuracy[SIGMA]
    assert plain.certificates.secret == default.certificates.secret and 25_000 < default.evaluations <= 30_000


@pytest.mark.full
def test_the_demo_raises_certified_accuracy():
    outcome = defend_demo()
    assert outcome.after > outcome.before + 0.2
