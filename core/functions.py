"""A user's own Python function, by where it lives."""

import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

from ..protos.errors import BadModel


def function_at(where: str) -> Callable[..., Any]:
    """`where` is "file.py:function" or "package.module:function"."""
    source, _, attribute = where.rpartition(":")
    try:
        found = runpy.run_path(source)[attribute] if source.endswith(".py") else pkgutil.resolve_name(where)
    except Exception as error:
        raise BadModel(f"cannot load {where}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise BadModel(f'{where} is not a function; write "file.py:function" or "module:function"')
    function: Callable[..., Any] = found
    return function
