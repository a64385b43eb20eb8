"""`zoracle distill`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import options, output
from ..options import Address, Json, Public, Seed, Trunk, grouped, module_from
from ..progress import shown

_METHOD: options.Group = {
    "rows": (int, "The rows to ask about; by default as many as the noise leaves useful."),
    "rounds": (int, "The queries to share them among."),
    "selection": (str, "diverse, margin, k-center or random."),
    "kind": (str, "votes or probabilities; for rona, also logits."),
    "hints": (float, "The share of the budget for the hint stage."),
    "layer": (str, "The student's layer that learns the hints."),
    "invented": (int, "For propagate: spliced images to add to the pool; by default only if a class has no label."),
    "temperature": (float, "For rona: how much to soften answers."),
}


@grouped(settings=_METHOD, connection=options.CONNECTION, reading=options.DATA)
def distill(
    address: Address,
    data: Public,
    out: Annotated[Path, typer.Option(metavar="STUDENT.onnx", help="The file to write.")],
    settings: dict[str, Any],
    connection: dict[str, Any],
    reading: dict[str, Any],
    epsilon: Annotated[float, typer.Option(help="The privacy to spend. With 0, no teacher is asked.")] = 2.0,
    student: Annotated[str, typer.Option(help="auto, cnn, wide-cnn, mlp, or FILE.py:FUNCTION for your own.")] = "auto",
    method: Annotated[str, typer.Option(help="propagate or rona.")] = "propagate",
    held_out: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Public data for the report.")] = None,
    answers: Annotated[Path | None, typer.Option(metavar="FILE", help="Where paid answers are kept.")] = None,
    auxiliary: Annotated[Path | None, typer.Option(metavar="FILE", help="The owner's auxiliary.onnx.")] = None,
    trunk: Trunk = None,
    steps: Annotated[int | None, typer.Option(help="Of training; by default 10 passes over the pool.")] = None,
    rate: Annotated[float, typer.Option(help="The learning rate.")] = 1e-2,
    flip: Annotated[bool | None, typer.Option(help="Whether a mirror image keeps its class; yes if in colour.")] = None,
    seed: Seed = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace what is at --out. Paid answers stay.")] = False,
    as_json: Json = False,
) -> None:
    """Teach a small student from a private model's noisy answers. Its report goes to STUDENT.onnx.json.

    Answers are saved as they arrive. With the same data, epsilon and method, a later run uses them at no new cost.
    """
    from ... import client
    from ...client import distilling
    from ...core.storage import locked, replacing

    report = Path(f"{out}.json")
    for path in (out, report):
        output.require_writable(path, force, [*data, *(held_out or ()), answers, auxiliary])
    if answers and answers.resolve() in (out.resolve(), report.resolve()):
        raise typer.BadParameter("--answers needs a file of its own")
    with locked(out):
        with client.connect(address, **connection) as model, shown() as progress:
            made = distilling.distill(
                model,
                module_from(student, seed),
                data,
                epsilon,
                method=distilling.named_method(method, **settings),
                held_out=held_out,
                answers=answers,
                auxiliary=auxiliary,
                trunk=None if trunk is None else module_from(trunk, seed, required=True),
                steps=steps,
                rate=rate,
                flip=flip,
                seed=seed,
                options=client.DataOptions(**reading),
                progress=progress,
            )
        made.save(out)
        fields = made.report() | {"student": str(out)}
        with replacing(report) as partial:
            partial.write_text(json.dumps({"format": 1} | fields, indent=1) + "\n", "utf-8")
    by_class = {f"  {name}": score for name, score in made.accuracy.by_class.items() if score is not None}
    plain = {name: value for name, value in fields.items() if not name.startswith(("accuracy", "notes"))}
    output.result(fields, as_json, output.table(output.spaced(plain) | {"accuracy": made.accuracy.overall} | by_class))
    for note in made.notes:
        output.say(f"note: {note}")
