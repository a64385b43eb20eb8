"""Folders of images, with a folder for each class. An image is decoded when it is taken."""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...core.description import FREE, Description
from ...protos.errors import BadFile, EmptyBatch, InvalidArgument, WrongShape
from .arrays import settings
from .distances import Distortion
from .fields import Fields
from .images import image_layout
from .items import Collator
from .options import DataOptions, option, some
from .rows import Array, Batch, Rows, among, concatenated, digest, spread
from .targets import TargetFit

# HEIC and JPEG XL need a Pillow plugin. They are listed so that such photos are refused, not passed over.
_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
    ".pbm",
    ".heic",
    ".heif",
    ".jxl",
)
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
# The last bytes of a whole file, for the formats that photos mostly come in.
_ENDINGS = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9", ".jpeg": b"\xff\xd9", ".jfif": b"\xff\xd9"}
_CHECKED_FILES, _HASHED_FILES = 2048, 64
# What one thread decodes at a time. It bounds the memory that photos take before they are shrunk.
_TASK_BYTES = 1 << 18


class FolderRows(Rows):
    def __init__(self, root: Path, model: Description, options: DataOptions) -> None:
        if len(model.inputs) != 1:
            raise WrongShape(f"{root} gives one image a row; the model takes {some([i.name for i in model.inputs])}")
        self.source, self._spec = str(root), model.inputs[0]
        self._settings, self._collator = settings(model, options), Collator(model, options)
        self._files, names = listing(root, options)
        self._sizes = np.array([os.stat(file).st_size for file in self._files])  # noqa: PTH116 (a Path costs more)
        self._targets = None
        self.labelled = bool(names)
        if names:
            if not model.classes:
                raise InvalidArgument(f"{root} holds classes, but the model has none; set {option('label')} to 'none'")
            fit = TargetFit(np.array(names), model, options, self._where)
            self.class_names, self._targets = fit.inferred, fit(np.array(names), self._where)
        self._check()

    def __len__(self) -> int:
        return len(self._files)

    @property
    def files(self) -> Sequence[str]:
        """The path of each row's image."""
        return self._files

    def _where(self, row: int) -> str:
        return self._files[row]

    def _check(self) -> None:
        """Open headers, which finds files that are no images, and try a few of the sizes and modes they show.

        A file that is cut off is found now too, since a run cannot resume once it has been taken out of the data.
        """
        for file in itertools.filterfalse(_ends_well, self._files):
            with _opened(file) as image:  # cameras append data of their own, so it may be whole all the same
                image.draft(None, (1, 1))
                image.load()
        kinds = {}
        for row in [*spread(len(self), _CHECKED_FILES), self._sizes.argmin()]:
            with _opened(self._files[row]) as image:
                kinds[image.size, image.mode] = row
        self._read(np.array(list(kinds.values())[:8]))

    def _read(self, indices: Array) -> Batch:
        tasks = np.split(indices, np.flatnonzero(np.diff(self._sizes[indices].cumsum() // _TASK_BYTES)) + 1)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            batch = concatenated(list(pool.map(self._decode, tasks)), lambda i: self._files[tasks[i][0]])
        return Batch(batch.inputs, None if self._targets is None else torch.from_numpy(self._targets[indices]))

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        collator = self._collator.recording()
        for row in indices:
            self._decode(row[None], collator)
        return collator.distortions[name]

    def _decode(self, indices: Array, collator: Collator | None = None) -> Batch:
        items = []
        for row in indices:
            with _opened(self._files[row]) as image:
                if image_layout(self._spec) and FREE not in self._spec.shape:
                    # A JPEG decodes far faster at a fraction of its size; twice the model's leaves no mark.
                    image.draft(None, (2 * max(self._spec.shape),) * 2)
                image.load()
                items.append(Fields({self._spec.name: image}, None))
        return Batch((collator or self._collator).items(items, among(self._where, indices))[0], None)

    def _identity(self) -> Sequence[object]:
        # Not the times of files, which a copy changes.
        names = [file.removeprefix(self.source).replace(os.sep, "/") for file in self._files]
        contents = [digest(np.fromfile(self._files[row], np.uint8)) for row in spread(len(self), _HASHED_FILES)]
        return [self._settings, names, self._sizes, contents, self._targets]


def _ends_well(file: str) -> bool:
    """Whether the file ends as its format does. Other formats pass."""
    if (ending := _ENDINGS.get(file[file.rfind(".") :].lower())) is None:
        return True
    with suppress(OSError), open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        stream.seek(-len(ending), os.SEEK_END)
        return stream.read() == ending
    return False


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with open(file, "rb") as stream:  # noqa: PTH123
            yield Image.open(stream)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadFile(f"{file} cannot be read as an image ({error}); convert it or remove it") from None


def listing(root: Path, options: DataOptions) -> tuple[list[str], list[str]]:
    """The images in a fixed order, and the class of each if they have classes."""
    entries = _visible(str(root))
    folders = {entry.name: list(_images(entry.path)) for entry in entries if entry.is_dir()}
    folders = {name: files for name, files in folders.items() if files}
    if options.unlabelled or not folders:
        if files := list(_images(str(root))):
            return files, []
        raise EmptyBatch(f"{root} holds no images; if its files are data of another kind, give their paths")
    if options.classes is None and {name.casefold() for name in folders} <= _SPLITS:
        raise BadFile(
            f"{root} holds {some(list(folders))}, which look like splits; give one of them, "
            f"or set {option('classes')} if they are classes"
        )
    return [file for files in folders.values() for file in files], [name for name in folders for _ in folders[name]]


def _images(folder: str) -> Iterator[str]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path)
        elif entry.name.lower().endswith(_SUFFIXES):
            yield entry.path


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(shown, key=lambda entry: entry.name)
