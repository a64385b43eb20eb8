"""Commands that measure private models, on teachers and budgets of their own."""

from dataclasses import asdict
from typing import Annotated

import typer

from .. import output
from ..options import Json
from ..progress import shown


def audit(
    trials: Annotated[int, typer.Option(help="Queries to each of the two ensembles of a case.")] = 5000,
    epsilon: Annotated[float, typer.Option(help="What each query claims.")] = 2.0,
    as_json: Json = False,
) -> None:
    """Attack the privacy mechanism through a real server, as it is and with two planted faults."""
    from ...bench import audit as attack

    with shown() as progress:
        findings = attack.audit(trials, epsilon, progress)
    verdicts = {(False, True): "holds", (False, False): "BROKEN", (True, True): "caught", (True, False): "MISSED"}
    rows = [[f.case, f"{f.claimed_mu:.3f}", f"{f.audited_mu:.3f}", verdicts[f.planted, f.passed]] for f in findings]
    passed, header = all(one.passed for one in findings), ["case", "claimed mu", "audited mu", "verdict"]
    output.result({"ok": passed, "findings": [*map(asdict, findings)]}, as_json, output.columns([header, *rows]))
    raise typer.Exit(not passed)


def teachers(
    count: Annotated[int, typer.Option("--teachers", min=1, help="How many to train.")] = 250,
    rows: Annotated[int, typer.Option(min=1, max=10_000, help="In the query.")] = 2000,
    as_json: Json = False,
) -> None:
    """Time training teachers on 50,000 made-up images of 28×28, with 10,000 public; and one query through gRPC."""
    from ...bench.distillation import timed_teachers

    output.result(asdict(timed_teachers(count, rows)), as_json)
