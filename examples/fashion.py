"""Write Fashion-MNIST (Xiao et al. 2017) as train.npz and test.npz, and a CNN trained on it as cnn.onnx.

python examples/fashion.py FOLDER [STEPS]

FOLDER has its four .gz files, as /usr/share/datasets/fashion-mnist does after `apt install dataset-fashion-mnist`.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch

from zoracle.bench.classifiers import fitted, small_cnn
from zoracle.client import export


def read(name, header):
    return np.frombuffer(gzip.decompress(Path(sys.argv[1], f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)


for name, prefix in (("test", "t10k"), ("train", "train")):
    x, y = read(f"{prefix}-images-idx3", 16).reshape(-1, 28, 28), read(f"{prefix}-labels-idx1", 8)
    np.savez(f"{name}.npz", x=x, y=y)

torch.manual_seed(0)
# The last 5,000 training images are left for choosing settings.
images, labels = torch.tensor(x[:55_000, None]) / 255, torch.tensor(y[:55_000]).long()
export(
    fitted(small_cnn(1, 28, 10), images, labels, steps=int(sys.argv[2]) if sys.argv[2:] else 1200), images, "cnn.onnx"
)
