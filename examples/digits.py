"""Write the small files that the README and the docs use, from the digits that scikit-learn bundles (UCI).

    python examples/digits.py [FOLDER]

model.onnx is a trained classifier of 8×8 images, with the layers `body` and `head`. train.npz and test.npz are rows
that it never saw, and faded.npz and faded-test.npz the same at a quarter of their contrast. public.npz has 30 labels
among 300 rows, and sensitive.npz gives each of its rows a made-up `patient`.
"""

import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from zoracle.client import export

folder = Path(*sys.argv[1:2])
x, y = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(x))
x, y = (x[order] / 16).astype(np.float32).reshape(-1, 1, 8, 8), y[order]
faded = (x - 0.5) / 4 + 0.5
files = {
    "train.npz": {"x": x[900:1500], "y": y[900:1500]},
    "test.npz": {"x": x[1500:], "y": y[1500:]},
    "faded.npz": {"x": faded[900:1500], "y": y[900:1500]},
    "faded-test.npz": {"x": faded[1500:], "y": y[1500:]},
    "public.npz": {"x": x[:300], "y": np.where(np.arange(300) < 30, y[:300], -1)},
    "sensitive.npz": {"x": x[300:1500], "y": y[300:1500], "patient": np.arange(1200) // 2},
}
if taken := [name for name in (*files, "model.onnx") if (folder / name).exists()]:
    sys.exit(f"{folder / taken[0]} exists; give another folder")
folder.mkdir(parents=True, exist_ok=True)
for name, arrays in files.items():
    np.savez(folder / name, **arrays)

torch.manual_seed(0)
net = nn.Sequential(OrderedDict(flat=nn.Flatten(), body=nn.Linear(64, 32), relu=nn.ReLU(), head=nn.Linear(32, 10)))
optimiser, images, labels = torch.optim.Adam(net.parameters(), 0.01), torch.tensor(x[:900]), torch.tensor(y[:900])
for _ in range(200):
    optimiser.zero_grad()
    nn.functional.cross_entropy(net(images), labels).backward()
    optimiser.step()
export(net, images, folder / "model.onnx")
