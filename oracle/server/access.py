"""What one caller gets of the models that are served."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ...core.description import Description
from ...protos.errors import NotPermitted, PrivateModel, UnknownModel, VersionMismatch
from ..ledger import Caller
from ..model import Model
from ..mounting import Mount


@dataclass(frozen=True)
class View:
    """A query is checked against `description` alone, so what is missing from it is neither told nor allowed."""

    model: Model
    mount: Mount
    description: Description


def chosen(served: Collection[str], caller: Caller, name: str, what: str = "model") -> str:
    """An empty `name` is the caller's only model."""
    # A model that is barred to a key looks to it like one that does not exist.
    known = [known for known in served if caller.on(known)]
    if not known:
        raise NotPermitted(f"your key is for none of this oracle's {what}s" if served else f"the oracle has no {what}")
    if not name and len(known) == 1:
        return known[0]
    if name not in known:
        asked = f"has no {what} {name[:200]!r}" if name else f"has several {what}s"
        raise UnknownModel(f"the oracle {asked}; choose one of {', '.join(known)}")
    return name


def view(models: Mapping[str, Model], private: Collection[str], caller: Caller, name: str, version: str) -> View:
    """Of the `private` models only the names are here, so no noiseless query can reach one. Any `version` if empty."""
    if (name := chosen([*models, *private], caller, name)) not in models:
        raise PrivateModel(f"{name} is private: it gives only noisy answers, as to `distill`")

    model, allowed = models[name], caller.on(name)
    whole, mount = model.description, model.mounts.get(caller.key, model.mounts[""])
    description = replace(
        whole,
        version=mount.version,
        queries=tuple(kind for kind in whole.queries if kind in allowed),
        tunable=whole.tunable if "tuning" in allowed else {},
        weights_shared=whole.weights_shared and "weights" in allowed,
        outputs_shared=whole.outputs_shared and "outputs" in allowed,
    )
    version, _, pin = version.partition("@")
    if version not in ("", description.version) and version != description.revision:
        raise VersionMismatch(
            "the oracle now serves another version of the model, or other tunable tensors; connect again"
        )
    if pin not in ("", description.pin):
        raise VersionMismatch(
            "the model's smoothing or losses have changed, and so its answers or prices; connect again"
        )
    return View(model, mount, description)
