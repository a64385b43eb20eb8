"""The gRPC methods: each translates and delegates."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import grpc

from ...core.permissions import not_offered
from ...core.query import Answer, Query
from ...core.validation import checked, is_quick, require_few_seeds, require_within_limits, seed_bytes
from ...protos import codec, errors
from ...protos import oracle_pb2 as pb
from ...protos.parsing import Lifted, parsed
from ..ledger import Caller, Ledger, Order
from ..model import Model
from ..queries import votes
from ..queries.offset_cache import Expansion
from ..queries.plan import Plan, plan
from ..settings import OracleSettings
from . import streaming
from .access import View, view
from .admission import FreeFailures
from .guard import Call, Guard
from .scheduler import Scheduler

NAME = pb.DESCRIPTOR.services_by_name["Oracle"].full_name
_ID_CHARACTERS = 200
_SLOW_UPLOAD_SECONDS = 1
_NAME_BYTES = 8 << 20

Messages = Iterator[bytes]


class Service:
    """To swap `models` is to reload: a call reads them once, and ends on the model that it began on."""

    def __init__(self, models: Mapping[str, Model], settings: OracleSettings, ledger: Ledger, guard: Guard) -> None:
        self.models, self.ledger, self.private = models, ledger, tuple(settings.private)
        self._guard, self._replicas, self._queue_bytes = guard, settings.replicas, settings.queue_bytes
        self._scheduler = Scheduler(guard.places)
        self._failures = FreeFailures(settings.free_failures)

    def close(self) -> None:
        self._scheduler.close()

    def handler(self, threads: ThreadPoolExecutor) -> grpc.GenericRpcHandler:
        """Every request is taken as a stream of bytes: gRPC would read and parse a unary one before its key is seen."""
        unary, streamed = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": unary(on(threads, self._describe), None, pb.Description.SerializeToString),
            "GetBudget": unary(on(threads, self._budget), None, pb.Budget.SerializeToString),
            "GetWeights": streamed(on(threads, self._weights), None, pb.WeightsReply.SerializeToString),
            "Query": streamed(on(threads, self._query), None, pb.QueryReply.SerializeToString),
            "QuickQuery": unary(on(threads, self._quick_query), None, pb.QueryReplies.SerializeToString),
        }
        return grpc.method_handlers_generic_handler(NAME, methods)

    def _describe(self, messages: Messages, context: grpc.ServicerContext) -> pb.Description:
        with self._asking("Describe", messages, context) as (seen, _, _):
            return replace(seen.description, replicas=self._replicas).to_proto()

    def _budget(self, messages: Messages, context: grpc.ServicerContext) -> pb.Budget:
        with self._asking("GetBudget", messages, context) as (seen, _, caller):
            return pb.Budget(remaining=self.ledger.remaining(caller.key, seen.description.name))

    def _weights(self, messages: Messages, context: grpc.ServicerContext) -> Iterator[pb.WeightsReply]:
        with self._asking("GetWeights", messages, context) as (seen, call, _):
            if not seen.description.weights_shared:
                raise not_offered(seen.description, "weights")
            yield from call.sent(_shared_weights(seen))

    def _query(self, messages: Messages, context: grpc.ServicerContext) -> Iterator[pb.QueryReply]:
        with self._guard.call("Query", context) as (call, caller):
            yield from call.sent(self._answered(messages, call, caller, streams=True))

    def _quick_query(self, messages: Messages, context: grpc.ServicerContext) -> pb.QueryReplies:
        with self._guard.call("QuickQuery", context) as (call, caller):
            return pb.QueryReplies(replies=list(self._answered(messages, call, caller, streams=False)))

    @contextlib.contextmanager
    def _asking(
        self, method: str, messages: Messages, context: grpc.ServicerContext
    ) -> Iterator[tuple[View, Call, Caller]]:
        with self._guard.call(method, context) as (call, caller):
            began, request = time.monotonic(), parsed(pb.ModelRequest, next(call.received(messages), b""))
            yield self._view(request, call, caller, began), call, caller

    def _view(self, request: pb.ModelRequest | pb.QueryRequest, call: Call, caller: Caller, began: float) -> View:
        # A call that was opened and left waiting must not outlast a revocation.
        if time.monotonic() - began > _SLOW_UPLOAD_SECONDS:
            caller = self._guard.identify(call.context)
        seen = view(self.models, self.private, caller, request.model, request.version)
        call.model = seen.description.name
        return seen

    def _answered(self, messages: Messages, call: Call, caller: Caller, streams: bool) -> Iterator[pb.QueryReply]:
        """All that can be refused is refused before the charge, and the charge is durable before any work."""
        seen, query, order = self._read(messages, call, caller)
        if not streams and not is_quick(query, seen.description):
            raise errors.TooLarge("the answer may not fit in one message; use Query")
        planned = plan(seen.model, query, seen.mount, caller.key)
        work = functools.partial(_work, seen.model.offsets.find(query.offset, caller.key))
        ledger = self.ledger
        charge = ledger.charge(order)
        call.charged, answered = charge.evaluations, 0
        try:
            yield pb.QueryReply(charged=charge.evaluations)
            blocks = self._scheduler.shared(planned, work, call.who, call.context.is_active, streams)
            for block in streaming.messages(blocks):
                answered += _evaluations(block, query) if streams else 0
                yield block.to_proto()
        except Exception:
            computed = planned.effort.evaluations
            is_free = computed <= answered or not charge.evaluations or self._failures.take(caller.key)
            if (refund := charge.evaluations - (answered if is_free else computed)) > 0:
                ledger.refund(charge, refund)
                call.charged -= refund
                yield pb.QueryReply(charged=-refund)
            raise
        finally:
            ledger.end(charge)

    def _read(self, messages: Messages, call: Call, caller: Caller) -> tuple[View, Query, Order]:
        def receiving(size: int) -> None:
            require_bytes(size, most)
            call.receiving(size)

        began, limits = time.monotonic(), [model.description.limits for model in self.models.values()]
        most = max((one.request_bytes for one in limits), default=codec.MESSAGE_BYTES)
        lifted = Lifted(_NAME_BYTES + max((seed_bytes(one) for one in limits), default=0))
        request, size = codec.joined(call.received(messages), receiving, lifted)
        seen = self._view(request, call, caller, began)
        require_bytes(size, seen.description.limits.request_bytes)
        require_request_id(request.request_id)
        call.request_id = request.request_id
        require_few_seeds(request, seen.description)
        query = checked(Query.from_proto(request, lifted), seen.description)
        require_within_limits(query, seen.description)
        if query.offset.sizes or query.offset.cached:
            # A few bytes stand for a whole offset, which the call will hold.
            expanded = 4 * sum(tensor.size for tensor in seen.description.tunable.values())
            call.receiving(max(size, min(size + expanded, self._queue_bytes // 2)))
        to_follow = request.evaluations_to_follow
        receipt = _receipt(request, query, seen, caller) if request.request_id else None
        return seen, query, Order(caller.key, call.model, query.evaluations, receipt, call.request_id, to_follow)


def on(threads: ThreadPoolExecutor, method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, for gRPC to run on `threads`. The server's own stay free for health checks and its other services."""

    def run(messages: Any, context: grpc.ServicerContext) -> Any:
        return method(messages, context)

    run.experimental_thread_pool = threads  # type: ignore[attr-defined]
    return run


