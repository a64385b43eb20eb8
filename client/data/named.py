"""torchvision's data sets by name: torchvision:MNIST, torchvision:CIFAR10:test, torchvision:EMNIST:digits:test."""

import difflib
import inspect
from pathlib import Path
from typing import Any

from torchvision import datasets

from ...core.description import Description
from ...protos.errors import BadFile, InvalidArgument
from .arrays import ArrayRows
from .datasets import DatasetRows
from .fields import as_array, split
from .options import DataOptions, option
from .rows import Rows

_ROOT = "~/.cache/zoracle/data"
# Their items are just `data` and `targets`, which are far faster to take from than through Pillow.
_IN_ARRAYS = ("MNIST", "FashionMNIST", "KMNIST", "CIFAR10", "CIFAR100")


def read_named(source: str, model: Description, options: DataOptions) -> Rows:
    _, name, *words = source.split(":")
    known = {each.casefold(): each for each in datasets.__all__ if each[0].isupper()}
    if name.casefold() not in known:
        close = [known[each] for each in difflib.get_close_matches(name.casefold(), known, 3, 0)]
        raise InvalidArgument(f"torchvision has no data set {name!r}; the nearest are {', '.join(close)}")
    name = known[name.casefold()]
    kind, root = getattr(datasets, name), Path(options.root or _ROOT).expanduser()
    arguments = _arguments(kind, words, source) | ({"download": True} if options.download else {})
    try:
        dataset = kind(root=str(root), **arguments)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{source}: {error}") from None
    except (RuntimeError, OSError) as error:
        raise BadFile(
            f"cannot load {source} from {root}; set {option('root')} to the folder that holds it, "
            f"or set {option('download')}. torchvision says: {error}"
        ) from None
    if name not in _IN_ARRAYS:
        return DatasetRows(dataset, model, options, source)
    inputs, targets = split((as_array(dataset.data, source), as_array(dataset.targets, source)), model, options, source)
    return ArrayRows(inputs, targets, model, options, source)


def _arguments(kind: type, words: list[str], source: str) -> dict[str, Any]:
    """Some data sets take a `split`, some take `train`, and EMNIST takes both."""
    parameters = inspect.signature(kind).parameters
    arguments: dict[str, Any] = {}
    for word in words:
        if word in ("train", "test") and ("train" in parameters or issubclass(kind, datasets.MNIST)):
            arguments["train"] = word == "train"
        elif "split" in parameters:
            arguments["split"] = word
        else:
            choices = "train and test" if "train" in parameters else "none"
            raise InvalidArgument(f"{source} names the split {word!r}; {kind.__name__} has {choices}")
    return arguments
