"""The `zoracle` command."""

import copy
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from typer.models import CommandInfo

from . import demo, failures, output
from .bench import budgets, data, defense, scratch, service, speed
from .bench import privacy as privacy_benchmarks
from .caller import calling, defending, distilling
from .owner import accounts, hosting, privacy

app = typer.Typer(
    help="Black-box optimisation of a hidden ONNX model, through a loss oracle.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(hosting.check)
app.command()(hosting.serve)
app.command()(calling.describe)
app.command("eval")(calling.evaluate)
app.command()(calling.plan)
app.command()(calling.tune)
app.command()(defending.defend)
app.command()(defending.certify)
app.command()(defending.predict)
app.command()(hosting.apply)
app.add_typer(privacy.data_sets, name="data-sets")
app.command()(privacy.teachers)
app.command()(privacy.bring_teachers)
app.command()(distilling.distill)
app.command()(privacy.compare)
app.add_typer(accounts.keys, name="keys")
app.command()(accounts.usage)
app.command()(accounts.prune)
bench = typer.Typer(help="Measure zoracle on this machine.", no_args_is_help=True)
bench.command()(speed.speed)
bench.command()(speed.model)
bench.command()(defense.defense)
bench.command()(privacy_benchmarks.audit)
bench.command()(privacy_benchmarks.teachers)
bench.command()(budgets.budgets)
bench.command()(data.data)
bench.add_typer(scratch.scratch, name="scratch")
bench.add_typer(service.service, name="service")
app.add_typer(bench, name="bench")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"zoracle {version('zoracle')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def _name(command: CommandInfo) -> str:
    assert command.callback is not None
    return command.name or command.callback.__name__.replace("_", "-")


def _narrowed(group: typer.Typer, words: list[str]) -> typer.Typer:
    """A copy in which only a command that is among the `words` has its options, which makes every start quicker.

    Each also gets its whole summary, which a list of commands would cut off at the edge of the screen.
    """
    narrow = copy.copy(group)
    narrow.registered_commands, narrow.registered_groups = [], []
    for command in group.registered_commands:
        assert command.callback is not None
        name, summary = _name(command), (command.callback.__doc__ or "").partition("\n")[0]
        narrow.command(name, short_help=summary)(command.callback if name in words else lambda: None)
    for inner in group.registered_groups:
        assert inner.typer_instance is not None
        summary = inner.typer_instance.info.help or ""
        narrow.add_typer(_narrowed(inner.typer_instance, words), name=inner.name, short_help=summary)
    return narrow


def commands(group: typer.Typer) -> Iterator[tuple[str, Callable[..., None]]]:
    """Each command as it is typed, such as "keys top-up", with its function."""
    for command in group.registered_commands:
        assert command.callback is not None
        yield _name(command), command.callback
    for inner in group.registered_groups:
        assert inner.typer_instance is not None
        yield from ((f"{inner.name} {name}", function) for name, function in commands(inner.typer_instance))


def main() -> None:
    # Typer's own driver takes several lines for a mistake, none for Ctrl-C, and expands `--tunable *` on Windows.
    def run() -> None:
        command = typer.main.get_command(_narrowed(app, sys.argv[1:]))
        path, words = ["zoracle"], sys.argv[1:]
        # Straight to the command: to parse a group's options, Typer loads pydantic, which --help does not need.
        while words and words[0] in (inner := getattr(command, "commands", {})):
            path.append(words.pop(0))
            command = inner[path[-1]]
        with command.make_context(" ".join(path), words) as context:
            command.invoke(context)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it, so that no name can lose a paid result
    warnings.formatwarning = lambda message, *_, **__: output.printable(f"warning: {message}\n")
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    sys.exit(failures.status_of(run))
