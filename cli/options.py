"""Options that several commands share."""

import contextlib
import decimal
import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer


def count(text: str | int) -> int:
    """A whole number, also as 2e6 or 2_000_000."""
    with contextlib.suppress(ArithmeticError):
        if abs(number := decimal.Decimal(text)) <= 1 << 62 and number == int(number):
            return int(number)
    raise typer.BadParameter(f"{text!r} is not a whole number up to 2**62; write it as 2000000 or 2e6")


def counted(text: str) -> Any:
    """An option for a number of evaluations."""
    return typer.Option(parser=count, metavar="N", help=text)


Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Force = Annotated[bool, typer.Option("--force", help="Replace what is already at --out.")]
Source = Annotated[Path, typer.Argument(metavar="MODEL.onnx|oracle.toml", show_default=False)]
Address = Annotated[
    str, typer.Argument(metavar="ADDRESS", help="HOST:PORT, or a list of replicas.", show_default=False)
]
Data = Annotated[
    list[str], typer.Option(metavar="PATH", help="An .npz, a CSV, a folder of images or torchvision:NAME. Repeatable.")
]
Loss = Annotated[str, typer.Option(help="One of the losses that `describe` lists; by default the first.")]
PluginFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A plugin to use the model with.")]
PluginOut = Annotated[Path, typer.Option(metavar="FILE", help="The plugin to write.")]
Budget = Annotated[int | None, counted("The most evaluations to spend; by default the method's usual amount.")]
Seed = Annotated[int, typer.Option(min=0, max=2**64 - 1, help="Fixes the random choices.")]
Test = Annotated[list[str], typer.Option(metavar="PATH", help="Labelled data to score. Repeatable.")]
Public = Annotated[list[str], typer.Option(metavar="PATH", help="Public data; -1 for no label. Repeatable.")]
HeldOut = Annotated[list[str] | None, typer.Option(metavar="PATH", help="Data that picks the result. Repeatable.")]
Trunk = Annotated[
    str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Gives a public, frozen module of features.")
]

Group = Mapping[str, tuple[Any, str]]

DATA: Group = {
    "label": (str, "The column, array or key that holds the targets."),
    "features": (str, "The columns, arrays or keys that feed the model, in its order."),
    "ignore": (str, "Columns, arrays, keys or subfolders to pass over."),
    "classes": (str, "Class names in the model's order: a list, a file with one a line, or 'sorted'."),
    "scale": (float, "What to divide values by: 255 for pixels, 1 to keep them."),
    "layout": (str, "The axes of the data's images: chw, hwc or hw."),
    "model_layout": (str, "The axes of the model's images, where its shape does not tell."),
    "size": (str, "The image size for a model that takes any: 224 or 240x320."),
    "resize": (str, "crop or stretch, for images of other proportions."),
    "header": (bool, "Whether a CSV's first row names its columns."),
    "delimiter": (str, "The character between a CSV's cells, or 'tab'."),
    "decimal": (str, "A CSV's decimal mark."),
    "encoding": (str, "A CSV's encoding; UTF-8 by default."),
    "root": (str, "The folder of torchvision's data sets."),
    "download": (bool, "Let torchvision download a data set."),
}

ENGINE: Group = {
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "precision": (str, "What differences travel in: auto, float32, float16 or bfloat16."),
    "compile": (str, "When to use torch.compile: auto, always or never."),
    "memory": (str, "The memory for one query's work, such as 4GB."),
}

SERVING: Group = {
    "listen": (str, "HOST:PORT; by default a free port of 127.0.0.1."),
    "tunable": (list[str], "A glob of the weights that callers may tune. Repeatable."),
    "budget": (count, "The evaluations that the oracle will answer."),
    "ledger": (str, "A SQLite file or a postgresql:// address, where charges outlast the oracle."),
    "metrics": (str, "HOST:PORT for Prometheus."),
    "proxy_provides": (list[str], "tls or keys: what a proxy in front sees to. Repeatable."),
    "plugins": (list[str], "A plugin to mount for all callers. Repeatable."),
    "share_weights": (bool, "Let callers read the tunable tensors."),
    "share_outputs": (bool, "Let callers ask for logits or probabilities."),
    "path": (str, "How to answer probes: auto, difference or general."),
    "deterministic": (bool, "Give the same bits for the same query, at a cost in speed."),
    **ENGINE,
}

CONNECTION: Group = {
    "model": (str, "The model's name, if the server has several."),
    "key_file": (Path, "A file that holds your key; by default it is in ZORACLE_KEY."),
    "tls": (bool, "Whether to use TLS; by default yes, unless the server is on this machine."),
    "ca": (Path, "The certificate of the authority to trust, in place of the public ones."),
    "certificate": (Path, "Your certificate, for mutual TLS."),
    "private_key": (Path, "That certificate's private key."),
    "patience": (float, "The seconds to go on trying when the oracle is lost or busy; 60 by default."),
    "deadline": (float, "The most seconds for one request; 3600 by default."),
    "parallel": (int, "The requests to spread a query over; by default one for each replica."),
    "input_shape": (str, "For an Open Inference server: a row's shape, as 3x224x224 or NAME=64,NAME=64."),
    "input_dtype": (str, "For an Open Inference server: the input's dtype, as int64 or NAME=int64,NAME=bool."),
    "output": (str, "For an Open Inference server: the output to take losses of."),
    "output_kind": (str, "What that output holds: logits, probabilities, log_probabilities, sigmoids or values."),
}


def grouped(**groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by a group of options. It gets those that were given, as a dict."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            _require_plausible(given)
            for parameter, group in groups.items():
                given[parameter] = {name: value for name in group if (value := given.pop(name)) is not None}
                if "key_file" in given[parameter]:
                    given[parameter]["key"] = _key(given[parameter].pop("key_file"))
            command(**given)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[int | None, counted(text)]
                if kind is count
                else Annotated[kind | None, typer.Option(help=text)],
            )
            for group in groups.values()
            for name, (kind, text) in group.items()
        ]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return run

    return decorate


def _require_plausible(given: Mapping[str, Any]) -> None:
    """An empty path, as from an unset variable, would read the current folder. A huge count would overflow in torch."""
    for name, value in given.items():
        option = f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple) and "" in value:
            raise typer.BadParameter(f"{option} is empty")
        if isinstance(value, int) and value >= {"seed": 1 << 64, "budget": 1 << 63}.get(name, 1 << 40):
            raise typer.BadParameter(f"{option} is too large")


def _key(file: Path) -> str:
    """No option takes the key itself, since other users of a machine can read its command lines."""
    from ..protos.errors import BadFile

    try:
        key = file.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise BadFile(f"cannot read the file given as --key-file: {error.strerror}") from None
    if not key:
        raise BadFile(f"{file} holds no key")
    return key


def module_from(where: str, seed: int, required: bool = False) -> Any:
    """The module that the user's FILE.py:FUNCTION makes. Unless one is `required`, a plain name passes through."""
    from torch import nn

    from ..core.devices import seeded
    from ..core.functions import function_at
    from ..protos.errors import InvalidArgument

    if ":" not in where and not required:
        return where
    function = function_at(where)
    try:
        with seeded(seed):
            module = function()
    except Exception as error:
        raise InvalidArgument(f"{where} failed: {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InvalidArgument(f"{where} gives a {type(module).__name__}, not a torch.nn.Module")
    return module
