"""Files as people export them, served with no config, beside stock ONNX Runtime."""

import dataclasses
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from graphs import EXPORTS, LINEAR, linear, log_probabilities, rows_for, stock_losses
from onnxruntime import quantization
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from support import relative_error, seeded, served, stock_outputs, write_graph
from torch import nn

from zoracle.client import connect
from zoracle.oracle import check, serve
from zoracle.protos.errors import BadModel

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TABLE = np.random.default_rng(0).random((120, 6), np.float32)


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


def problem(path, **options):
    (only,) = check(path, **options).problems
    return only


@pytest.mark.parametrize("name", EXPORTS)
def test_losses_labels_and_differences_match_stock(name, tmp_path):
    export = EXPORTS[name]
    path, weight = export.write(tmp_path / "m.onnx"), "w" if "w" in export.weights else "k"
    with serve(path, tunable=weight, precision="float32") as server, connect(server.address) as model:
        assert model.description.path == export.path and model.description.independent_rows
        assert (server.models["m"].prepared.trial.fixed_rows is None) == export.freed
        for rows in (1, 7):
            x, y = rows_for(model.description, rows)
            expected = log_probabilities(path, x, export.gives, export.rows)
            assert_close(model.loss(x, y), F.nll_loss(expected, y, reduction="none"))
            assert torch.equal(model.predict(x), expected.argmax(1))
        found = model.differences(x, y, coordinates={weight: [1, 6]}, mu=0.25, per_row=True)[weight]
    for index, difference in zip((1, 6), found, strict=True):
        moved = export.weights[weight].copy()
        moved.flat[index] += 0.25
        other = dataclasses.replace(export, weights=export.weights | {weight: moved}).write(tmp_path / "moved.onnx")
        after, before = (stock_losses(file, x, y, export.gives, export.rows) for file in (other, path))
        assert_close(difference, after - before, 2e-5)


def test_a_softmax_that_underflows_still_gives_the_true_loss(tmp_path):
    path = linear(tmp_path / "m.onnx", "y = Softmax(z)")
    x, y = 100 * torch.from_numpy(TABLE[:9]), torch.arange(9) % 4
    with served(path) as model:
        expected = F.cross_entropy(x @ torch.tensor(LINEAR["w"]) + torch.tensor(LINEAR["b"]), y, reduction="none")
        assert expected.max() > 110
        assert_close(model.loss(x, y), expected, 1e-4)


def test_a_rewrite_that_mixes_rows_is_dropped_though_the_output_hides_it(tmp_path):
    ending = "m = ReduceMax<axes=[0]>(z)\n a = Add(z, m)\n s = Add(a, sure)\n y = Softmax(s)"
    weights = LINEAR | {"sure": np.array([60, 0, 0, 0], np.float32)}
    x, y = torch.from_numpy(TABLE[:5]), torch.arange(5) % 4
    with served(linear(tmp_path / "m.onnx", ending, rows=1, opset=17, weights=weights)) as model:
        logits = 2 * (x @ torch.tensor(LINEAR["w"]) + torch.tensor(LINEAR["b"])) + torch.tensor(weights["sure"])
        assert_close(model.loss(x, y), F.cross_entropy(logits, y, reduction="none"))


def test_fp16_is_computed_in_float32(tmp_path):
    weights = {name: value.astype(np.float16) for name, value in LINEAR.items()}
    path = write_graph(tmp_path / "m.onnx", "g (float16[N,6] x) => (float16[N,4] y) { y = Gemm(x, w, b) }", weights)
    x, y = torch.from_numpy(TABLE[:9]).half(), torch.arange(9) % 4
    with served(path, tunable="b", precision="float32") as model:
        assert_close(model.loss(x, y), stock_losses(path, x, y), 5e-3)
        slope = model.differences(x, y, coordinates={"b": range(4)}, mu=1e-4)["b"] / 1e-4
    assert relative_error(slope, (log_probabilities(path, x).exp() - F.one_hot(y)).mean(0)) < 1e-2


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._batches = iter([{"x": TABLE}])

    def get_next(self):
        return next(self._batches, None)


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
@pytest.mark.parametrize("gives", ["logits", "probabilities"])
def test_static_int8(form, gives, tmp_path):
    plain = linear(tmp_path / "plain.onnx", "y = Softmax(z)" if gives == "probabilities" else "y = Identity(z)")
    quantization.quantize_static(plain, path := tmp_path / "m.onnx", Calibration(), form)
    x, y = TABLE[:30], torch.arange(30) % 4
    with served(path) as model:
        assert model.description.independent_rows
        # Rounded probabilities do not quite sum to 1.
        assert_close(model.loss(x, y), F.cross_entropy(log_probabilities(path, x, gives), y, reduction="none"))


