"""Map an .npz of uint8 images to (x − 0.5)/4 + 0.5, a quarter of their contrast: DATA.npz OUT.npz"""

import sys

import numpy as np

data = np.load(sys.argv[1])
np.savez(sys.argv[2], x=(data["x"].astype(np.float32) / 255 - 0.5) / 4 + 0.5, y=data["y"])
