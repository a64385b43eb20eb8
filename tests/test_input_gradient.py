"""Input probes, `backward()` through the oracle, and front-ends learnt that way."""

import copy

import numpy as np
import pytest
import scipy.fft
import torch
import torch.nn.functional as F
from support import relative_error, seeded, served, write_graph
from torch import nn

from zoracle.bench.demos import digits
from zoracle.client import FrontEndMethod, InputProbing, InvalidArgument, Plugin, evaluate, front_ends, tune
from zoracle.core.front_end import FrontEnd
from zoracle.core.probes import InputCoordinates
from zoracle.protos.errors import NoSignal


def exact_gradient(net, x, y, weights=1.0):
    x = x.detach().double().requires_grad_()
    (F.cross_entropy(copy.deepcopy(net).double()(x), y, reduction="none") * weights).sum().backward()
    return x.grad


def test_input_differences_are_real_passes_for_every_row(exact_model, net, batch):
    x, y = batch
    found = exact_model.differences(x, y, probes=InputCoordinates("input", torch.tensor([0, 27])), mu=0.3, per_row=True)
    moved = [x + 0.3 * F.one_hot(torch.tensor(index), 64).view(1, 8, 8) for index in (0, 27)]
    losses = torch.stack([F.cross_entropy(net(z), y, reduction="none") for z in (x, *moved)]).detach()
    torch.testing.assert_close(found, losses[1:] - losses[0], atol=1e-6, rtol=1e-3)
    assert exact_model.spent == 2 * 12


def test_backward_trains_a_local_module_as_autograd_would(model, net, batch):
    x, y = batch
    front = seeded(lambda: nn.Conv2d(1, 1, 3, padding=1))
    twin, weights = copy.deepcopy(front), torch.linspace(-1, 2, 12)
    (model.loss(front(x), y) * weights).sum().backward()
    (F.cross_entropy(copy.deepcopy(net)(twin(x)), y, reduction="none") * weights).sum().backward()
    assert relative_error(front.weight.grad, twin.weight.grad.double()) < 0.1  # some probes cross a kink


def test_probes_are_paid_for_only_when_a_gradient_is_taken(model, batch):
    x, y = batch[0].requires_grad_(), batch[1]
    model = model.probing(InputProbing(mu=1e-3))
    with torch.no_grad():
        assert not model.loss(x, y).requires_grad
    assert not model.loss(x.detach(), y).requires_grad
    loss = model.loss(x, y).mean()
    assert model.spent == 3 * 12
    loss.backward()
    assert model.spent == 3 * 12 + 64 * 12


def test_cosines_give_the_gradient_with_its_high_frequencies_removed(exact_model, net, batch):
    x, y = batch[0].requires_grad_(), batch[1]
    exact_model.probing(InputProbing(count=9, mu=1e-5)).loss(x, y).sum().backward()
    spectrum = scipy.fft.dctn(exact_gradient(net, x, y).numpy(), axes=(2, 3), norm="ortho")
    spectrum[..., 3:, :] = spectrum[..., 3:] = 0
    assert relative_error(x.grad, torch.from_numpy(scipy.fft.idctn(spectrum, axes=(2, 3), norm="ortho"))) < 1e-3
    assert exact_model.spent == 12 + 9 * 12


def test_a_basis_gives_the_projection_on_it(exact_model, net, batch):
    x, y = batch[0].requires_grad_(), batch[1]
    axes = torch.linalg.qr(seeded(lambda: torch.randn(64, 5))).Q.T
    basis = (axes * torch.arange(1.0, 6)[:, None]).view(5, 1, 8, 8)
    exact_model.probing(InputProbing(basis=basis, mu=1e-5, central=True)).loss(x, y).sum().backward()
    assert relative_error(x.grad.flatten(1), exact_gradient(net, x, y).flatten(1) @ (axes.T @ axes).double()) < 1e-3


def test_directions_are_unbiased_and_fresh_each_time(model, net, batch):
    x, y = batch[0].requires_grad_(), batch[1]
    model = model.probing(InputProbing("directions", 200, mu=1e-5))
    for _ in range(4):
        (model.loss(x, y).sum() / 4).backward()
    assert relative_error(x.grad, exact_gradient(net, x, y)) == pytest.approx((63 / 800) ** 0.5, rel=0.15)


def test_rows_that_depend_on_one_another_get_the_gradient_of_the_whole_batch(tmp_path):
    weight, x = seeded(lambda: (torch.randn(4, 3), torch.randn(5, 4)))
    text = """g (float[N, 4] x) => (float[N, 3] y) { a = Constant<value_ints = [0]>()
        m = ReduceMean(x, a) c = Sub(x, m) y = MatMul(c, w) }"""
    x, y = x.requires_grad_(), torch.tensor([0, 0, 0, 0, 1])
    with served(write_graph(tmp_path / "m.onnx", text, {"w": weight})) as model:
        model.probing(InputProbing(count=4000, mu=1e-4)).loss(x, y).sum().backward()
    (exact,) = torch.autograd.grad(F.cross_entropy((x - x.mean(0)) @ weight, y, reduction="sum"), x)
    assert relative_error(x.grad, exact.double()) < 0.12


