"""An MLServer runtime for an ONNX file, which MLServer lacks."""

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse
from mlserver.utils import get_model_uri


class OnnxModel(MLModel):
    async def load(self) -> bool:
        self._session = onnxruntime.InferenceSession(await get_model_uri(self.settings))
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        feeds = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        names = [output.name for output in payload.outputs or self._session.get_outputs()]
        outputs = map(NumpyCodec.encode_output, names, self._session.run(names, feeds))
        return InferenceResponse(model_name=self.name, outputs=list(outputs))
