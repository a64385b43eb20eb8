"""NumPy's .npz and .npy files, mapped rather than read, and never unpickled."""

import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from ...core.description import Description
from ...protos.errors import BadFile, EmptyBatch
from .arrays import ArrayRows
from .fields import pick, split
from .options import DataOptions
from .rows import Array, Rows
from .spool import IN_MEMORY_BYTES, mapped

# The fixed part of a zip member's header, which ends with the lengths of the two parts that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_npz(path: Path, model: Description, options: DataOptions) -> Rows:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if all(key == f"arr_{i}" for i, key in enumerate(members)) and not options.features:
                keys, label = split(tuple(members), model, options, str(path))
            else:
                keys, label = pick(list(members), model, options, str(path))
            inputs = {name: _member(path, archive, members[key]) for name, key in keys.items()}
            targets = None if label is None else _member(path, archive, members[label])
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise BadFile(f"{path} is damaged, or is not a .npz file: {error}") from None
    return ArrayRows(inputs, targets, model, options, str(path), checksums=[members[key].CRC for key in keys.values()])


def read_npy(path: Path, model: Description, options: DataOptions) -> Rows:
    with path.open("rb") as file:
        inputs = split(_array(file, str(path)), model, options, str(path)).inputs
    return ArrayRows(inputs, None, model, options, str(path))


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    source = f"{path}: {member.filename.removesuffix('.npy')}"
    if member.compress_type == zipfile.ZIP_STORED and member.file_size > IN_MEMORY_BYTES:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
            return _array(file, source)
    # A compressed stream has no random access, so it is unpacked once.
    with archive.open(member) as packed, tempfile.TemporaryFile() as unpacked:
        shutil.copyfileobj(packed, unpacked, 1 << 20)
        unpacked.seek(0)
        return _array(unpacked, source)


def _array(file: IO[bytes], source: str) -> Array:
    """The .npy array that starts at the file's position."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        if not dtype.hasobject and 0 not in shape:
            return mapped(file, file.tell(), dtype, shape, "F" if fortran else "C")
    except ValueError as error:
        raise BadFile(f"{source} is damaged, or is not a NumPy array: {error}") from None
    if dtype.hasobject:
        raise BadFile(f"{source} holds pickled objects, which are never loaded; save it as numbers or str")
    raise EmptyBatch(f"{source} is empty")
