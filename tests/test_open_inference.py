"""`connect` to a stock Open Inference Protocol server, beside the same model in torch."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import LINEAR, normal
from inference_server import InferenceServer
from scipy import special
from support import relative_error, run_zoracle, served, write_graph

from zoracle.client import connect, evaluate, tune
from zoracle.core.probes import InputCoordinates
from zoracle.defense import certify
from zoracle.protos import errors

X, Y = torch.tensor(normal(50, 6)), torch.arange(50) % 4
W, B = torch.tensor(LINEAR["w"]), torch.tensor(LINEAR["b"])
LISTED = {"inputs": [("x", "FP32", [-1, 6])], "outputs": [("y", "FP32", [-1, 4])]}


def logits(inputs):
    (x,) = inputs.values()
    return x @ LINEAR["w"] + LINEAR["b"]


def giving(form=lambda z: z, **options):
    return InferenceServer(lambda inputs: {"y": form(logits(inputs))}, **LISTED | options)


def exact(x=X, y=Y):
    return F.cross_entropy(x @ W + B, y, reduction="none")


@contextlib.contextmanager
def connected(server, **options):
    with server.running() as address, connect(address, **options) as model:
        yield model


def refusal(error, server, **options):
    with pytest.raises(error) as caught, connected(server, **options) as model:
        model.loss(X, Y)
    return str(caught.value)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        lambda z: z,
        lambda z: special.softmax(z.astype(np.float64), 1),
        lambda z: special.log_softmax(z, 1),
        lambda z: special.softmax(z, 1)[..., None, None],
    ],
)
def test_losses_and_labels_whatever_the_output_holds(form, raw):
    with connected(server := giving(form, raw=raw)) as model:
        torch.testing.assert_close(model.loss(X, Y), exact())
        assert torch.equal(model.predict(X), (X @ W + B).argmax(1))
        assert model.spent == sum(server.answered) == 109 and model.remaining is None


@pytest.mark.parametrize("shape", [[6], "6", "x=6", {"x": (6,)}])
def test_metadata_with_no_tensors(shape):
    server = giving(inputs=(), outputs=())
    assert "set input_shape (--input-shape)" in refusal(errors.InvalidArgument, server)
    assert "check input_shape" in refusal(errors.BadModel, server, input_shape="5")
    with connected(server, input_shape=shape) as model:
        torch.testing.assert_close(model.loss(X, Y), exact())


def test_several_inputs_and_outputs():
    def predict(inputs):
        return {"hidden": inputs["a"].reshape(-1, 6), "scores": logits({"x": inputs["a"].reshape(-1, 6)}) + inputs["n"]}

    server, declared = InferenceServer(predict), {"input_shape": "a=2,3,n=4", "input_dtype": "n=INT64"}
    n = torch.arange(200).view(50, 4) % 3
    assert "hidden, scores" in refusal(errors.BadModel, server, **declared)
    with connected(server, output="scores", **declared) as model:
        found = model.loss({"a": X.view(-1, 2, 3), "n": n}, Y)
    torch.testing.assert_close(found, F.cross_entropy(X @ W + B + n, Y, reduction="none"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_shape": "7"}, "the server lists [rows, 6]"),
        ({"input_shape": "six"}, "input_shape is 'six'"),
        ({"input_shape": "z=6"}, "no input 'z'"),
        ({"input_dtype": "int64"}, "lists it as float32"),
        ({"input_dtype": "real"}, "input_dtype is 'real'"),
        ({"output": "z"}, "the model has y"),
        ({"output_kind": "odds"}, "no output kind 'odds'"),
        ({"output_kind": "probabilities"}, "the model's outputs are not"),
    ],
)
def test_a_wrong_declaration_is_named(options, cause):
    assert cause in refusal(errors.InvalidArgument, giving(), **options)


def test_an_oracle_takes_no_declarations(server):
    with pytest.raises(errors.InvalidArgument, match="leave out output"):
        connect(server.address, output="y")
    with pytest.raises(TypeError, match="outptu"):
        connect(server.address, outptu="y")


def test_an_output_that_is_not_what_it_seems_is_never_misread():
    assert "set output_kind" in refusal(errors.BadModel, giving(special.expit))
    with connected(giving(special.expit), output_kind="sigmoids") as model:
        expected = F.binary_cross_entropy_with_logits(X @ W + B, F.one_hot(Y).float(), reduction="none").mean(1)
        torch.testing.assert_close(model.loss(X, F.one_hot(Y)), expected, atol=1e-4, rtol=1e-4)
    two_faced = giving(lambda z: special.softmax(z, 1) if len(z) < 9 else z)
    assert "was read as probabilities" in refusal(errors.BadModel, two_faced)


def test_labels_beside_the_scores_must_be_column_numbers():
    def labelling(names, scores=True):
        def predict(inputs):
            return {"label": np.array(names)[logits(inputs).argmax(1)]} | ({"y": logits(inputs)} if scores else {})

        return InferenceServer(predict, LISTED["inputs"])

    assert "column numbers" in refusal(errors.BadModel, labelling([1, 2, 3, 4]))
    hint = refusal(errors.BadModel, labelling([0, 1, 2, 3], scores=False))
    assert "predict_proba on MLServer" in hint and "PREDICT_PROBA=true" in hint
    for server, options in ((labelling([0, 1, 2, 3]), {}), (labelling([1, 2, 3, 4]), {"output": "y"})):
        with connected(server, **options) as model:
            torch.testing.assert_close(model.loss(X, Y), exact())


@pytest.mark.parametrize(
    ("limit", "largest"),
    [
        ({"most_rows": 1}, 1),
        ({"most_rows": 12}, 8),
        ({"message_bytes": 500}, 16),
        ({"inputs": [("x", "FP32", [4, 6])]}, 4),
    ],
)
def test_limits_that_are_fixed_or_not_stated(limit, largest):
    with connected(server := giving(**limit)) as model:
        spent = model.spent
        torch.testing.assert_close(model.loss(X, Y), exact())
        assert max(server.answered) == largest and model.spent == spent + len(X)


def strict(inputs, outputs):
    """As Triton serves `max_batch_size: 0`: tensors have the listed shapes, and no other axis."""

    def predict(given):
        assert all(want in (-1, size) for want, size in zip(inputs, given["x"].shape, strict=True))
        return {"y": (given["x"].reshape(-1, 6) @ LINEAR["w"][:, : outputs[-1]]).reshape(outputs)}

    return InferenceServer(predict, [("x", "FP32", inputs)], [("y", "FP32", outputs)])


@pytest.mark.parametrize(
    ("inputs", "outputs", "declared", "row"),
    [
        ([3, 2, 1], [4], None, (3, 2, 1)),
        ([3, 2, 1], [1, 4], None, (3, 2, 1)),
        ([6], [4], None, (6,)),
        ([1, 6], [4], None, (6,)),
        ([1, 3, 2, 1], [1, 4], None, (3, 2, 1)),
        ([3, 2, 1], [3], "3x2x1", (3, 2, 1)),
        ([-1, -1, 3], [4], "2x1x3", (2, 1, 3)),
        ([3, 2, 3], [3, 4], "2x3", (2, 3)),
    ],
)
def test_a_model_that_triton_does_not_batch(inputs, outputs, declared, row):
    if declared and inputs[0] > 0:
        assert "one image or 3 rows" in refusal(errors.InvalidArgument, strict(inputs, outputs))
    with connected(strict(inputs, outputs), input_shape=declared) as model:
        found = model.outputs(X[:7].view(7, *row))
    torch.testing.assert_close(found.view(7, -1), X[:7] @ W[:, : outputs[-1]])


def test_a_long_call_is_pinged_no_more_often_than_a_stock_server_allows(monkeypatch, sized):
    """At an oracle's pace, which is here the quickest that gRPC keeps, the server would hang up after 4 seconds."""
    monkeypatch.setattr("zoracle.client.backends.channels._ORACLE_PING_MS", 1000)
    with (
        mock.patch("grpc.insecure_channel", wraps=grpc.insecure_channel) as opening,
        connected(giving(lambda z: (time.sleep(sized(0, 6) * (len(z) == len(X))), z)[1])) as model,
    ):
        torch.testing.assert_close(model.loss(X, Y), exact())
    assert dict(opening.call_args.args[1])["grpc.keepalive_time_ms"] > 5 * 60_000


