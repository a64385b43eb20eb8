"""The backend for a zoracle oracle."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import grpc
import torch

from ..core.description import Description
from ..core.query import Answer, Query
from ..protos import codec, errors, oracle_pb2_grpc
from ..protos import oracle_pb2 as pb
from .backend import Meter, assembled
from .offsets import SentOffsets
from .splitting import pieces

T = TypeVar("T")

_DESCRIBE_SECONDS = 10
_PAUSES = (0.2, 0.5, 1.0)
_OPTIONS = (
    ("grpc.max_receive_message_length", 256 << 20),  # one row of outputs cannot be split
    # A query may compute for many minutes, so pings find a lost server where a deadline could not.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
)


def open_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, _OPTIONS)


class OracleBackend:
    expands_probes = True

    def __init__(self, channel: grpc.Channel, address: str, model: str, meter: Meter) -> None:
        self._channel, self._address, self.meter = channel, address, meter
        self._stub = oracle_pb2_grpc.OracleStub(channel)
        with self._translated():
            reply = self._stub.Describe(pb.ModelRequest(model=model), timeout=_DESCRIBE_SECONDS)
        self.description = Description.from_proto(reply)
        self._model = pb.ModelRequest(model=self.description.name)
        self._offsets = SentOffsets(self.description)

    def remaining(self) -> int | None:
        reply = self._retried(lambda: self._stub.GetBudget(self._model, timeout=_DESCRIBE_SECONDS))
        return reply.remaining if reply.HasField("remaining") else None

    def weights(self) -> dict[str, torch.Tensor]:
        parts = defaultdict(list)
        for reply in self._retried(lambda: list(self._stub.GetWeights(self._model))):
            parts[reply.name].append(codec.decode(reply.values, "a weight"))
        return {name: torch.cat(parts[name]).view(tensor.shape) for name, tensor in self.description.tunable.items()}

    def ask(self, query: Query, request_id: str) -> Answer:
        blocks: list[Answer] = []
        for number, piece in enumerate(pieces(query, self.description)):
            blocks.extend(map(piece.placed, self._request(piece.query, f"{request_id}/{number}")))
        return assembled(query, blocks)

    def close(self) -> None:
        self._channel.close()

    def _request(self, query: Query, request_id: str) -> list[Answer]:
        sent = self._offsets.shortest(query.offset)
        try:
            blocks = self._retried(lambda: self._call(replace(query, offset=sent), request_id))
        except errors.NotCached:
            sent = self._offsets.in_full(query.offset)
            blocks = self._retried(lambda: self._call(replace(query, offset=sent), request_id))
        self._offsets.note(query.offset, sent)
        return blocks

    def _call(self, query: Query, request_id: str) -> list[Answer]:
        request = query.to_proto()
        request.model, request.version, request.request_id = self.description.name, self.description.version, request_id
        self.meter.count(bytes_sent=request.ByteSize())
        call, blocks = self._stub.Query(codec.fragments(request)), []
        try:
            for reply in call:
                self.meter.count(evaluations=reply.charged)
                blocks.append(Answer.from_proto(reply))
        finally:
            call.cancel()  # after Ctrl-C, the oracle stops computing
        return blocks

    def _retried(self, call: Callable[[], T]) -> T:
        """The request's id makes a repeat free."""
        for pause in _PAUSES:
            with contextlib.suppress(errors.Unreachable), self._translated():
                return call()
            time.sleep(pause)
        with self._translated():
            return call()

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise errors.from_rpc_error(error, self._address) from None
