"""Versioned files of tensors and JSON, in safetensors, written so that a crash leaves the old file whole."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from ..protos.errors import BadFile

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if all goes well."""
    path = Path(path)
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, torch.Tensor], fields: Mapping[str, Any]
) -> None:
    # Only now: the commands for keys and usage need this module, and must start without torch.
    import safetensors.torch
    import torch

    metadata = {"format": f"zoracle.{kind}", "version": str(version), "fields": json.dumps(fields)}
    # safetensors refuses tensors that share memory.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(copies, metadata))


def read(path: PathLike, kind: str, newest: int) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors and fields of a file of this kind, in a format no newer than `newest`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            found = metadata.get("format", "")
            if found != f"zoracle.{kind}":
                instead = (
                    found.replace(".", " ") if found.startswith("zoracle.") else "safetensors file of another kind"
                )
                raise BadFile(f"{path} is a {instead}, not a zoracle {kind}")
            if int(metadata["version"]) > newest:
                raise BadFile(f"{path} has {kind} format {metadata['version']}; upgrade zoracle to read it")
            return {name: file.get_tensor(name).clone() for name in file.keys()}, json.loads(metadata["fields"])  # noqa: SIM118
    except BadFile:
        raise
    except OSError as error:
        cause = "it is a folder" if Path(path).is_dir() else error.strerror or error
        raise BadFile(f"cannot read {path}: {cause}") from error
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise BadFile(f"cannot read {path}: it is damaged, or not a {kind} that zoracle wrote") from error


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tensors as one section of a file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undo `prefixed`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
