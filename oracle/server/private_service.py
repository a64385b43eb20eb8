"""The gRPC methods of private models. No noisy byte leaves before it is in the ledger, beside its charge."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from ...core.permissions import not_offered
from ...core.privacy import cost_of
from ...core.private_query import PrivateQuery, checked_private
from ...protos import errors, oracle_pb2
from ...protos import private_pb2 as pb
from ...protos.parsing import parsed
from ..ledger import Caller, DataSets, Ledger, Order, Purchase
from ..private.ensemble import Ensemble
from .access import chosen
from .guard import Call, Guard
from .service import Messages, on, require_bytes, require_request_id

NAME = pb.DESCRIPTOR.services_by_name["PrivateOracle"].full_name


class PrivateService:
    """To swap `models` is to reload. With `shares`, each key spends its own share of a data set's budget."""

    def __init__(self, models: Mapping[str, Ensemble], ledger: Ledger, guard: Guard, shares: bool) -> None:
        self.models, self.ledger = models, ledger
        self._guard, self._shares, self._data_sets = guard, shares, DataSets(ledger.database)

    def handler(self, threads: ThreadPoolExecutor) -> grpc.GenericRpcHandler:
        unary = grpc.stream_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": unary(on(threads, self._describe), None, pb.PrivateDescription.SerializeToString),
            "GetBudget": unary(on(threads, self._budget), None, pb.PrivateBudget.SerializeToString),
            "Ask": unary(on(threads, self._ask)),
        }
        return grpc.method_handlers_generic_handler(NAME, methods)

    def _describe(self, messages: Messages, context: grpc.ServicerContext) -> pb.PrivateDescription:
        with self._guard.call("PrivateDescribe", context) as (call, _):
            ensemble, _ = self._named(messages, call)
            return ensemble.description.to_proto()

    def _budget(self, messages: Messages, context: grpc.ServicerContext) -> pb.PrivateBudget:
        with self._guard.call("PrivateGetBudget", context) as (call, _):
            ensemble, caller = self._named(messages, call)
            left = self._data_sets.budget(ensemble.description.data_set, caller.key if self._shares else None)
            evaluations = self.ledger.remaining(caller.key, call.model)
            return pb.PrivateBudget(
                limit=left.limit, spent=left.spent, remaining=left.remaining, evaluations=evaluations
            )

    def _ask(self, messages: Messages, context: grpc.ServicerContext) -> bytes:
        with self._guard.call("PrivateAsk", context) as (call, _):
            request, size = self._read(messages, call)
            ensemble, caller = self._chosen(request.model, call)
            about, call.request_id, query = ensemble.description, request.request_id, PrivateQuery.from_proto(request)
            # Neither the model's name nor its version is in it, so what was paid for outlasts renaming and retraining.
            digest = hashlib.sha256(query.to_proto().SerializeToString(deterministic=True)).digest()
            if (stored := self._data_sets.stored(ensemble.marks, caller.key, call.request_id, digest)) is not None:
                return stored
            if request.version not in ("", about.model.version):
                raise errors.VersionMismatch("the oracle now serves other teachers; connect again")
            require_bytes(size, about.model.limits.request_bytes)
            query = checked_private(query, about)
            order = Order(caller.key, call.model, query.rows, None, call.request_id)
            if about.training_mu:
                return self._answer_freely(ensemble, query, order, digest, call)
            purchase = Purchase(ensemble.marks, order, cost_of(query.mu), digest, self._shares)
            with ensemble.turn:
                # Tried first, so that no teacher runs for a query that cannot be paid for.
                if (stored := self._data_sets.try_out(purchase, self.ledger)) is not None:
                    return stored
                # From here on it is charged, whether or not the caller waits. Nothing is ever refunded.
                fresh = ensemble.answer(query).to_proto().SerializeToString()
                kept = self._data_sets.release(purchase, self.ledger, fresh)
            call.charged = query.rows if kept is fresh else 0
            return kept

    def _answer_freely(self, ensemble: Ensemble, query: PrivateQuery, order: Order, digest: bytes, call: Call) -> bytes:
        """A teacher that DP-SGD trained has been paid for. Its answers cost only evaluations."""
        ledger, receipt = self.ledger, hashlib.sha256(repr(order).encode() + digest).digest()
        charge = ledger.charge(Order(order.key, order.model, order.evaluations, receipt, order.request_id))
        call.charged = charge.evaluations
        try:
            with ensemble.turn:
                return ensemble.answer(query).to_proto().SerializeToString()
        except Exception:
            if charge.evaluations:
                ledger.refund(charge, charge.evaluations)
                call.charged = 0
            raise
        finally:
            ledger.end(charge)

    def _read(self, messages: Messages, call: Call) -> tuple[pb.PrivateRequest, int]:
        data = bytearray()
        most = max((one.description.model.limits.request_bytes for one in self.models.values()), default=1 << 12)
        for message in call.received(messages):
            if not (part := parsed(pb.Part, message).data):
                raise errors.InvalidArgument("a part of the request is empty")
            require_bytes(len(data) + len(part), most)
            call.receiving(len(data) + len(part))
            data += part
        request = parsed(pb.PrivateRequest, data)
        require_request_id(request.request_id)
        if not request.request_id:
            raise errors.InvalidArgument("a private query needs a request id, so that a retry is not charged again")
        return request, len(data)

    def _named(self, messages: Messages, call: Call) -> tuple[Ensemble, Caller]:
        return self._chosen(parsed(oracle_pb2.ModelRequest, next(call.received(messages), b"")).model, call)

    def _chosen(self, name: str, call: Call) -> tuple[Ensemble, Caller]:
        """The key is looked up again, so that a call that was opened and left waiting does not outlast a revocation."""
        models, caller = self.models, self._guard.identify(call.context)
        call.model = chosen(models, caller, name, "private model")
        if "private" not in caller.on(call.model):
            raise not_offered(models[call.model].description.model, "private")
        return models[call.model], caller
