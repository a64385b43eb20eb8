"""What an owner decides: as keyword arguments, or as an `oracle.toml`."""

import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    model_validator,
)

from ..core.choices import ANSWER_KINDS, DEVICES, AnswerKind, OutputKind
from ..core.storage import PathLike
from ..protos.errors import BadModel

_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float | Path) else value)
_AsText = BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Count = Annotated[int, Field(ge=1, le=1 << 62)]
_Name = Annotated[str, Field(pattern=r"^\P{Cc}+$")]
_RequestBytes = Annotated[ByteSize, Field(ge=1 << 12, lt=1 << 31)]
_Device = Annotated[str, Field(pattern=DEVICES)]
_Files = Annotated[tuple[Path, ...], _OneOrMore]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class LimitSettings(_Strict):
    """Those that are not given stay as in `Limits`."""

    request_bytes: _RequestBytes | None = None
    rows: _Count | None = None
    probes: _Count | None = None
    reply_values: _Count | None = None
    step_values: _Count | None = None
    area: _Count | None = None
    weight_probe: _Positive | None = None
    offset: _Positive | None = None


class SmoothingSettings(_Strict):
    sigma: _Positive
    n: Annotated[int, Field(ge=1, le=1 << 20)] = 100
    alpha: _Positive = 0.001
    input: str | None = None


class TlsSettings(_Strict):
    certificate: Path
    private_key: Path
    client_ca: Path | None = None


class ModelSettings(_Strict):
    """docs/reference/settings.md explains each."""

    file: Path
    tunable: Annotated[tuple[str, ...], _OneOrMore] = ()
    share_weights: bool = False
    share_outputs: bool = False
    queries: Annotated[tuple[Literal["labels", "losses"], ...], _OneOrMore] = ("labels", "losses")
    aliases: dict[str, Annotated[str, Field(min_length=1)]] = {}
    plugins: _Files = ()
    key_plugins: dict[str, _Files] = {}
    smoothing: SmoothingSettings | None = None
    limits: LimitSettings = LimitSettings()

    input_shapes: dict[str, tuple[Annotated[int, Field(gt=0)], ...]] = {}
    scale: _Positive = 1.0
    mean: Annotated[tuple[FiniteFloat, ...], _OneOrMore, Field(min_length=1)] = (0.0,)
    std: Annotated[tuple[_Positive, ...], _OneOrMore, Field(min_length=1)] = (1.0,)
    output: str | None = None
    output_kind: OutputKind | None = None
    classes: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=2)] | None = None
    loss: str | None = None
    losses: dict[str, str | Callable[..., Any]] = {}

    device: _Device = "auto"
    path: Literal["auto", "difference", "general"] = "auto"
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    compile: Literal["auto", "always", "never"] = "auto"
    deterministic: bool = False
    memory: Annotated[ByteSize, Field(ge=1 << 20)] | None = None

    @model_validator(mode="after")
    def _deterministic_is_float32(self) -> Self:
        if self.deterministic and self.precision not in ("auto", "float32"):
            raise ValueError(
                "16 bits are used only where audits allow, which is not deterministic; leave out precision"
            )
        return self

    @property
    def preprocesses(self) -> bool:
        return self.scale != 1 or any(self.mean) or set(self.std) != {1}


class PrivateLimitSettings(_Strict):
    request_bytes: _RequestBytes | None = None
    rows: _Count | None = None
    reply_values: Annotated[int, Field(ge=1, le=1_000_000)] | None = None


class PrivateSettings(_Strict):
    """docs/reference/settings.md explains each."""

    manifest: Path
    marks: Path | None = None
    answers: Annotated[tuple[AnswerKind, ...], _OneOrMore, Field(min_length=1)] = ANSWER_KINDS
    device: _Device = "auto"
    limits: PrivateLimitSettings = PrivateLimitSettings()


class OracleSettings(_Strict):
    """Without a `ledger`, counts are kept in memory."""

    listen: str = "127.0.0.1:0"
    tls: TlsSettings | None = None
    keys: bool = False
    proxy_provides: Annotated[tuple[Literal["tls", "keys"], ...], _OneOrMore] = ()

    ledger: Annotated[Annotated[str, Field(min_length=1)] | None, _AsText, Field(repr=False)] = None
    budget: Annotated[int, Field(ge=0, le=1 << 62)] | None = None
    free_repeats: Annotated[int, Field(ge=0, le=1000)] = 3
    free_failures: Annotated[int, Field(ge=0)] = 10

    queue: Annotated[int, Field(ge=1, le=4096)] = 64
    queue_per_caller: _Count = 32
    queue_bytes: Annotated[ByteSize, Field(ge=1 << 12)] = ByteSize(4 << 30)
    idle_seconds: _Positive = 60
    replicas: Annotated[int, Field(ge=1, le=256)] = 1
    metrics: str | None = None
    drain_seconds: Annotated[FiniteFloat, Field(ge=0)] = 25

    models: dict[_Name, ModelSettings] = {}
    private: dict[_Name, PrivateSettings] = {}

    @property
    def names(self) -> list[str]:
        """Of all that is served."""
        return [*self.models, *self.private]


