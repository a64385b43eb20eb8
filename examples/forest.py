"""Fit a scikit-learn forest to 8×8 digits, and write it as ONNX for examples/front_end.py.

pip install skl2onnx
python examples/forest.py examples/mlserver/forest.onnx
"""

import sys
from pathlib import Path

from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

x, y = load_digits(return_X_y=True)
x, y = (x[:900] / 16).astype("float32"), y[:900]  # front_end.py uses the other rows
forest = RandomForestClassifier(random_state=0).fit(x, y)
# The Open Inference Protocol carries tensors, and a ZipMap is not one.
Path(sys.argv[1]).write_bytes(to_onnx(forest, x[:1], options={"zipmap": False}).SerializeToString())
