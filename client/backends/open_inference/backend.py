"""Losses and labels from a server that gives only outputs."""

import hashlib
from collections.abc import Mapping
from typing import get_args

import torch

from ....core import losses
from ....core.choices import OutputKind
from ....core.description import Description, Input, fits
from ....core.outputs import chosen_output, could_be, head_for
from ....core.query import Answer, Query
from ....core.trial import Trial, agree, sizings
from ....protos.errors import BadModel, InvalidArgument, ModelFailed, NotPermitted
from ..backend import Meter
from .batching import Batcher
from .declared import Declared, inputs_of
from .wire import DTYPES, Endpoint, Refused

Tensors = Mapping[str, torch.Tensor]

_KINDS = get_args(OutputKind)
_SET_KIND = f"set output_kind (--output-kind) to one of {', '.join(_KINDS)}"
# A GPU's kernels do not round alike from run to run.
_SAME = 1e-4


class OpenInferenceBackend:
    """Metadata does not say what an output means, or whether rows affect one another, so three trial batches do."""

    expands_probes = False

    def __init__(self, endpoint: Endpoint, meter: Meter, declared: Declared) -> None:
        output, kind = declared.get("output"), declared.get("output_kind")
        if kind is not None and kind not in _KINDS:
            raise InvalidArgument(f"there is no output kind {kind!r}; {_SET_KIND}")
        self._endpoint, self.meter = endpoint, meter
        metadata = endpoint.metadata()
        inputs, fixed_rows, batched = inputs_of(metadata, declared)
        self._run = Batcher(endpoint, meter, fixed_rows, batched)
        if output and metadata.outputs:
            floats = [tensor.name for tensor in metadata.outputs if DTYPES.get(tensor.datatype, "").startswith("float")]
            chosen_output(floats, output)
        self._asked = [output] if output else [tensor.name for tensor in metadata.outputs]

        trial, answered = self._first_trial(inputs, fixed_rows)
        floats = [name for name, y in answered.items() if y.is_floating_point()]
        if not floats:
            raise BadModel(
                "the server gave no output of floats with a row for each input row; set output (--output) to the name "
                "of the model's logits or probabilities. For scikit-learn that is predict_proba on MLServer, while "
                "KServe's own server must be started with the variable PREDICT_PROBA=true"
            )
        self._output = chosen_output(floats, output)
        sample = answered[self._output]
        self._head = head_for(sample, trial.row_shape(sample), kind)
        if kind is None and self._head.declared in ("logits", "values") and could_be("sigmoids", sample):
            raise BadModel(f"output {self._output!r} lies in 0..1, as sigmoids do, but so might others; {_SET_KIND}")
        # A label beside the scores is how to notice classes that are not numbered from 0.
        labels = [name for name, y in answered.items() if name not in floats and y.numel() == len(y)]
        self._label = labels[0] if labels and self._head.classes and not output else None
        self._asked = [self._output, *filter(None, [self._label])]

        batch = trial.batch()
        repeatable = agree(self._tried(batch)[self._output], sample, _SAME)
        independent = repeatable and agree(self._tried(trial.around(batch, 0))[self._output][0], sample[0], _SAME)
        identity = repr((endpoint.name, endpoint.version, inputs, self._output, self._head))
        self.description = Description(
            name=endpoint.name,
            version=hashlib.sha256(identity.encode()).hexdigest()[:32],
            inputs=inputs,
            output_shape=self._head.output_shape,
            classes=self._head.classes,
            losses=tuple(losses.losses_for(self._head)),
            independent_rows=independent,
            repeatable=repeatable,
            outputs_shared=True,
            device="an Open Inference server",
            path="general",
        )
        # Noise in a row's answer is no reason to keep it with its neighbours.
        self._split = independent or not repeatable or fixed_rows == 1

    def ask(self, query: Query, request_id: str) -> Answer:
        assert query.probes is None and query.noise is None and not query.offset
        head, answered = self._head, self._run(query.inputs, self._asked, split=self._split)
        output = answered.get(self._output)
        if output is None or not fits(output.shape[1:], head.shape):
            raise ModelFailed(f"the server no longer gives output {self._output!r} in the shape that it did")
        if not could_be(head.declared, output.reshape(len(output), -1).double()):
            raise BadModel(f"output {self._output!r} was read as {head.declared}, but these are not; {_SET_KIND}")
        scores, found = head.scores(output.double()), None
        if self._label in answered:
            self._require_numbered(answered[self._label].flatten().long(), losses.class_logits(scores))
        if query.want_losses and query.targets is not None:
            found = losses.LOSSES[query.loss](head, output, query.targets)
        return Answer(
            labels=losses.labels(scores) if query.want_labels else None,
            losses=found,
            outputs=head.outputs(scores).float() if query.want_outputs else None,
        )

    def remaining(self) -> None:
        """Such a server keeps no budget."""

    def weights(self) -> dict[str, torch.Tensor]:
        raise NotPermitted("an Open Inference server shares no weights")

    def close(self) -> None:
        self._endpoint.close()

    def _first_trial(self, inputs: tuple[Input, ...], fixed_rows: int | None) -> tuple[Trial, Tensors]:
        failure = None
        for sized in sizings(inputs):
            trial = Trial(inputs, sized, fixed_rows)
            try:
                return trial, self._tried(trial.batch())
            except Refused as error:
                failure = failure or error
        sent = ", ".join(f"{spec.name}: {spec.dtype} {list(spec.shape)}" for spec in next(sizings(inputs)))
        raise BadModel(
            f"the model fails on trial rows ({sent}); check input_shape (--input-shape), input_dtype (--input-dtype) "
            f"and output (--output); {failure}"
        )

    def _tried(self, batch: Tensors) -> Tensors:
        """Trial rows are the server's work too, so they count against the caller's budget."""
        rows = len(next(iter(batch.values())))
        with self.meter.holding(rows):
            return self._run(batch, self._asked)

    def _require_numbered(self, labels: torch.Tensor, logits: torch.Tensor) -> None:
        known = (labels >= 0) & (labels < logits.shape[1])
        wrong = ~known | (logits.gather(1, labels.where(known, 0)[:, None])[:, 0] < logits.amax(1) - _SAME)
        if wrong.any():
            raise BadModel(
                f"the server labels a row {int(labels[wrong][0])} whose best score is in column "
                f"{int(logits[wrong][0].argmax())}, and targets here are column numbers, from 0; number yours so, "
                f"and set output (--output) to {self._output} to say that you have"
            )
