"""What one caller gets of the models that are served."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..core.description import Description
from ..protos.errors import NotPermitted, UnknownModel, VersionMismatch
from .ledger import Caller
from .model import Model
from .mounting import Mount


@dataclass(frozen=True)
class View:
    """A query is checked against `description` alone, so what is missing from it is neither told nor allowed."""

    model: Model
    mount: Mount
    description: Description


def view(models: Mapping[str, Model], caller: Caller, name: str, version: str) -> View:
    """An empty `name` is the caller's only model, and an empty `version` is any."""
    # A model that is barred to a key looks to it like one that does not exist.
    known = [known for known in models if caller.on(known)]
    if not known:
        raise NotPermitted("your key is for none of this oracle's models")
    if not name and len(known) == 1:
        name = known[0]
    if name not in known:
        asked = f"has no model {name[:200]!r}" if name else "has several models"
        raise UnknownModel(f"the oracle {asked}; choose one of {', '.join(known)}")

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
    if version not in ("", description.version) and version != description.revision:
        raise VersionMismatch(
            "the oracle now serves another version of the model, or other tunable tensors; connect again"
        )
    return View(model, mount, description)