def test_the_gradient_passes_through_a_plugins_front_end(model, net, batch):
    x, y = batch[0].requires_grad_(), batch[1]
    front = seeded(lambda: nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Tanh()))
    plugin = Plugin(model.description.version, front_ends=(FrontEnd.from_module("input", front, x),))
    model.using(plugin).probing(InputProbing(mu=1e-2, central=True)).loss(x, y).sum().backward()
    assert relative_error(x.grad, exact_gradient(nn.Sequential(front, net), x, y)) < 0.05


def staircase(path, weight, step):
    text = f"""g (float[N, {len(weight)}] x) => (float[N, {weight.shape[1]}] y) {{
        s = Div(x, step) r = Round(s) q = Mul(r, step) y = MatMul(q, w) }}"""
    return write_graph(path, text, {"w": weight, "step": step})


def test_calibration_finds_a_probe_size_for_a_staircase_whose_columns_differ_in_units(tmp_path):
    units = torch.tensor([1e-3, 1.0, 1.0, 50.0, 1e4, 1.0])
    weight, x, y = seeded(lambda: (torch.randn(6, 3) / 2, torch.randn(64, 6), torch.randint(3, (64,))))
    weight, x = weight / units[:, None], (x * units).requires_grad_()
    (smooth,) = torch.autograd.grad(F.cross_entropy(x @ weight, y), x)
    with served(staircase(tmp_path / "m.onnx", weight, units / 4)) as model:
        (tiny,) = torch.autograd.grad(model.probing(InputProbing(mu=1e-7)).loss(x, y).mean(), x)
        model.loss(x, y).mean().backward()
    assert (tiny == 0).float().mean() > 0.99
    assert relative_error(x.grad * units, (smooth * units).double()) < 0.4


def test_a_model_that_no_probe_moves_says_so(tmp_path):
    x = seeded(lambda: torch.rand(8, 6)).requires_grad_()
    with served(staircase(tmp_path / "m.onnx", torch.ones(6, 3), torch.tensor(1e4))) as model:
        with pytest.raises(NoSignal, match="no probe of input 'x'"):
            model.loss(x, torch.zeros(8).long()).mean().backward()
        assert x.grad is None


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Digits, as images, with nothing tunable."""
    (x, y), _ = digits()
    net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    optimiser = torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(100):
        optimiser.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimiser.step()
    text = "g (float[N, 1, 8, 8] x) => (float[N, 10] y) { f = Flatten(x) y = Gemm<transB = 1>(f, w, b) }"
    weights = {"w": net[1].weight.detach(), "b": net[1].bias.detach()}
    return write_graph(tmp_path_factory.mktemp("front") / "m.onnx", text, weights)


PATTERN = seeded(lambda: torch.randn(1, 8, 8))


@pytest.mark.parametrize(
    ("method", "shift"),
    [
        ("auto", lambda x: x / 4 + 0.6),
        ("affine", lambda x: x * (1 + PATTERN.tanh() / 2) + PATTERN / 2),
        ("prompt", lambda x: x + PATTERN / 2),
        (FrontEndMethod(seeded(lambda: nn.Conv2d(1, 1, 1)), rate=0.1), lambda x: 1 - x),
    ],
    ids=["colour", "affine", "prompt", "module"],
)
def test_tune_learns_a_front_end_where_nothing_is_tunable(classifier, method, shift, tmp_path):
    train, test = digits()
    with served(classifier) as model:
        clean, shifted = (evaluate(model, (x, test[1])).accuracy for x in (test[0], shift(test[0])))
        tuned = tune(model, (shift(train[0]), train[1]), budget=80_000, method=method)
        tuned.plugin.save(tmp_path / "plugin")
        after = evaluate(model.using(tmp_path / "plugin"), (shift(test[0]), test[1])).accuracy
    assert clean - shifted > 0.15 and after - shifted > 0.6 * (clean - shifted)
    assert tuned.evaluations <= 80_000 and not tuned.plugin.offset


@pytest.mark.parametrize(("layout", "shape"), [("chw", (3, 8, 9)), ("hwc", (8, 9, 3)), ("hw", (8, 9))])
def test_built_in_front_ends_start_as_the_identity(layout, shape):
    x = torch.from_numpy(np.random.default_rng(0).normal(5, 3, (7, *shape))).float()
    for front in (front_ends.Colour(x, layout), front_ends.Affine(x), front_ends.Prompt(x)):
        torch.testing.assert_close(front(x), x)


def test_weight_methods_say_what_to_use_where_nothing_is_tunable(classifier):
    with served(classifier) as model, pytest.raises(InvalidArgument, match="front-end"):
        tune(model, digits()[0], method="deepzero")
