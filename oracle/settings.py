"""What an owner decides: as keyword arguments, or as an `oracle.toml`."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, FiniteFloat, ValidationError

from ..core.losses import OutputKind
from ..core.storage import PathLike
from ..protos.errors import BadModel

_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
_Positive = Annotated[FiniteFloat, Field(gt=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSettings(_Strict):
    """docs/hosting.md explains each."""

    file: Path
    tunable: Annotated[tuple[str, ...], _OneOrMore] = ()
    share_weights: bool = False
    share_outputs: bool = False

    input_shapes: dict[str, tuple[Annotated[int, Field(gt=0)], ...]] = {}
    scale: _Positive = 1.0
    mean: Annotated[tuple[FiniteFloat, ...], _OneOrMore, Field(min_length=1)] = (0.0,)
    std: Annotated[tuple[_Positive, ...], _OneOrMore, Field(min_length=1)] = (1.0,)
    output: str | None = None
    output_kind: OutputKind | None = None
    classes: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=2)] | None = None
    loss: str | None = None
    losses: dict[str, str | Callable[..., Any]] = {}

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d{1,2})?)$")] = "auto"
    path: Literal["auto", "difference", "general"] = "auto"
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    compile: Literal["auto", "always", "never"] = "auto"
    memory: Annotated[ByteSize, Field(ge=1 << 20)] | None = None

    @property
    def preprocesses(self) -> bool:
        return self.scale != 1 or any(self.mean) or set(self.std) != {1}


class OracleSettings(_Strict):
    listen: str = "127.0.0.1:0"
    behind_proxy: bool = False
    budget: Annotated[int, Field(ge=0)] | None = None
    models: Annotated[dict[str, ModelSettings], Field(min_length=1)]


def read_settings(source: PathLike, options: Mapping[str, Any]) -> OracleSettings:
    """From a model file or a TOML file. `options` take precedence, and those of a model apply to every model."""
    path = Path(source)
    raw = _read_toml(path) if path.suffix.lower() == ".toml" else {"models": {path.stem: {"file": path}}}
    given = {key: value for key, value in options.items() if value is not None}
    raw |= {key: given.pop(key) for key in OracleSettings.model_fields if key in given}
    if isinstance(models := raw.get("models"), dict):
        raw["models"] = {name: table | given if isinstance(table, dict) else table for name, table in models.items()}
    try:
        return OracleSettings.model_validate(raw)
    except ValidationError as error:
        raise BadModel(*(_problem(item, path) for item in error.errors())) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise BadModel(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadModel(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BadModel(f"{path} is not valid TOML: {error}") from None
    # Paths in the file start from its folder, wherever the command is run.
    for table in models.values() if isinstance(models := raw.get("models"), dict) else ():
        if isinstance(table, dict) and isinstance(table.get("file"), str):
            table["file"] = path.parent / Path(table["file"]).expanduser()
        if isinstance(table, dict) and isinstance(losses := table.get("losses"), dict):
            table["losses"] = {k: str(path.parent / v) if ".py:" in str(v) else v for k, v in losses.items()}
    return raw


def _problem(error: Any, path: Path) -> str:
    where = ".".join(str(part) for part in error["loc"][0 if path.suffix.lower() == ".toml" else -1 :])
    if error["type"] != "extra_forbidden":
        return f"{where}: {error['msg']}" + ("" if error["type"] == "missing" else f", not {error['input']!r}")
    known = ModelSettings if len(error["loc"]) > 1 else OracleSettings
    return f"{where}: no such setting; there are {', '.join(known.model_fields)}"
