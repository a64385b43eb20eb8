"""Train a front-end through `backward()` for a hidden forest, whose digits now come faded.

    python examples/front_end.py HOST:PORT

The server is an oracle or an Open Inference Protocol server, with the model that examples/forest.py writes.
"""

import sys

import torch
from sklearn.datasets import load_digits

from zoracle.client import connect
from zoracle.client.front_ends import Affine

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
clean, y = torch.tensor(pixels[900:] / 16).float(), torch.tensor(labels[900:])  # rows that the forest never saw
faded = (clean - 0.5) / 4 + 0.5
train, test = torch.randperm(len(y)).tensor_split([500])

with connect(sys.argv[1]) as model:
    front = Affine(faded[train])
    optimiser = torch.optim.Adam(front.parameters(), 0.05)
    for _ in range(60):
        rows = train[torch.randperm(len(train))[:32]]
        optimiser.zero_grad()
        model.loss(front(faded[rows]), y[rows]).mean().backward()
        optimiser.step()

    for name, x in {"clean": clean, "faded": faded, "faded, with the front-end": front(faded)}.items():
        print(f"{name}: {(model.predict(x[test]) == y[test]).float().mean():.1%}")
    print(f"evaluations: {model.spent:,}")