def read_settings(source: PathLike, options: Mapping[str, Any]) -> OracleSettings:
    """From a model file or a TOML file. `options` take precedence, and those of a model apply to every model."""
    path = Path(source)
    if path.name == "":
        raise BadModel(f"{path} is a folder; give MODEL.onnx or an oracle.toml")
    raw = _read_toml(path) if _is_toml(path) else {"models": {path.stem: {"file": path}}}
    given = {key: value for key, value in options.items() if value is not None}
    raw |= {key: given.pop(key) for key in OracleSettings.model_fields if key in given}
    if isinstance(models := raw.get("models"), dict):
        raw["models"] = {name: table | given if isinstance(table, dict) else table for name, table in models.items()}
    if isinstance(private := raw.get("private"), dict):
        # Beside other models, a private one takes only the device. Alone, it refuses what would have no effect.
        own = {key: value for key, value in given.items() if key == "device" or not models}
        raw["private"] = {name: table | own if isinstance(table, dict) else table for name, table in private.items()}
    try:
        settings = OracleSettings.model_validate(raw)
    except ValidationError as error:
        raise BadModel(*(_problem(item, path) for item in error.errors())) from None
    if not settings.names:
        raise BadModel("models: there is nothing to serve; add a [models.NAME] or a [private.NAME] table")
    if both := settings.models.keys() & settings.private.keys():
        raise BadModel(f"{min(both)} names both a model and a private model; rename one")
    return settings


def _is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise BadModel(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadModel(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BadModel(f"{path} is not valid TOML: {error}") from None

    def anchored(value: Any) -> Any:
        """Paths in the file start from its folder, wherever the command is run."""
        if isinstance(value, dict):
            return {key: anchored(item) for key, item in value.items()}
        if isinstance(value, list):
            return [anchored(item) for item in value]
        is_path = isinstance(value, str) and value and "://" not in value
        return str(path.parent.absolute() / os.path.expanduser(value)) if is_path else value  # noqa: PTH111

    raw = {"ledger": f"{path.stem}.ledger"} | raw
    raw |= {key: anchored(raw[key]) for key in ("ledger", "tls") if key in raw}
    for table in models.values() if isinstance(models := raw.get("models"), dict) else ():
        if isinstance(table, dict):
            table |= {key: anchored(table[key]) for key in ("file", "plugins", "key_plugins") if key in table}
            if isinstance(losses := table.get("losses"), dict):
                table["losses"] = {name: anchored(v) if ".py:" in str(v) else v for name, v in losses.items()}
    for table in private.values() if isinstance(private := raw.get("private"), dict) else ():
        if isinstance(table, dict):
            table |= {key: anchored(table[key]) for key in ("manifest", "marks") if key in table}
    return raw


def _problem(error: Any, path: Path) -> str:
    place = error["loc"]
    where = ".".join(map(str, place[2:] if place[0] == "models" and not _is_toml(path) else place))
    if error["type"] == "extra_forbidden":
        tables: dict[Any, type[_Strict]] = {"tls": TlsSettings, "limits": LimitSettings, "smoothing": SmoothingSettings}
        known = OracleSettings if len(place) == 1 else ModelSettings if len(place) == 3 else tables[place[-2]]
        if place[0] == "private":
            known = PrivateSettings if len(place) == 3 else PrivateLimitSettings
        if len(place) > 1 and place[-1] in OracleSettings.model_fields:
            return f"{where}: this is a setting of the whole oracle; move it above the first [table]"
        return f"{where}: no such setting; there are {', '.join(known.model_fields)}"
    if error["type"] == "string_pattern_mismatch":
        wanted = "auto, cpu, cuda or cuda:N" if place[-1] == "device" else "a name of printable characters"
        return f"{where}: use {wanted}, not {error['input']!r}"
    if place[2:3] == ("aliases",) and isinstance(error["input"], dict):
        return f'{where}: put a name with dots in quotes: "conv1.weight" = "a"'
    # A ledger's address may hold a password.
    quoted = error["type"] != "missing" and place[0] != "ledger"
    return f"{where}: {error['msg']}" + (f", not {error['input']!r}" if quoted else "")
