"""Make a static int8 copy of an image model, calibrated on an .npz of uint8 images: MODEL.onnx DATA.npz OUT.onnx"""

import sys
from pathlib import Path

import numpy as np
import torch

from zoracle.bench.speed.models import quantise

model, data, out = map(Path, sys.argv[1:])
quantise(model, torch.from_numpy(np.load(data)["x"][:512]).permute(0, 3, 1, 2) / 255, out)
