"""`zoracle bench scratch`."""

from typing import Annotated, Any, Literal

import typer

from .. import options, output
from ..options import Data, Json, Seed, Test, counted, grouped
from ..progress import shown
from .budgets import Folder, Simulate

Network = Annotated[Literal["cnn", "resnet20"], typer.Option(help="DeepZero's CNN of 6,670 weights, or ResNet-20.")]
Rows = Annotated[int, typer.Option(min=2, help="In a batch.")]

scratch = typer.Typer(help="DeepZero's experiments: training from random weights on CIFAR-10.", no_args_is_help=True)


@scratch.command()
@grouped(engine=options.ENGINE, reading=options.DATA)
def train(
    data: Data,
    test: Test,
    out: Folder,
    engine: dict[str, Any],
    reading: dict[str, Any],
    network: Network = "cnn",
    method: Annotated[
        str, typer.Option(help="default, deepzero, cge, rge, or any of the ways of `shares`.")
    ] = "default",
    budget: Annotated[int | None, counted("By default what fits in --minutes.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="When to stop, to go on in a later call.")] = 9,
    rows: Annotated[int | None, typer.Option(min=2, help="In a batch; by default the method's own.")] = None,
    simulate: Simulate = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """The test accuracy of a method."""
    from ...bench import scratch
    from ...client import DataOptions

    output.require_folder(out)
    experiment = scratch.Experiment(network, data, out, seed, DataOptions(**reading), engine)
    with shown() as progress:
        found = scratch.train(
            experiment, method, test, budget=budget, minutes=minutes, rows=rows, simulate=simulate, progress=progress
        )
    output.result(found, as_json)


@scratch.command()
@grouped(engine=options.ENGINE, reading=options.DATA)
def shares(
    data: Data,
    out: Folder,
    engine: dict[str, Any],
    reading: dict[str, Any],
    network: Network = "resnet20",
    rows: Rows = 250,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Each layer's share at 90% sparsity: by grasp (autograd), zo-grasp, zo-grasp-fresh, uniform and root."""
    from ...bench import scratch
    from ...client import DataOptions

    output.require_folder(out)
    experiment = scratch.Experiment(network, data, out, seed, DataOptions(**reading), engine)
    with experiment.model(simulate=False) as model:
        found = {way: scratch.shares(experiment, model, way, rows) for way in scratch.SHARES}
    moved = {way: scratch.misplaced(found[way], found["grasp"], model) for way in found}
    matrices = [name for name, tensor in model.description.tunable.items() if len(tensor.shape) > 1]
    lines = {"": found, **{name: [f"{found[way][name]:.3f}" for way in found] for name in matrices}}
    lines["misplaced, against grasp"] = [f"{share:.1%}" for share in moved.values()]
    text = output.table({name: "".join(f"{cell:>16}" for cell in cells) for name, cells in lines.items()})
    output.result({"shares": found, "misplaced": moved}, as_json, text)


@scratch.command()
@grouped(engine=options.ENGINE, reading=options.DATA)
def follow(
    data: Data,
    out: Folder,
    engine: dict[str, Any],
    reading: dict[str, Any],
    network: Network = "resnet20",
    steps: Annotated[int, typer.Option(min=20, help="To compare.")] = 200,
    rows: Rows = 128,
    probes: Annotated[int | None, typer.Option(min=21, help="By default a tenth of the weights.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """How closely the loss under real probes follows the simulated one, step by step."""
    from ...bench import scratch
    from ...client import DataOptions

    output.require_folder(out)
    experiment = scratch.Experiment(network, data, out, seed, DataOptions(**reading), engine)
    output.result(scratch.follow(experiment, steps, rows, probes), as_json)
