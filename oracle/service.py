"""The gRPC methods: each translates, delegates, and keeps the model out of its errors."""

import contextlib
import hashlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping

import grpc

from ..core.query import Answer, Query
from ..core.validation import checked, require_within_limits
from ..protos import codec, errors, oracle_pb2_grpc
from ..protos import oracle_pb2 as pb
from . import answering, replies
from .engine import Tensors
from .ledger import Ledger
from .model import Model

log = logging.getLogger(__name__)


class Service(oracle_pb2_grpc.OracleServicer):
    def __init__(self, models: Mapping[str, Model], ledger: Ledger) -> None:
        self._models, self._ledger = models, ledger

    def Describe(self, request: pb.ModelRequest, context: grpc.ServicerContext) -> pb.Description:
        with _guarded(context):
            return self._model(request.model).description.to_proto()

    def GetBudget(self, request: pb.ModelRequest, context: grpc.ServicerContext) -> pb.Budget:
        return pb.Budget(remaining=self._ledger.remaining)

    def GetWeights(self, request: pb.ModelRequest, context: grpc.ServicerContext) -> Iterator[pb.WeightsReply]:
        with _guarded(context):
            model = self._model(request.model)
            if not model.description.weights_shared:
                raise errors.NotPermitted("the owner does not share the model's weights")
            for name, weight in model.general.weights.items():
                for values in weight.float().flatten().split(codec.MESSAGE_BYTES // 4):
                    yield pb.WeightsReply(name=name, values=codec.encode(values))

    def Query(self, messages: Iterator[pb.QueryRequest], context: grpc.ServicerContext) -> Iterator[pb.QueryReply]:
        with _guarded(context):
            request = codec.joined(messages, max(m.description.limits.request_bytes for m in self._models.values()))
            model = self._model(request.model)
            if request.version not in ("", model.description.version):
                raise errors.VersionMismatch("the oracle now serves another version of the model; connect again")
            query = checked(Query.from_proto(request), model.description)
            require_within_limits(query, model.description)
            plan, offset = answering.plan(model, query), model.offsets.find(query.offset)
            receipt = _receipt(request, query)
            del request
            yield from self._charged(plan, offset, receipt, context)

    def _charged(
        self, plan: answering.Plan, offset: Callable[[], Tensors], receipt: bytes | None, context: grpc.ServicerContext
    ) -> Iterator[pb.QueryReply]:
        charged, answered = self._ledger.charge(plan.query.evaluations, receipt), 0
        yield pb.QueryReply(charged=charged)
        try:
            blocks = itertools.takewhile(lambda _: context.is_active(), answering.answer(plan, offset()))
            for block in replies.messages(blocks):
                answered += _evaluations(block, plan.query)
                yield block.to_proto()
        except Exception:
            refund = max(0, charged - answered)
            self._ledger.refund(refund, receipt)
            yield pb.QueryReply(charged=-refund)
            raise

    def _model(self, name: str) -> Model:
        if not name and len(self._models) == 1:
            return next(iter(self._models.values()))
        if name not in self._models:
            asked = f"has no model {name[:200]!r}" if name else "has several models"
            raise errors.UnknownModel(f"the oracle {asked}; choose one of {', '.join(self._models)}")
        return self._models[name]


def _receipt(request: pb.QueryRequest, query: Query) -> bytes | None:
    """What a repeat must match: the id and the content, with the offset the same however it was sent."""
    if not request.request_id:
        return None
    request.ClearField("offset")
    return hashlib.sha256(query.offset.digest + request.SerializeToString(deterministic=True)).digest()


def _evaluations(block: Answer, query: Query) -> int:
    if block.differences is not None:
        return block.differences.numel() * (1 if query.per_row else query.rows)
    return next(len(part) for part in (block.labels, block.losses, block.outputs) if part is not None)


@contextlib.contextmanager
def _guarded(context: grpc.ServicerContext) -> Iterator[None]:
    """gRPC would send the text of any exception, and those of ONNX Runtime name nodes and tensors."""
    try:
        yield
    except grpc.RpcError:
        raise  # the caller has gone
    except errors.ZoracleError as error:
        context.abort_with_status(errors.to_status(error))
    except Exception:
        incident = secrets.token_hex(4)
        log.exception("incident %s", incident)
        message = (
            "the model failed on this query, and what it did not answer is not charged. Check the sizes of free "
            f"dimensions and the range of integer inputs; the owner's log has the cause, under incident {incident}"
        )
        context.abort_with_status(errors.to_status(errors.ModelFailed(message)))
