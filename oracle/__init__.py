"""Serving: a hidden ONNX model that answers loss queries under a budget.

Each name is imported when it is first used, since the settings and the ledger need neither torch nor ONNX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .applying import apply as apply
    from .private.owner import bring_teachers as bring_teachers
    from .private.owner import catch_up_data_set as catch_up_data_set
    from .private.owner import create_data_set as create_data_set
    from .private.owner import open_data_set as open_data_set
    from .private.owner import share_data_set as share_data_set
    from .server.check import Report as Report
    from .server.check import check as check
    from .server.network import SERVER_OPTIONS as SERVER_OPTIONS
    from .server.oracle import Oracle as Oracle
    from .server.oracle import add_oracle as add_oracle
    from .server.server import Server as Server
    from .server.server import serve as serve
else:
    # No module of this package may share a name with these: importing it would take the name's place.
    _MODULES = {
        "SERVER_OPTIONS": ".server.network",
        "Oracle": ".server.oracle",
        "Report": ".server.check",
        "Server": ".server.server",
        "add_oracle": ".server.oracle",
        "apply": ".applying",
        "bring_teachers": ".private.owner",
        "catch_up_data_set": ".private.owner",
        "check": ".server.check",
        "create_data_set": ".private.owner",
        "open_data_set": ".private.owner",
        "serve": ".server.server",
        "share_data_set": ".private.owner",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]
