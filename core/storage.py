"""Files of tensors and JSON, in safetensors, with a version and a checksum. A crash leaves the old file whole."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from ..protos.errors import BadFile

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
_LOCK_POLL_SECONDS = 0.2
# Every kind of file has had a checksum since this version of its format.
_CHECKSUM_VERSION = 2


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
        _sync_folder(path.parent)
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _sync_folder(folder: Path) -> None:
    """Until then, a power cut could undo a rename, or keep only a later one. Not every system can do this."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def state_folder() -> Path:
    """Make the folder for what has been paid for, where the user names no file. It may raise an `OSError`."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "zoracle")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def locked(path: PathLike | None, waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """Keep other runs from writing `path` while the block lasts. A killed process holds no lock.

    If another run holds it, this one is refused; or, given `waiting`, it calls that now and then until its turn comes.
    """
    if path is None:
        yield
        return
    lock = Path(path).with_name(f".{Path(path).name}.lock")
    while True:
        try:
            if (descriptor := _acquired(lock)) is not None:
                break
        except OSError as error:
            raise BadFile(f"cannot write {path}: {error.strerror}") from error
        if waiting is None:
            raise BadFile(f"another run is writing {path}; wait for it to end")
        waiting()
        time.sleep(_LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.unlink()
        os.close(descriptor)


if sys.platform == "win32":

    def _acquired(lock: Path) -> int | None:
        """The system deletes this file when it is closed, so it exists only while it is held."""
        try:
            return os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            return None

else:
    import fcntl

    def _acquired(lock: Path) -> int | None:
        """Open and lock the file, or give None if another holds it."""
        while True:
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return None
            except OSError:
                return descriptor  # some network file systems have no locks
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), lock.stat()):
                    return descriptor
            os.close(descriptor)  # its last holder removed it after it was opened here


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
    metadata["checksum"] = _checksum(metadata, copies)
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
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        checked = "checksum" in metadata or int(metadata["version"]) >= _CHECKSUM_VERSION
        if checked and metadata.get("checksum") != _checksum(metadata, tensors):
            raise BadFile(f"cannot read {path}: it is damaged, as its checksum shows; restore it from a copy")
        return tensors, json.loads(metadata["fields"])
    except BadFile:
        raise
    except OSError as error:
        cause = "it is a folder" if Path(path).is_dir() else error.strerror or error
        raise BadFile(f"cannot read {path}: {cause}") from error
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise BadFile(f"cannot read {path}: it is damaged, or not a {kind} that zoracle wrote") from error


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> str:
    """Take the CRC-32 of all that a file holds, with its tensors in the order of their names."""
    import torch

    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in sorted(tensors)]
    checksum = zlib.crc32(json.dumps([metadata["format"], metadata["version"], metadata["fields"], layout]).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tensors as one section of a file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undo `prefixed`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
