"""The owner's commands for private models: a data set's budget, its teachers, and comparing a student with them."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import options, output
from ..options import Data, Json, Public, Seed, Trunk, grouped, module_from
from ..progress import shown
from .accounts import Config, opened_ledger

if TYPE_CHECKING:
    from ...oracle.ledger import DataSets

data_sets = typer.Typer(help="Give sensitive data its privacy budget, and share it among keys.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The data set's name.", show_default=False)]
Ledger = Annotated[str, typer.Option(help="A SQLite file or a postgresql:// address.")]
DataSetName = Annotated[str, typer.Option("--data-set", metavar="NAME", help="As made by `zoracle data-sets create`.")]
Out = Annotated[Path, typer.Option(metavar="FOLDER", help="For the teachers, their manifest and an oracle.toml.")]
Replace = Annotated[bool, typer.Option("--force", help="Replace the teachers in --out. Its oracle.toml stays.")]
_LEDGER = "privacy.ledger"
_NO_LEDGER = "if there was one, put it back: a new one knows of no spending. Otherwise, `zoracle data-sets create`"
_SUBJECTS = (
    "Whose each sensitive row is: the name of a column or array in it, a .npy or .txt file of ids, 'name:REGEX' for "
    "an id in each image's file name, or 'each-row' to declare that every row is a different person."
)
_BROUGHT: options.Group = {
    "output": (str, "The output that holds the classes' scores, if there are several."),
    "output_kind": (str, "What it holds: logits, probabilities, log_probabilities or sigmoids."),
    "scale": (float, "What the teachers' inputs are multiplied by first."),
    "mean": (list[float], "What is then subtracted. Repeat it for each channel."),
    "std": (list[float], "What they are then divided by. Repeat it for each channel."),
}


@data_sets.command()
def create(
    name: Name,
    epsilon: Annotated[float, typer.Option(help="All that may ever be released, to all callers.", show_default=False)],
    delta: Annotated[float, typer.Option(help="Well under 1 / the number of subjects.")] = 1e-5,
    ledger: Ledger = _LEDGER,
    as_json: Json = False,
) -> None:
    """Give sensitive data its one budget, which cannot change. Do this once, and never lose the ledger."""
    from ...oracle import create_data_set

    create_data_set(name, ledger, epsilon=epsilon, delta=delta)
    show(ledger, as_json)


@data_sets.command("list")
def show(ledger: Ledger = _LEDGER, as_json: Json = False) -> None:
    """Show each data set's budget and each key's share, as epsilon."""
    from ...core.privacy import rounded_down
    from ...oracle.ledger import DataSets

    with opened_ledger(ledger, _NO_LEDGER) as database:
        lines = _budgets(DataSets(database))
    rounded = [line | {"epsilon_remaining": rounded_down(line["epsilon_remaining"])} for line in lines]
    rows = [[f"{cell:.4g}" if isinstance(cell, float) else cell or "" for cell in line.values()] for line in rounded]
    header = ["data set", "key", "delta", "epsilon", "spent", "remaining", "suggested teachers"]
    output.result({"budgets": lines}, as_json, output.columns([header, *rows]))


@data_sets.command()
def share(
    name: Name,
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key's name.", show_default=False)],
    epsilon: Annotated[float, typer.Option(help="The most that it may ever spend.", show_default=False)],
    ledger: Ledger = _LEDGER,
    as_json: Json = False,
) -> None:
    """Set a key's share. The data set's own budget still holds over all keys together."""
    from ...oracle import share_data_set

    share_data_set(name, ledger, key=key, epsilon=epsilon)
    show(ledger, as_json)


@data_sets.command("catch-up")
def catch_up(
    name: Name,
    marks: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="A folder of its teachers, or of marks. Repeatable.")
    ] = None,
    ledger: Ledger = _LEDGER,
    as_json: Json = False,
) -> None:
    """Charge an older copy of the ledger for all that was released since, so that it can serve again."""
    from ...oracle import catch_up_data_set

    lost = catch_up_data_set(name, ledger, marks=marks or ())
    show(ledger, as_json)
    output.say(
        f"charged what was lost, which alone is epsilon {lost:.4g}" if lost else "no mark is ahead of the ledger"
    )


@grouped(reading={name: option for name, option in options.DATA.items() if name != "classes"})
def teachers(
    public: Public,
    sensitive: Annotated[list[str], typer.Option(metavar="PATH", help="Sensitive data, all labelled. Repeatable.")],
    subjects: Annotated[str, typer.Option(help=_SUBJECTS)],
    classes: Annotated[str, typer.Option(help="Their number, their names, or a file with one a line. It is public.")],
    data_set: DataSetName,
    out: Out,
    reading: dict[str, Any],
    ledger: Ledger = _LEDGER,
    teachers: Annotated[int | None, typer.Option(help="K; by default what suits the data set's budget.")] = None,
    dp_sgd_epsilon: Annotated[float | None, typer.Option(help="Train one teacher by DP-SGD, at this cost.")] = None,
    architecture: Annotated[str, typer.Option(help="linear, mlp, or FILE.py:FUNCTION for your own.")] = "linear",
    trunk: Trunk = None,
    hint: Annotated[str | None, typer.Option(help="The layer of your architecture that gives hints.")] = None,
    epochs: Annotated[int | None, typer.Option(help="By default 30 on public labels and 10 on a shard.")] = None,
    rate: Annotated[float | None, typer.Option(help="The learning rate.")] = None,
    input_shape: Annotated[str | None, typer.Option(help="A row's shape, as 3x64x64; by default the data's.")] = None,
    input_dtype: Annotated[str, typer.Option(help="The type of the teachers' input.")] = "float32",
    seed: Seed = 0,
    force: Replace = False,
    as_json: Json = False,
) -> None:
    """Train teachers on sensitive data, ready for `zoracle serve FOLDER/oracle.toml`."""
    from ... import client, oracle

    if input_shape is not None and not all(size.isdecimal() and int(size) for size in input_shape.split("x")):
        raise typer.BadParameter("write --input-shape as 30 or 3x64x64")
    with shown() as progress:
        made = client.train_teachers(
            public,
            sensitive,
            out,
            data_set=oracle.open_data_set(data_set, ledger),
            subjects=subjects,
            classes=classes,
            teachers=teachers,
            dp_sgd_epsilon=dp_sgd_epsilon,
            architecture=module_from(architecture, seed),
            trunk=None if trunk is None else module_from(trunk, seed, required=True),
            hint=hint,
            epochs=epochs,
            rate=rate,
            input_shape=None if input_shape is None else [*map(int, input_shape.split("x"))],
            input_dtype=input_dtype,
            seed=seed,
            options=client.DataOptions(**reading),
            force=force,
            progress=progress,
        )
    fields = asdict(made)
    output.result(fields, as_json, output.table(output.spaced({k: v for k, v in fields.items() if k != "notes"})))
    for note in made.notes:
        output.say(f"note: {note}")


@grouped(settings=_BROUGHT)
def bring_teachers(
    files: Annotated[list[Path], typer.Argument(metavar="TEACHER.onnx...", show_default=False)],
    data_set: DataSetName,
    out: Out,
    settings: dict[str, Any],
    ledger: Ledger = _LEDGER,
    hint: Annotated[str | None, typer.Option(help="The value in each graph that gives hints.")] = None,
    force: Replace = False,
    as_json: Json = False,
) -> None:
    """Use ONNX teachers of your own.

    By this you declare that no subject's rows reached two of them, or anything that they share.
    """
    from ... import oracle

    config = oracle.bring_teachers(
        files, oracle.open_data_set(data_set, ledger), out, hint=hint, force=force, **settings
    )
    output.result({"config": str(config), "teachers": len(files)}, as_json)


@grouped(reading=options.DATA)
def compare(
    config: Config,
    student: Annotated[Path, typer.Argument(metavar="STUDENT.onnx", show_default=False)],
    data: Data,
    reading: dict[str, Any],
    model: Annotated[str, typer.Option(help="The private model's name, if there are several.")] = "",
    as_json: Json = False,
) -> None:
    """Compare a student with its teachers. They answer without noise here, so keep the result to yourself."""
    from ...bench.comparison import compared
    from ...client import DataOptions

    fields = asdict(compared(config, student, data, model=model, options=DataOptions(**reading)))
    plain = {name: value for name, value in fields.items() if not isinstance(value, dict)}
    output.result(fields, as_json, output.table(output.spaced(plain)))


def _budgets(store: "DataSets") -> list[dict[str, Any]]:
    from ...core.privacy import mu_within, suggested_teachers
    from ...oracle.ledger import Marks

    lines = []
    for data_set in store.all():
        store.verified(Marks(data_set.id))  # an older copy would show too little
        for key, budget in [(None, store.budget(data_set.id)), *sorted(store.shares(data_set).items())]:
            line: dict[str, Any] = {"data_set": data_set.name, "key": key}
            line |= {name: getattr(budget, name) for name in ("delta", "epsilon", "epsilon_spent", "epsilon_remaining")}
            lines.append(line | {"suggested_teachers": budget.limit and suggested_teachers(mu_within(budget.limit))})
    return lines
