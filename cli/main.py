"""The `zoracle` command."""

import logging
import sys

import typer

from . import benchmarks, output
from .bench import budgets, defense, scratch, service
from .bench import privacy as privacy_benchmarks
from .caller import calling, defending, distilling
from .owner import accounts, hosting, privacy

app = typer.Typer(
    help="Black-box optimisation of a hidden ONNX model, through a loss oracle.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(benchmarks.demo)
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
benchmarks.bench.command()(defense.defense)
benchmarks.bench.command()(privacy_benchmarks.audit)
benchmarks.bench.command()(privacy_benchmarks.teachers)
benchmarks.bench.command()(budgets.budgets)
benchmarks.bench.add_typer(scratch.scratch, name="scratch")
benchmarks.bench.add_typer(service.service, name="service")
app.add_typer(benchmarks.bench, name="bench")


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    try:
        app()
    except Exception as error:
        from ..protos.errors import BadModel, ZoracleError

        if not isinstance(error, ZoracleError):
            raise
        for problem in error.problems if isinstance(error, BadModel) else [str(error)]:
            output.say(f"error: {' '.join(problem.split())}")
        sys.exit(1)