@pytest.mark.parametrize("rows", ["N", 1])
def test_dynamic_int8_mixes_only_the_rows_that_are_run_together(rows, tmp_path):
    plain = write_graph(
        tmp_path / "plain.onnx", f"g (float[{rows},6] x) => (float[{rows},4] y) {{ y = MatMul(x, w) }}", LINEAR
    )
    quantization.quantize_dynamic(plain, path := tmp_path / "m.onnx")
    x, y = TABLE[:9] * np.arange(1, 10, dtype=np.float32)[:, None], torch.arange(9) % 4
    with served(path) as model:
        assert model.description.independent_rows == (rows == 1)
        assert_close(model.loss(x, y), stock_losses(path, x, y, rows=1 if rows == 1 else None))


@pytest.mark.parametrize(
    ("ending", "repeatable"),
    [
        ("m = ReduceMean<axes=[0]>(z)\n y = Sub(z, m)", True),
        ("y = Softmax<axis=0>(z)", True),
        ("n = RandomNormalLike(z)\n y = Add(z, n)", False),
    ],
)
def test_mixed_rows_and_noise_are_found(ending, repeatable, tmp_path):
    (report,) = check(linear(tmp_path / "m.onnx", ending, opset=17)).models
    assert not report.description.independent_rows and report.description.repeatable == repeatable


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "estimator",
    [RandomForestClassifier(8), GradientBoostingClassifier(n_estimators=5), LogisticRegression(), MLPClassifier((5,))],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learn_classifiers(estimator, zipmap, classes, tmp_path):
    y = TABLE[:, :classes].argmax(1)
    estimator.set_params(random_state=0).fit(TABLE[:80], y[:80])
    onnx.save(to_onnx(estimator, TABLE[:1], options={"zipmap": zipmap}), path := tmp_path / "m.onnx")
    expected = -np.log(estimator.predict_proba(TABLE)[np.arange(len(y)), y].clip(1e-7))
    with served(path) as model:
        likely = torch.from_numpy(expected < 10)
        assert_close(model.loss(TABLE, y)[likely], torch.from_numpy(expected)[likely], 1e-4)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("estimator", [RandomForestClassifier(4, random_state=0), MLPClassifier((5,), random_state=0)])
def test_labels_that_are_not_column_numbers_are_never_taken_for_them(estimator, zipmap, tmp_path):
    def converted(labels):
        estimator.fit(TABLE, np.array(labels)[TABLE[:, :3].argmax(1)])
        onnx.save(to_onnx(estimator, TABLE[:1], options={"zipmap": zipmap}), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    path = converted([1, 2, 3])
    assert "labels are 1, 2, 3" in problem(path)
    with served(path, classes=[0, 1, 2]) as model:
        assert (model.predict(TABLE) + 1).tolist() == estimator.predict(TABLE).tolist()
    (report,) = check(converted(["ash", "elm", "oak"])).models
    assert "callers' labels 0 to 2 stand for the model's ash, elm, oak" in report.notes


def test_a_regressor_with_several_targets_is_not_a_classifier(tmp_path):
    forest = RandomForestRegressor(4, random_state=0).fit(TABLE, targets := 5 * TABLE[:, :2])
    onnx.save(to_onnx(forest, TABLE[:1]), path := tmp_path / "m.onnx")
    with served(path) as model:
        assert model.description.classes == 0
        assert_close(model.loss(TABLE, targets), torch.from_numpy((forest.predict(TABLE) - targets) ** 2).mean(1))


def test_torchs_default_exporter(tmp_path):
    def build():
        attention = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        layers = nn.Linear(6, 8), attention, nn.Flatten(), nn.Linear(24, 4)
        return nn.Sequential(*layers).eval()

    net, x, y = seeded(build), torch.from_numpy(TABLE).view(-1, 3, 6), torch.arange(40) % 4
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x[:1],), path := tmp_path / "m.onnx", verbose=False)
    with serve(path, tunable="0.*") as server, connect(server.address) as model:
        assert server.models["m"].prepared.trial.fixed_rows is None and model.description.path == "difference"
        assert list(model.description.tunable) == ["0.weight.T", "0.bias"]
        assert_close(model.loss(x, y), F.cross_entropy(net(x), y, reduction="none").detach())


