"""NumPy's .npz and .npy files, which need not fit in memory and are never unpickled."""

import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ...core.description import Description
from ...protos.errors import BadFile, EmptyBatch
from .arrays import ArrayRows
from .fields import pick, split
from .files import FileArray
from .options import DataOptions
from .rows import Array
from .spool import IN_MEMORY_BYTES, mapped

# The fixed part of a zip member's header, which ends with the lengths of the two parts that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_CHUNK_BYTES = 1 << 20


def read_npz(path: Path, model: Description, options: DataOptions) -> ArrayRows:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if all(key == f"arr_{i}" for i, key in enumerate(members)) and not options.features:
                keys, label = split(tuple(members), model, options, str(path))
            else:
                keys, label = pick(list(members), model, options, str(path))
            inputs = {name: _member(path, archive, members[key]) for name, key in keys.items()}
            targets = None if label is None else _member(path, archive, members[label])
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last, if encrypted or packed oddly
        raise BadFile(f"{path} is damaged, or is not a .npz file: {error}") from None
    if isinstance(targets, FileArray):
        targets = targets[np.arange(len(targets))]
    return ArrayRows(inputs, targets, model, options, str(path), checksums=[members[key].CRC for key in keys.values()])


def read_npy(path: Path, model: Description, options: DataOptions) -> ArrayRows:
    with path.open("rb") as file:
        array = _array(file, path.stat().st_size, str(path), (path, 0))
    return ArrayRows(split(array, model, options, str(path)).inputs, None, model, options, str(path))


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array | FileArray:
    with archive.open(member) as stream:
        place = None
        if member.compress_type == zipfile.ZIP_STORED:
            with path.open("rb") as file:
                file.seek(member.header_offset)
                place = path, file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        array = _array(stream, member.file_size, f"{path}: {member.filename.removesuffix('.npy')}", place)
        while stream.read(_CHUNK_BYTES):  # the checksum is compared at the end
            pass
    return array


def _array(stream: IO[bytes], size: int, source: str, place: tuple[Path, int] | None) -> Array | FileArray:
    """Read the .npy array in a stream of `size` bytes. `place` is the file and the offset where those lie as they are.

    A large array stays there, if its rows can be read one by one. Any other is copied to a temporary file.
    """
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    except (ValueError, tokenize.TokenError) as error:
        raise BadFile(f"{source} is damaged, or is not a NumPy array: {error}") from None
    if dtype.hasobject:
        raise BadFile(f"{source} holds pickled objects, which are never loaded; save it as numbers or str")
    if not (needed := dtype.itemsize * math.prod(shape)):
        raise EmptyBatch(f"{source} is empty")
    if min(shape, default=0) < 0 or needed > size - stream.tell():
        raise BadFile(f"{source} is damaged: it is too short for its shape, {list(shape)}")
    if place and needed > IN_MEMORY_BYTES and not fortran:
        return FileArray(place[0], place[1] + stream.tell(), dtype, shape)
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, _CHUNK_BYTES)
        if copy.tell() < needed:
            raise BadFile(f"{source} is damaged: it ends before its last row")
        return mapped(copy, dtype, shape, "F" if fortran else "C")
