"""Keeping the shape of a batch steady on a GPU.

ONNX Runtime's CUDA Conv keeps cuDNN's plan for one shape, and makes a new one whenever the shape changes. A stage
meets a new number of rows with nearly every group of probes, and a few idle rows cost far less than a plan.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

Tensors = Mapping[str, torch.Tensor]

# An estimate of the input values that a GPU convolves in the millisecond that a plan takes.
_VALUES_A_PLAN = 1 << 23


class Padding:
    """Fills a batch up to the shape that was last planned, until the idle rows have cost as much as a new plan.

    The inputs `by_row`, and all outputs, have independent rows along their first axis.
    """

    def __init__(self, by_row: Sequence[str]) -> None:
        self._by_row = by_row
        self._planned_rows = 0
        self._row_shapes: list[torch.Size] = []
        self._idle_values = 0

    def run(self, run: Callable[[Tensors], dict[str, torch.Tensor]], inputs: Tensors) -> dict[str, torch.Tensor]:
        """What `run` gives for `inputs`."""
        batch = {name: inputs[name] for name in self._by_row}
        rows = len(batch[self._by_row[0]])
        row_shapes = [x.shape[1:] for x in batch.values()]
        missing = self._planned_rows - rows
        self._idle_values += missing * sum(shape.numel() for shape in row_shapes)
        if missing < 0 or row_shapes != self._row_shapes or self._idle_values > _VALUES_A_PLAN:
            missing = self._idle_values = 0
        if missing:
            batch = {name: torch.cat([x, x[-1:].expand(missing, *x.shape[1:])]) for name, x in batch.items()}
        # After running out of memory, a smaller batch must not be filled up again.
        self._planned_rows = 0
        results = run({**inputs, **batch})
        self._planned_rows = rows + missing
        self._row_shapes = row_shapes
        # Copies, or a pass that is kept would keep the idle rows too.
        return {name: x[:rows].clone() for name, x in results.items()} if missing else results
