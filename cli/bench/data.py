"""`zoracle bench data`."""

from dataclasses import asdict
from typing import Annotated

import typer

from .. import output
from ..options import Json
from ..progress import shown


def data(
    rows: Annotated[int, typer.Option(min=500, max=1_000_000, help="In the smaller archive.")] = 50_000,
    as_json: Json = False,
) -> None:
    """The time to open and score a .npz file, a CSV file and a folder of images, and ten times as much of each."""
    from ...bench.data import growth

    with shown() as progress:
        found = [*growth(rows, progress)]
    lines = {
        one.kind: f"{one.rows:,} rows in {one.seconds:.3f} s, ten times as many in {one.tenfold_seconds:.3f} s: "
        f"{one.ratio:.1f} times as long"
        for one in found
    }
    output.result({"kinds": [*map(asdict, found)]}, as_json, output.table(lines))