def test_a_call_ends_at_its_deadline():
    over = threading.Event()
    with giving(lambda z: (over.wait(), z)[1]).running() as address:
        try:
            with pytest.raises(errors.TimedOut, match="deadline"):
                connect(address, deadline=0.1)
        finally:
            over.set()


def test_a_batch_beyond_the_default_message_size():
    x, y = X.repeat(4000, 1), Y.repeat(4000)
    with connected(giving()) as model:
        torch.testing.assert_close(model.loss(x, y), exact(x, y))


def test_a_bad_row_is_an_error_and_does_not_shrink_later_batches():
    def picky(z):
        assert np.abs(z).max() < 100, "out of range"
        return z

    with connected(server := giving(picky)) as model:
        with pytest.raises(errors.ModelFailed, match="out of range"):
            model.loss(torch.cat([X[:-1], 1e4 * X[-1:]]), Y)
        assert model.spent == sum(server.answered)
        model.loss(X, Y)
        assert server.answered[-1] == len(X)


def test_rows_that_affect_one_another_are_never_split():
    with connected(giving(lambda z: z - z.mean(0), most_rows=20)) as model:
        z = X[:20] @ W + B
        assert not model.description.independent_rows
        torch.testing.assert_close(model.loss(X[:20], Y[:20]), F.cross_entropy(z - z.mean(0), Y[:20], reduction="none"))
        with pytest.raises(errors.ModelFailed, match="was not split"):
            model.loss(X, Y)
    with connected(giving(lambda z: z + np.random.default_rng().normal(size=z.shape))) as model:
        assert not model.description.repeatable


