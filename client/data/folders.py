"""Folders of images, with a folder for each class. An image is decoded when it is taken."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ...core.description import FREE, Description
from ...protos.errors import BadFile, EmptyBatch, InvalidArgument, WrongLabel, WrongShape
from .arrays import settings
from .distances import Distortion
from .fields import Fields
from .files import Stamp
from .images import image_layout
from .items import Collator
from .options import DataOptions, listed, option, some
from .rows import Array, Batch, Rows, among, concatenated, digest, spread
from .targets import TargetFit

# Pillow only names these, or has another program draw them. Icons adorn a folder, and .pcd is mostly a point cloud.
_NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF", "CUR", "ICNS", "ICO", "PCD"}
# These may need a Pillow plugin. They are listed so that such photos are refused, not passed over.
_BY_PLUGIN = (".avif", ".heic", ".heif", ".jxl")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
# What people call images that have no class, or a part of the data. One of these in place of a class shifts the labels.
_NO_CLASS = re.compile(
    r"[\W_]*(un-?(sorted|label+ed|classified|categori[sz]ed|titled folder)|misc(ellaneous)?|to[ _-]?(do|sort)"
    r"|te?mp|backup|new folder|duplicates?|test(ing)?|val(idation)?|training)[\W_\d]*|.*\Wcopy[\W\d]*",
    re.IGNORECASE,
)
# The last bytes of a whole file, for the formats that photos mostly come in.
_ENDINGS = {".png": b"IEND\xaeB`\x82"} | dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), b"\xff\xd9")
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
        if options.classes == "sorted" and any(map(_NO_CLASS.fullmatch, set(names))):
            # The option then only confirms the usual order, so a run that began without it is of the same data.
            self._settings = settings(model, replace(options, classes=None))
        self._stamps = [*map(Stamp.of, self._files)]
        self._sizes = np.array([stamp.size for stamp in self._stamps])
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
        for stamp in (stamp for stamp in self._stamps if not _ends_well(stamp.path)):
            with _opened(stamp) as image:  # cameras append data of their own, so it may be whole all the same
                image.draft(None, (1, 1))
                image.load()
        kinds = {}
        for row in [*spread(len(self), _CHECKED_FILES), self._sizes.argmin()]:
            with _opened(self._stamps[row]) as image:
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
            with _opened(self._stamps[row]) as image:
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
def _opened(stamp: Stamp) -> Iterator[Image.Image]:
    try:
        with open(stamp.path, "rb") as stream, stamp.unchanged(stream.fileno()):  # noqa: PTH123
            yield Image.open(stream)
    except BadFile:
        raise
    except FileNotFoundError:
        raise stamp.changed() from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadFile(f"{stamp.path} cannot be read as an image ({error}); convert it or remove it") from None


def listing(root: Path, options: DataOptions) -> tuple[list[str], list[str]]:
    """The images in a fixed order, and the class of each if they have classes. It warns of other files."""
    suffixes = (*_BY_PLUGIN, *(end for end, kind in Image.registered_extensions().items() if kind not in _NO_PICTURES))
    ignored = listed(options.ignore) if options.ignore else []
    files, names, loose, others = list[str](), list[str](), list[str](), list[str]()
    for entry in _visible(str(root)):
        for file in () if entry.name in ignored else _files(entry):
            if not file.lower().endswith(suffixes):
                others.append(file)
                continue
            files.append(file)
            (loose if file == entry.path else names).append(entry.name)
    if not files:
        raise EmptyBatch(f"{root} holds no images; if its files are data of another kind, give their paths")
    if not options.unlabelled and names:
        _require_classes(root, [*dict.fromkeys(names)], loose, options)
    if others:
        warnings.warn(
            f"{root}: passed over {len(others):,} of its {len(others) + len(files):,} files as no images, "
            f"such as {os.path.relpath(others[0], root)}",
            stacklevel=1,
        )
    return files, [] if options.unlabelled else names


def _require_classes(root: Path, folders: list[str], loose: list[str], options: DataOptions) -> None:
    if loose:
        raise BadFile(
            f"{root} holds the folders {some(folders)}, and beside them images of no class: {some(loose)}; move those "
            f"into a class's folder, list what to pass over in {option('ignore')}, or set {option('label')} to 'none'"
        )
    if options.classes is None and {name.casefold() for name in folders} <= _SPLITS:
        raise BadFile(
            f"{root} holds {some(folders)}, which look like splits; give one of them, "
            f"or set {option('classes')} if they are classes"
        )
    if options.classes is None and (stray := next(filter(_NO_CLASS.fullmatch, folders), None)):
        raise WrongLabel(
            f"{root} holds the folder {stray!r}, which may be none of the model's classes and would shift the others; "
            f"list it in {option('ignore')}, or set {option('classes')} to 'sorted' if it is a class"
        )


def _files(entry: os.DirEntry[str]) -> Iterator[str]:
    if entry.is_dir():
        for inner in _visible(entry.path):
            yield from _files(inner)
    else:
        yield entry.path


def _visible(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(shown, key=lambda entry: entry.name)
