"""Every loss through a real server, beside NumPy and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from graphs import CONV, LINEAR, linear
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from support import served, write_graph

from zoracle.oracle import check
from zoracle.protos.errors import InvalidArgument, ModelFailed, NotPermitted, WrongShape

ENDINGS = {
    "Identity": lambda z: z,
    "Softmax": lambda z: special.softmax(z, 1),
    "LogSoftmax": lambda z: special.log_softmax(z, 1),
    "Sigmoid": special.expit,
}
X = np.random.default_rng(0).normal(size=(9, 6)).astype(np.float32)


def logits(x, weights=LINEAR):
    return x.astype(np.float64) @ weights["w"] + weights["b"]


def bernoulli(z, t):
    return -(t * special.log_expit(z) + (1 - t) * special.log_expit(-z))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


@pytest.fixture(scope="module", params=ENDINGS)
def ending(request):
    return request.param


@pytest.fixture(scope="module")
def scored(ending, tmp_path_factory):
    path = linear(tmp_path_factory.mktemp("losses") / "m.onnx", f"y = {ending}(z)")
    with served(path, tunable="b", share_outputs=True, precision="float32") as model:
        yield model


@given(seed=st.integers(0, 2**32), rows=st.integers(1, 9), spread=st.sampled_from([0.1, 1, 10]))
def test_each_loss_and_its_differences(scored, ending, seed, rows, spread):
    generator = np.random.default_rng(seed)
    x = (spread * generator.normal(size=(rows, 6))).astype(np.float32)
    y, soft, own = generator.integers(4, size=rows), generator.dirichlet(np.ones(4), rows), np.arange(rows)
    cases = [
        ("cross_entropy", y, lambda z: -special.log_softmax(z, 1)[own, y]),
        ("cross_entropy", soft, lambda z: -(soft * special.log_softmax(z, 1)).sum(1)),
        ("kl", soft, lambda z: special.rel_entr(soft, special.softmax(z, 1)).sum(1)),
        ("margin", y, lambda z: np.array([np.delete(r, n).max() - r[n] for r, n in zip(z, y, strict=True)])),
        ("error_rate", y, lambda z: 1.0 * (z.argmax(1) != y)),
        ("mse", soft, lambda z: ((ENDINGS[ending](z) - soft) ** 2).mean(1)),
        ("binary_cross_entropy", soft, lambda z: bernoulli(z, soft).mean(1)),
    ]
    loss, targets, reference = cases[seed % (len(cases) - ("Softmax" in ending))]
    z = logits(x)
    assert_close(scored.outputs(x), ENDINGS[ending](z))
    assert_close(scored.loss(x, targets, loss=loss), reference(z))
    found = scored.differences(x, targets, coordinates={"b": [2]}, mu=0.5, per_row=True, loss=loss)["b"][0]
    assert_close(found, reference(z + np.array([0, 0, 0.5, 0])) - reference(z))


def test_the_default_loss_follows_the_output(scored, ending):
    assert scored.description.losses[0] == ("binary_cross_entropy" if ending == "Sigmoid" else "cross_entropy")
    assert ("binary_cross_entropy" in scored.description.losses) == ("Softmax" not in ending)


@pytest.mark.parametrize(("last", "options"), [("Sigmoid", {}), ("Identity", {"output_kind": "logits"})])
def test_one_output_makes_two_classes(last, options, tmp_path):
    weights, y = {"w": LINEAR["w"][:, :1], "b": LINEAR["b"][:1]}, np.arange(9) % 2
    z = logits(X, weights)[:, 0]
    with served(linear(tmp_path / "m.onnx", f"y = {last}(z)", weights=weights), **options) as model:
        assert model.predict(X).tolist() == (z > 0).tolist()
        for loss in ("cross_entropy", "binary_cross_entropy"):
            assert_close(model.loss(X, y, loss=loss), bernoulli(z, y))


def test_a_mask_gets_no_second_sigmoid_and_no_broadcast_targets(tmp_path):
    text = "g (float[N,2,H,W] x) => (float[N,4,?,?] y) { c = Conv(x, k)\n y = Sigmoid(c) }"
    path, x = write_graph(tmp_path / "m.onnx", text, {"k": CONV["k"] / 4}), torch.tensor(X).view(1, 2, 3, 9)
    z = torch.conv2d(x, torch.tensor(CONV["k"] / 4)).double().numpy()
    mask = 1.0 * (np.arange(z.size).reshape(z.shape) % 3 == 0)
    with served(path) as model:
        assert_close(model.loss(x, mask, loss="binary_cross_entropy"), bernoulli(z, mask).mean((1, 2, 3)))
        assert_close(model.loss(x, mask), ((special.expit(z) - mask) ** 2).mean((1, 2, 3)))
        spent = model.spent
        with pytest.raises(WrongShape):
            model.loss(x, mask[..., :1])
        assert model.spent == spent


def test_outputs_are_served_only_if_allowed(tmp_path):
    with served(linear(tmp_path / "m.onnx")) as model:
        with pytest.raises(NotPermitted):
            model.outputs(X)
        model.backend.description = replace(model.description, outputs_shared=True)  # past the client's own check
        with pytest.raises(NotPermitted):
            model.outputs(X)
        with pytest.raises(InvalidArgument, match="it offers cross_entropy"):
            model.loss(X, [0] * 9, loss="hinge")
        assert model.spent == 0


def test_the_owners_own_loss(tmp_path):
    linear(tmp_path / "m.onnx", "y = Softmax(z)")
    (tmp_path / "own.py").write_text(
        "def absolute(outputs, targets):\n    return targets.sub_(outputs).abs().sum(1)\n"
        "def averaged(outputs, targets):\n    return (outputs - targets).mean()\n"
    )
    (tmp_path / "oracle.toml").write_text(
        '[models.m]\nfile = "m.onnx"\ntunable = "b"\nprecision = "float32"\nloss = "absolute"\n'
        'losses = { absolute = "own.py:absolute", averaged = "own.py:averaged" }\n'
    )
    targets = np.eye(4)[np.arange(9) % 4]

    def reference(shift):
        return np.abs(special.softmax(logits(X) + shift, 1) - targets).sum(1)

    with served(tmp_path / "oracle.toml") as model:
        assert_close(model.loss(X, targets), reference(0))
        found = model.differences(X, targets, coordinates={"b": range(4)}, mu=0.1, per_row=True)["b"]
        assert_close(found, [reference(0.1 * unit) - reference(0) for unit in np.eye(4)])
        with pytest.raises(ModelFailed, match="one number for each row"):
            model.loss(X, targets, loss="averaged")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"losses": {"mse": "math:sqrt"}}, "built in"),
        ({"losses": {"own": "missing.py:f"}}, "cannot load"),
        ({"losses": {"own": "math:pi"}}, "not a function"),
        ({"loss": "own"}, "this model has cross_entropy"),
    ],
)
def test_a_wrong_loss_setting_is_named(options, cause, tmp_path):
    (problem,) = check(linear(tmp_path / "m.onnx"), **options).problems
    assert cause in problem
