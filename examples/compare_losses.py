"""Serve each ONNX classifier with no config, and compare its cross-entropy with stock ONNX Runtime's.

    python examples/compare_losses.py MODEL.onnx...

The reference runs the file as it is, a row at a time, and uses none of zoracle's code. The rows are random, in 0..1.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from scipy.special import log_softmax

from zoracle.client import ZoracleError, connect
from zoracle.oracle import serve

BATCHES = (1, 7, 300)
TOLERANCE = 1e-4


def stock_log_probabilities(path: Path, x: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    answers = [session.run(None, {session.get_inputs()[0].name: row[None]})[-1][0] for row in x]
    scores = np.array([list(a.values()) if isinstance(a, dict) else a.ravel() for a in answers], np.float64)
    if scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=1e-4):
        return np.log(scores)
    return log_softmax(scores, 1)


def compare(path: Path) -> bool:
    generator, gaps = np.random.default_rng(0), []
    with serve(path) as server, connect(server.address) as model:
        about = model.description
        for rows in BATCHES:
            x = generator.random((rows, *about.inputs[0].shape)).astype(about.inputs[0].dtype)
            y = generator.integers(about.classes, size=rows)
            expected = -stock_log_probabilities(path, x)[np.arange(rows), y]
            gaps.append(float(np.max(np.abs(model.loss(x, y).numpy() - expected) / np.maximum(1, expected))))
    print(
        f"{path.name}: {about.path} path;", ", ".join(f"{n} rows {g:.0e}" for n, g in zip(BATCHES, gaps, strict=True))
    )
    return all(gap < TOLERANCE for gap in gaps)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    print("largest gap in a row's loss, relative where the loss is above 1")
    agreed = []
    for argument in map(Path, sys.argv[1:]):
        try:
            agreed.append(compare(argument))
        except ZoracleError as error:
            print(f"{argument.name}: refused: {error}")
    sys.exit(not agreed or not all(agreed))