def _receipt(request: pb.QueryRequest, query: Query, seen: View, caller: Caller) -> bytes:
    """What a repeat must match: the key, the id and the content, with the offset the same however it was sent."""
    for field in ("offset", "tolerance", "curvature"):  # the price is the same at any precision
        request.ClearField(field)
    request.model, request.version, request.evaluations_to_follow = seen.description.name, seen.description.revision, 0
    receipt = hashlib.sha256(hashlib.sha256(caller.key.encode()).digest() + query.offset.digest)
    receipt.update(request.SerializeToString(deterministic=True))
    return receipt.digest()


def require_request_id(request_id: str) -> None:
    if len(request_id) > _ID_CHARACTERS or not request_id.isprintable():
        raise errors.InvalidArgument(f"a request id is at most {_ID_CHARACTERS} printable characters")


def require_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise errors.TooLarge(f"the request is over the limit of {limit:,} bytes")


def _shared_weights(seen: View) -> Iterator[pb.WeightsReply]:
    for name in seen.description.tunable:
        real = seen.model.real_names.get(name, name)
        weight = seen.model.general.weights[real].float().cpu() + seen.mount.offset.get(real, 0)
        for values in weight.flatten().split(codec.MESSAGE_BYTES // 4):
            yield pb.WeightsReply(name=name, values=codec.encode(values))


def _work(expansion: Expansion, plan: Plan) -> Iterator[Answer]:
    offset = yield from expansion
    yield from votes.answer(plan, offset)


def _evaluations(block: Answer, query: Query) -> int:
    if block.differences is not None:
        return block.differences.numel() * (1 if query.per_row else query.rows)
    if block.votes is not None:
        return block.votes.numel()
    rows = next((len(part) for part in (block.labels, block.losses, block.outputs) if part is not None), 0)
    return rows * query.label_draws
