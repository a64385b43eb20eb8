"""What only the owner does: making a data set's budget, bringing teachers, and asking them without noise."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...core.manifest import MARK, MOST_TEACHERS, DataSet, sha256, teachers_folder
from ...core.privacy import epsilon_of_cost
from ...core.storage import PathLike
from ...protos.errors import BadModel, InvalidArgument
from ..ledger import Database, DataSets, Keys, Marks, StoredDataSet
from ..ledger.data_sets import require_terms
from ..loading.graph import name_of
from ..loading.prepare import Prepared, prepare
from ..loading.session import Session
from ..settings import ModelSettings, read_settings
from .ensemble import Batch, Ensemble, load


def create_data_set(name: str, ledger: PathLike, *, epsilon: float, delta: float = 1e-5) -> StoredDataSet:
    """Give sensitive data its one privacy budget, in a SQLite file or at a postgresql:// address. Do this once."""
    require_terms(name, epsilon, delta)
    with Database(str(ledger)) as database:
        return DataSets(database).create(name, epsilon, delta)


def open_data_set(name: str, ledger: PathLike) -> StoredDataSet:
    """A data set that was made earlier, to train or bring teachers under."""
    with Database(str(ledger), create=False) as database:
        return DataSets(database).named(name)


def share_data_set(name: str, ledger: PathLike, *, key: str, epsilon: float) -> None:
    """Set the most that a key may ever spend of a data set's budget. Without a share, it can spend nothing."""
    with Database(str(ledger), create=False) as database:
        data_set = DataSets(database).named(name)
        Keys(database).accounts(key)  # a mistyped name is an error
        DataSets(database).share(data_set, key, epsilon)


def catch_up_data_set(name: str, ledger: PathLike, *, marks: Iterable[PathLike] = ()) -> float:
    """Charge an older copy of a ledger for what was released since, and give the epsilon of that alone.

    The amount comes from the highest mark on this machine or in the folders `marks`. It never gives budget back.
    """
    with Database(str(ledger), create=False) as database:
        data_set = DataSets(database).named(name)
        folders = tuple(map(Path, marks))
        for folder in folders:
            if not Marks(data_set.id).file_in(folder).is_file():
                raise InvalidArgument(f"{folder} holds no mark of {name}; give a folder of its teachers")
        return epsilon_of_cost(DataSets(database).catch_up(Marks(data_set.id, others=folders)), data_set.delta)


def bring_teachers(
    files: Sequence[PathLike],
    data_set: DataSet,
    out: PathLike,
    *,
    hint: str | None = None,
    force: bool = False,
    **options: Any,
) -> Path:
    """Make a folder of the owner's own ONNX classifiers, and return its config.

    To call this is to declare that no subject's rows reached two of them, and that they share nothing that was fitted
    on sensitive data. `hint` names a value in each graph. `options` are those of a served model, such as `scale`.
    """
    if not 1 <= len(files) <= MOST_TEACHERS:
        raise InvalidArgument(f"there are {len(files):,} teachers; bring from 1 to {MOST_TEACHERS:,}")
    sources: dict[str, Path] = {}
    for path in map(Path, files):
        if (digest := sha256(path)) in sources:
            raise BadModel(f"{path} is the same as {sources[digest]}; a teacher that votes twice breaks the guarantee")
        sources[digest] = path
    with teachers_folder(out, data_set, force) as folder:
        written, first = [], None
        for number, path in enumerate(sources.values()):
            (settings,) = read_settings(path, options).models.values()
            try:
                model, fields = _normalised(settings, hint)
            except BadModel as error:
                raise BadModel(f"{path}: {error}") from None
            if differing := [name for name in fields if fields[name] != (first := first or fields)[name]]:
                raise BadModel(
                    f"{path} differs from {files[0]} in its {differing[0].replace('_', ' ')}; every teacher needs the "
                    "same inputs and the whole public list of classes, whatever its shard held"
                )
            written.append(folder.add(str(number), model))
        return folder.publish(protection="declared", teachers=written, sources=tuple(sources), **first or {})


def ensemble_of(source: PathLike, model: str = "") -> Ensemble:
    """The teachers of a config, for the owner's own use. What they say has no noise, and is charged to no budget."""
    settings = read_settings(source, {})
    if not settings.private:
        raise InvalidArgument(f"{source} has no private model; give the oracle.toml that was written with the teachers")
    if (name := model or (next(iter(settings.private)) if len(settings.private) == 1 else "")) not in settings.private:
        raise InvalidArgument(f"choose one of the private models of {source}: {', '.join(settings.private)}")
    with Database(settings.ledger, create=False) as database:
        return load(name, settings.private[name], DataSets(database))


def plurality(ensemble: Ensemble, batches: Iterable[Batch]) -> torch.Tensor:
    """The class that most teachers choose for each row."""
    tallies = [sum(np.nan_to_num(votes) for votes in ensemble.unprotected(batch, "votes")) for batch in batches]
    return torch.from_numpy(np.vstack(tallies).argmax(1))


def _normalised(settings: ModelSettings, hint: str | None) -> tuple[ir.Model, dict[str, Any]]:
    prepared = prepare(settings)
    model, head = prepared.runtime, prepared.head
    if MARK in model.metadata_props:
        raise BadModel("it is a teacher of a data set already; serve it from its own folder")
    if not head.classes or head.subset:
        raise BadModel("a teacher must be a classifier whose outputs are the classes; check output_kind")
    if prepared.trial.fixed_rows:
        raise BadModel(f"it takes batches of {prepared.trial.fixed_rows} only; export it with a free batch size")
    fields = {"inputs": prepared.trial.inputs, "class_names": tuple(map(str, range(head.classes)))}
    return model, fields | {"output_kind": head.computed, "hint_shape": _tapped(prepared, hint) if hint else ()}


def _tapped(prepared: Prepared, hint: str) -> tuple[int, ...]:
    """Add the value named `hint` to the graph's outputs, and give the shape of its rows."""
    graph = prepared.runtime.graph
    values = {name_of(value): value for node in graph for value in node.outputs if value not in graph.outputs}
    if hint not in values or hint not in prepared.survey.by_row:
        raise BadModel(f"hint is {hint!r}, which is not an inner value of the graph with one row for each input row")
    graph.outputs.append(values[hint])
    return tuple(Session(prepared.runtime)(prepared.trial.batch())[hint].shape[1:]) or (1,)