def test_the_budget_is_the_callers_own():
    with connected(server := giving(), budget=70) as model:
        model.loss(X, Y)
        assert model.remaining == 11
        with pytest.raises(errors.BudgetExhausted):
            model.loss(X, Y)
        # Probes become several passes, and none may be spent on a query that cannot be finished.
        with pytest.raises(errors.BudgetExhausted):
            model.differences(X[:4], Y[:4], probes=InputCoordinates("x", torch.arange(6)))
        assert sum(server.answered) == 59


def test_choosing_the_model():
    assert "has a, b" in refusal(errors.UnknownModel, giving(models=("a", "b")))
    assert "set model" in refusal(errors.UnknownModel, giving(models=None))
    assert "Model c not found" in refusal(errors.UnknownModel, giving(), model="c")
    with connected(server := giving(models=None), model="m") as model:
        server.version = "2"
        with pytest.raises(errors.UnknownModel, match="version 1"):
            model.predict(X)


def test_a_server_that_is_lost_or_speaks_neither_protocol():
    with giving().running() as address:
        model = connect(address)
    with model, pytest.raises(errors.Unreachable):
        model.predict(X)
    other = grpc.server(ThreadPoolExecutor(1))
    port = other.add_insecure_port("127.0.0.1:0")
    other.start()
    with pytest.raises(errors.Unreachable, match="does not speak"):
        connect(f"127.0.0.1:{port}")
    other.stop(0)


def test_backward_matches_autograd():
    found, expected = (torch.ones(6, requires_grad=True) for _ in range(2))
    with connected(server := giving(most_rows=64)) as model:
        model.loss(X * found, Y).mean().backward()
        assert model.spent == sum(server.answered)
    exact(X * expected).mean().backward()
    assert relative_error(found.grad, expected.grad.double()) < 2e-2


def test_tune_evaluate_and_the_command_line(tmp_path):
    clean = torch.tensor(normal(400, 6))
    data, server = (clean + 1.5, (clean @ W + B).argmax(1)), giving(inputs=(), outputs=())
    np.savez(tmp_path / "data.npz", x=data[0], y=data[1])
    with server.running() as address:
        with connect(address, input_shape=[6]) as model:
            tuned = tune(model, data, budget=20_000)
            before, after = evaluate(model, data), evaluate(model.using(tuned.plugin), data)
            assert tuned.evaluations <= 20_000 and model.spent == sum(server.answered)
        tuned.plugin.save(plugin := tmp_path / "plugin")
        options = "--input-shape", 6, "--input-dtype", "float32", "--output", "y", "--output-kind", "logits"
        done = run_zoracle("eval", address, "--data", tmp_path / "data.npz", "--plugin", plugin, "--json", *options)
    assert before.accuracy < 0.7 and after.accuracy > 0.9
    assert json.loads(done.stdout)["accuracy"] == after.accuracy


def test_certificates_are_those_that_an_oracle_gives(tmp_path):
    text = "linear (float[N, 6] x) => (float[N, 4] y) { z = MatMul(x, w)  y = Add(z, b) }"
    with connected(giving()) as stock, served(write_graph(tmp_path / "m.onnx", text, LINEAR)) as oracle:
        found, wanted = (certify(model, X[:6], sigma=0.3, n=300, seed=0) for model in (stock, oracle))
    assert found.radii.max() > 0.3 and torch.equal(found.radii, wanted.radii)
