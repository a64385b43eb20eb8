"""A folder of teachers: what its maker writes, and the oracle reads. All but auxiliary.onnx is the owner's secret."""

import contextlib
import hashlib
import json
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..protos.errors import BadFile, BadModel
from .choices import OutputKind
from .description import Input
from .export import LARGEST_SINGLE_FILE, save
from .storage import PathLike, locked, replacing

if TYPE_CHECKING:
    import onnx_ir as ir

FORMAT_VERSION = 1
MOST_TEACHERS = 10_000
# In the metadata of each teacher's file, with its data set's id. No oracle serves such a file in the clear.
MARK = "zoracle.data_set"
MANIFEST, CONFIG, AUXILIARY = "manifest.json", "oracle.toml", "auxiliary.onnx"
_CHECKSUM = "zoracle.sha256"


class DataSet(Protocol):
    """Sensitive data as its ledger knows it. `zoracle.oracle.create_data_set` and `open_data_set` give one."""

    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def ledger(self) -> str: ...
    @property
    def epsilon(self) -> float: ...
    @property
    def delta(self) -> float: ...
    @property
    def shard_key(self) -> bytes: ...

    def require_current(self, folder: Path) -> None:
        """Refuse a ledger that is damaged, or behind the mark of its spending in this folder or on this machine."""

    def leave_mark(self, folder: Path) -> None:
        """Note in a folder of teachers what has been spent, so that no older copy of the ledger can serve them."""

    def require_room(self, mu: float) -> None:
        """Refuse a training by DP-SGD that could not be paid for now. It charges nothing."""

    def charge_training(self, mu: float, version: str) -> None:
        """Pay for the teacher of this version that DP-SGD has trained, before any of it leaves the memory."""


class File(BaseModel):
    """`path` starts from the manifest's folder."""

    path: str
    sha256: str


class Manifest(BaseModel):
    """Each teacher takes the model's inputs, or the trunk's one output. It gives scores, and then any hints.

    `protection` is the maker's word on why the guarantee holds: `zoracle teachers` sharded the subjects, the owner
    declared the teachers disjoint, or DP-SGD trained the one teacher. `sources` are digests of files that were brought.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = FORMAT_VERSION
    version: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    data_set: str
    protection: Literal["sharded", "declared", "dp-sgd"]
    inputs: tuple[Input, ...]
    class_names: Annotated[tuple[str, ...], Field(min_length=2)]
    output_kind: OutputKind = "logits"
    hint_shape: tuple[int, ...] = ()
    trunk: File | None = None
    teachers: Annotated[tuple[File, ...], Field(min_length=1, max_length=MOST_TEACHERS)]
    sources: tuple[str, ...] = ()

    @staticmethod
    def read(path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_text("utf-8-sig"))
            if isinstance(fields, dict) and isinstance(found := fields.get("format"), int) and found > FORMAT_VERSION:
                raise BadModel(f"{path} has manifest format {found}; upgrade zoracle to read it")
            return Manifest.model_validate(fields)
        except OSError as error:
            raise BadModel(f"cannot read {path}: {error.strerror}") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise BadModel(f"{path} is not a manifest of teachers: {where}: {first['msg']}") from None
        except (json.JSONDecodeError, UnicodeError) as error:
            raise BadModel(f"{path} is not a manifest of teachers: {error}") from None


def sha256(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise BadModel(f"cannot read {path}: {error.strerror}") from None


def with_checksum(model: bytes) -> bytes:
    """Append an entry of metadata that holds the digest of all before it. Joined protobuf messages read as one."""
    import onnx

    entry = onnx.StringStringEntryProto(key=_CHECKSUM, value=hashlib.sha256(model).hexdigest())
    return model + bytes(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def require_intact(path: PathLike) -> None:
    """Refuse an ONNX file that does not match its checksum, if it has one."""
    data = Path(path).read_bytes()
    if _CHECKSUM.encode() in data and data != with_checksum(data[: -len(with_checksum(b""))]):
        raise BadFile(f"{path} is damaged or was changed, as its checksum shows; copy it from the owner again")


@dataclass(frozen=True)
class Folder:
    """Teachers that are being written. Until `publish`, any that were there before stay whole and in force."""

    path: Path
    data_set: DataSet
    version: str

    def add(self, name: str, model: "ir.Model", *, secret: bool = True) -> File:
        weights = [value.const_value for value in model.graph.initializers.values()]
        if sum(weight.nbytes for weight in weights if weight is not None) > LARGEST_SINGLE_FILE:
            raise BadModel(f"{name} is over the limit of {LARGEST_SINGLE_FILE:,} bytes")
        if secret:
            model.metadata_props[MARK] = self.data_set.id
        save(model, path := self.path / self.version / f"{name}.onnx")
        return File(path=f"{self.version}/{path.name}", sha256=sha256(path))

    def in_force(self) -> str | None:
        """The version that the folder's manifest names."""
        with contextlib.suppress(BadModel):
            return Manifest.read(self.path / MANIFEST).version
        return None

    def publish(self, **fields: Any) -> Path:
        """Write the manifest and, unless the owner has one, a config. Returns the config's path."""
        manifest, config = self.path / MANIFEST, self.path / CONFIG
        old = self.in_force()
        if not config.exists():
            name, ledger = (json.dumps(text, ensure_ascii=False) for text in (self.data_set.name, self.data_set.ledger))
            with replacing(config) as partial:
                partial.touch(0o600)  # a ledger's address may hold a password
                partial.write_text(f'ledger = {ledger}\n\n[private.{name}]\nmanifest = "{MANIFEST}"\n', "utf-8")
        with replacing(manifest) as partial:
            partial.touch(0o600)
            text = Manifest(version=self.version, data_set=self.data_set.id, **fields).model_dump_json(indent=1)
            partial.write_text(text, "utf-8")
        if old:
            shutil.rmtree(self.path / old, ignore_errors=True)
        self.data_set.leave_mark(self.path)
        return config


@contextlib.contextmanager
def teachers_folder(out: PathLike, data_set: DataSet, force: bool) -> Iterator[Folder]:
    """Enter this before any work is done, or paid for."""
    folder = Folder(Path(out), data_set, secrets.token_hex(16))
    if not force and any((folder.path / name).exists() for name in (MANIFEST, AUXILIARY)):
        raise BadFile(f"{out} holds teachers already; choose another folder, or set force (--force) to replace them")
    with contextlib.suppress(BadModel):
        if Manifest.read(folder.path / MANIFEST).data_set != data_set.id:
            raise BadFile(
                f"{out} holds teachers of another data set. If it is the same data, give the ledger and the name that "
                "they were made with, or its budget would start afresh; otherwise choose another folder"
            )
    data_set.require_current(folder.path)
    try:
        folder.path.mkdir(exist_ok=True)
        (folder.path / folder.version).mkdir(0o700)
    except OSError as error:
        raise BadFile(f"cannot write to the folder {out}: {error.strerror}") from None
    try:
        with locked(folder.path / MANIFEST):
            if not force and folder.in_force():
                raise BadFile(f"another run has just written teachers to {out}; choose another folder")
            yield folder
    except BaseException:
        if folder.in_force() != folder.version:
            shutil.rmtree(folder.path / folder.version, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.path.rmdir()
        raise
