"""Make a static int8 copy of an image model, calibrated on an .npz of uint8 images: MODEL.onnx DATA.npz OUT.onnx"""

import sys

import numpy as np
import onnx
from onnxruntime import quantization


class Images(quantization.CalibrationDataReader):
    def __init__(self, name: str, pixels: np.ndarray) -> None:
        images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
        self._batches = ({name: batch} for batch in np.array_split(images, 8))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


model, data, out = sys.argv[1:]
images = Images(onnx.load(model).graph.input[0].name, np.load(data)["x"][:512])
quantization.quantize_static(model, out, images, activation_type=quantization.QuantType.QUInt8, reduce_range=True)
