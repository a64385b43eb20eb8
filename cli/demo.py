"""`zoracle demo`."""

from dataclasses import asdict
from typing import Annotated, Literal

import typer

from . import output
from .options import Json, Seed
from .progress import shown


def demo(
    job: Annotated[Literal["tune", "defend", "distill"], typer.Argument(help="Which job to run.")] = "tune",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """A whole job on bundled digits, with a real server and client.

    tune trains a hidden CNN from scratch by loss queries. defend makes one certifiably robust. distill teaches a
    student from private teachers, beside its twin that has none.
    """
    from ..bench import demos, distillation

    jobs = {"tune": demos.tune_demo, "defend": demos.defend_demo, "distill": distillation.distill_demo}
    with shown() as progress:
        outcome = jobs[job](seed=seed, progress=progress)
    output.result(asdict(outcome), as_json)
