"""What a key may be allowed to ask, and how a caller that is refused can come by more."""

import shlex

from ..protos.errors import NotPermitted
from .description import Description

PERMISSIONS = ("labels", "losses", "outputs", "tuning", "weights", "private")
# A row's label can be read from its losses or its outputs, so to grant those without `labels` would hide nothing.
NEEDS = {"losses": "labels", "outputs": "labels", "tuning": "losses", "weights": "tuning"}


def offered(model: Description) -> list[str]:
    """The permissions that a description leaves to its reader."""
    others = {"outputs": model.outputs_shared, "tuning": model.tunable, "weights": model.weights_shared}
    return [permission for permission in PERMISSIONS if permission in model.queries or others.get(permission)]


def with_needs(*permissions: str) -> list[str]:
    """These permissions and all that they need."""
    wanted = set(permissions)
    for permission in reversed(PERMISSIONS):
        if permission in wanted and permission in NEEDS:
            wanted.add(NEEDS[permission])
    return [permission for permission in PERMISSIONS if permission in wanted]


def how_to_grant(model: Description, *permissions: str) -> str:
    """The owner's command. It replaces a key's permissions, so it repeats those that the caller has."""
    listed = ",".join(with_needs(*offered(model), *permissions))
    command = f"zoracle keys allow oracle.toml KEY_NAME {listed} --model {shlex.quote(model.name)}"
    return f"if the model's settings offer that, the owner can grant it with `{command}`"


def not_offered(model: Description, permission: str) -> NotPermitted:
    """A description does not tell whether the key or the model lacks a permission, and neither does this."""
    return NotPermitted(f"the owner does not offer you {permission}; {how_to_grant(model, permission)}")