def test_the_version_covers_side_files(tmp_path):
    model, path, side = onnx.load(linear(tmp_path / "m.onnx")), tmp_path / "m.onnx", tmp_path / "weights.bin"
    onnx.save(model, path, save_as_external_data=True, location=side.name, size_threshold=0)
    with served(path) as first:
        assert_close(first.loss(TABLE[:2], [0, 1]), stock_losses(path, TABLE[:2], [0, 1]))
    side.write_bytes(side.read_bytes()[::-1][:4] + side.read_bytes()[4:])
    assert check(path).models[0].description.version != first.description.version
    side.write_bytes(b"short")
    assert "weights.bin" in problem(path)
    side.unlink()
    assert "weights.bin" in problem(path)


@pytest.mark.parametrize("layout", ["NHWC", "batch of 1", "class token"])
def test_preprocessing_and_classes(layout, tmp_path):
    export = EXPORTS[layout]
    path, channels = export.write(tmp_path / "m.onnx"), 6 if layout == "class token" else 2
    mean, std = torch.linspace(0.2, 0.8, channels), torch.linspace(2, 3, channels)
    with served(path, scale=4, mean=mean.tolist(), std=std.tolist(), classes=[3, 0, 2]) as model:
        inputs, y = rows_for(model.description, 6)
        found = model.loss(inputs, y)
    (x,) = inputs.values()
    mean, std = (v[:, None, None] if layout == "batch of 1" else v for v in (mean, std))
    scores = log_probabilities(path, (4 * x - mean) / std, rows=export.rows)
    assert_close(found, F.cross_entropy(scores[:, [3, 0, 2]], y, reduction="none"))


def test_one_of_several_outputs(tmp_path):
    text = """g (float[N,6] x) => (float[N,6] features, float[N,4] scores)
        { features = Tanh(x)\n scores = Gemm(features, w, b) }"""
    path = write_graph(tmp_path / "m.onnx", text, LINEAR)
    assert "set output" in problem(path) and "features, scores" in problem(path, output="nope")
    with served(path, output="scores", share_outputs=True) as model:
        assert_close(model.outputs(TABLE), torch.from_numpy(stock_outputs(path, TABLE)[1]))


def test_an_output_that_could_be_misread_gets_a_note(tmp_path):
    def notes(*arguments, **options):
        return " ".join(check(linear(tmp_path / "m.onnx", *arguments, **options)).models[0].notes)

    assert "though they lie in 0..1" in notes("y = HardSigmoid(z)")
    assert "read as a plain value" in notes(weights={"w": LINEAR["w"][:, :1], "b": LINEAR["b"][:1]})
    assert "output_kind" not in notes()


def test_a_folded_mask_is_not_a_weight(tmp_path):
    weights = LINEAR | {"mask": np.array([0, 0, 0, -np.inf], np.float32)}
    path = linear(tmp_path / "m.onnx", "a = Add(z, mask)\n s = Softmax(a)\n y = Mul(s, z)", weights=weights)
    assert list(check(path, tunable="*").models[0].description.tunable) == ["w", "b"]


@pytest.mark.parametrize(
    ("ending", "options", "cause"),
    [
        ("y = Softmax(z)", {"output_kind": "logits"}, "the graph ends in probabilities"),
        ("y = Identity(z)", {"output_kind": "probabilities"}, "the model's outputs are not"),
        ("y = Identity(z)", {"classes": [0, 4]}, "from 0 to 3"),
        ("y = Identity(z)", {"classes": [1, 1]}, "distinct"),
        ("y = Identity(z)", {"mean": [1, 2, 3]}, "mean has 3 values"),
        ("y = Identity(z)", {"input_shapes": {"x": [5]}}, "the model has [6]"),
        ("y = Transpose(z)", {}, "one row for each input row"),
        ("y = Nonsense(z)", {}, "Nonsense"),
    ],
)
def test_wrong_settings_and_graphs_are_refused_with_their_cause(ending, options, cause, tmp_path):
    assert cause in problem(linear(tmp_path / "m.onnx", ending), **options)


def test_files_that_are_not_models_are_refused_with_their_cause(tmp_path):
    path, model = tmp_path / "m.onnx", onnx.load(linear(tmp_path / "m.onnx"))
    del model.opset_import[:]
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content, cause in ((model.SerializeToString(), "no opset"), (b"", "no nodes"), (pointer, "not an ONNX model")):
        path.write_bytes(content)
        with pytest.raises(BadModel, match=cause):
            serve(path)
