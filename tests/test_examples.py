"""Everything in examples/ runs. What would be downloaded is made up, and small."""

import asyncio
import gzip
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import example, served, stock_outputs
from torch import nn

from zoracle.client import evaluate
from zoracle.oracle import serve

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pixels(name, rows, *shape):
    np.savez(
        name, x=np.random.default_rng(0).integers(256, size=(rows, *shape), dtype=np.uint8), y=np.arange(rows) % 10
    )
    return name


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_no_example_is_left_out():
    tests = "".join(file.read_text("utf-8") for file in Path(__file__).parent.glob("*.py"))
    assert [file.name for file in EXAMPLES.rglob("*.*py*") if file.suffix != ".pyc" and file.stem not in tests] == []


def test_the_notebook(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # so the kernel is this Python, and not one of the user's
        monkeypatch.setenv(variable, str(tmp_path))
    notebook = nbclient.execute(nbformat.read(EXAMPLES / "tour.ipynb", 4), cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    before, tuned, plain, defended = percentages("".join(output.get("text", "") for output in outputs))
    assert tuned > before + 20 and defended > plain
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2


def test_digits_and_compare_losses(samples, capsys):
    with served(samples / "model.onnx") as model:
        assert evaluate(model, samples / "test.npz").accuracy > 0.9 > evaluate(model, samples / "faded.npz").accuracy
    with pytest.raises(SystemExit, match="exists"):
        example("digits.py", samples)
    with pytest.raises(SystemExit) as ended:
        example("compare_losses.py", samples / "model.onnx")
    assert not ended.value.code and "difference path" in capsys.readouterr().out


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    example("forest.py", file := tmp_path_factory.mktemp("forest") / "forest.onnx")
    return file


def test_front_end(forest, capsys):
    with serve(forest) as server:
        example("front_end.py", server.address)
    clean, faded, mended = percentages(capsys.readouterr().out)
    assert faded + 25 < mended < clean + 3


def test_the_mlserver_runtime(forest, monkeypatch):
    """MLServer's pins conflict with ours, so a stand-in takes the place of its classes."""

    async def get_model_uri(settings):
        return str(forest.with_name(settings["parameters"]["uri"]))

    codec = SimpleNamespace(decode_input=lambda tensor: tensor.data, encode_output=lambda name, values: values)
    stand_in = {"MLModel": SimpleNamespace, "NumpyCodec": codec, "InferenceRequest": dict, "InferenceResponse": dict}
    for module in ("", ".codecs", ".types", ".utils"):
        monkeypatch.setitem(sys.modules, f"mlserver{module}", SimpleNamespace(**stand_in, get_model_uri=get_model_uri))
    settings = json.loads((EXAMPLES / "mlserver" / "model-settings.json").read_text())
    model = example("mlserver/runtime.py")["OnnxModel"](name="forest", settings=settings)
    x = np.random.default_rng(0).random((3, 64), np.float32)
    request = SimpleNamespace(inputs=[SimpleNamespace(name=settings["inputs"][0]["name"], data=x)], outputs=None)
    assert asyncio.run(model.load())
    np.testing.assert_array_equal(asyncio.run(model.predict(request))["outputs"][1], stock_outputs(forest, x)[1])


def test_fade_and_quantise(net_file):
    example("fade.py", pixels("pixels.npz", 16, 8, 8, 1), "faded.npz")
    x = np.load("faded.npz")["x"].transpose(0, 3, 1, 2)
    example("quantise.py", net_file, "pixels.npz", "int8.onnx")
    gap = np.abs(stock_outputs("int8.onnx", x)[0] - stock_outputs(net_file, x)[0]).max()
    assert (x.min(), x.max()) == (0.375, 0.625) and 0 < gap < 0.05


def test_fashion():
    data = np.load(pixels("pixels.npz", 20, 28, 28))
    for part in ("train", "t10k"):
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + data["x"].tobytes()))
        Path(f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(data["y"].tolist())))
    example("fashion.py", ".", 5)
    with served("cnn.onnx") as model:
        assert evaluate(model, "test.npz").rows == 20 and (np.load("train.npz")["x"] == data["x"]).all()


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 2)

    def forward(self, input_ids, attention_mask):
        return (self.table(input_ids) * attention_mask[..., None]).sum(1)


def test_export_hugging_face_and_reviews(monkeypatch):
    def tokenise(texts, padding, max_length, return_tensors):
        ids = np.array([[len(text)] * max_length for text in np.atleast_1d(texts)])
        convert = torch.tensor if return_tensors == "pt" else np.array
        return {"input_ids": convert(ids), "attention_mask": convert(ids // ids)}

    made = {"AutoTokenizer": tokenise, "AutoModelForSequenceClassification": Words()}
    made["AutoModelForImageClassification"] = nn.Sequential(nn.AvgPool2d(224), nn.Flatten(), nn.Linear(3, 1000))
    hub = {name: SimpleNamespace(from_pretrained=lambda _, one=one: one) for name, one in made.items()}
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(**hub))
    example("export_hugging_face.py", ".", "vit", "distilbert")
    example("reviews.py", "reviews.npz")
    with served("distilbert.toml") as words, served("vit.toml") as images:
        assert evaluate(words, "reviews.npz").rows == 240 and images.description.classes == 10


@pytest.fixture
def hub(monkeypatch):
    from torchvision.models import resnet18

    save_file(resnet18().state_dict(), "resnet18.safetensors")
    monkeypatch.setitem(
        sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=lambda *_: "resnet18.safetensors")
    )


def test_resnet18_trunk(hub):
    assert example("resnet18_trunk.py")["trunk"](32)(torch.rand(2, 3, 8, 8)).shape == (2, 512)


SLOW = {"single": 2, "labels": 3, "methods": 6, "unseen": 2, "cifar": 5}


@pytest.mark.full
@pytest.mark.parametrize(("job", "students"), SLOW.items())
def test_measure_privacy(job, students, request, capsys):
    if job == "cifar":
        request.getfixturevalue("hub")
    data = pixels("pixels.npz", *((700, 8, 8, 3) if job == "cifar" else (400, 8, 8)))
    example("measure_privacy.py", job, "--train", data, "--test", data, "--public", 150, "--steps", 2, "--seeds", 0)
    found = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(found) == students and all(0 <= line["accuracy"] <= 1 for line in found)
