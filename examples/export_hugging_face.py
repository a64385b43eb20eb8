"""Export three Hugging Face models with `torch.onnx.export`'s defaults, each with an oracle.toml beside it.

    pip install transformers
    python examples/export_hugging_face.py FOLDER [resnet50] [vit] [distilbert]

Nothing here is done for the oracle's sake: the files have a fixed batch size and keep their weights in a side file.
"""

import sys
from pathlib import Path

import torch
import transformers

# The ten ImageNet classes of Imagenette, in its order.
IMAGENETTE = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]
IMAGE_MODELS = {
    "resnet50": ("microsoft/resnet-50", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "vit": ("google/vit-base-patch16-224", [0.5], [0.5]),
}
TEXT_MODEL, TOKENS = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 64


def export(name: str, folder: Path) -> None:
    settings = f'[models.{name}]\nfile = "{name}.onnx"\n'
    if name in IMAGE_MODELS:
        source, mean, std = IMAGE_MODELS[name]
        model = transformers.AutoModelForImageClassification.from_pretrained(source)
        example = (torch.rand(1, 3, 224, 224),)
        settings += f"mean = {mean}\nstd = {std}\nclasses = {IMAGENETTE}\n"
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
        tokens = tokenizer("A fine film.", padding="max_length", max_length=TOKENS, return_tensors="pt")
        example = (tokens["input_ids"], tokens["attention_mask"])
    torch.onnx.export(model.eval(), example, folder / f"{name}.onnx")
    (folder / f"{name}.toml").write_text(settings)


if __name__ == "__main__":
    known = [*IMAGE_MODELS, "distilbert"]
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(known):
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for chosen in sys.argv[2:] or known:
        export(chosen, Path(sys.argv[1]))
