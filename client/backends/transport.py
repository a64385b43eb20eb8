"""The backend for a zoracle oracle."""

import copy
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import grpc
import torch

from ...core.description import Description
from ...core.offset import Offset
from ...core.probes import WeightDirections
from ...core.query import Answer, Query
from ...core.validation import is_quick
from ...protos import codec, errors
from ...protos import oracle_pb2 as pb
from .backend import Meter, assembled
from .channels import Metadata
from .offsets import Bases, in_full
from .replicas import Replica, Replicas, Stop
from .splitting import Piece, pieces
from .waiting import has_work, use_the_wait

FREE_CALL_SECONDS = 10
# A quick query sends nothing until it is done, so it must be short as well as small.
_QUICK_EVALUATIONS = 256
# gRPC sends a stream from a thread of its own, which the caller's work would hold up by taking the GIL.
_HEAD_START_SECONDS = 0.01


@dataclass
class _Request:
    """One piece of a query, over all the attempts to send it. `charged` is what their replies have reported."""

    query: Query
    id: str
    stop: Stop | None
    to_follow: int
    charged: int = 0
    unheard: bool = False  # an attempt ended in a way that leaves its charge unknown


class OracleBackend:
    """`deadline` is for each request, in seconds. `parallel` requests are sent at once; by default one a replica."""

    expands_probes = True

    def __init__(
        self, replicas: Replicas, model: str, meter: Meter, metadata: Metadata, deadline: float, parallel: int | None
    ) -> None:
        self._replicas, self.meter, self._metadata, self._deadline = replicas, meter, metadata, deadline
        asked = pb.ModelRequest(model=model)
        reply = replicas.call(lambda r: r.stub.Describe(asked, FREE_CALL_SECONDS, metadata), patient=False)
        self.description = Description.from_proto(reply)
        self._model = pb.ModelRequest(model=self.description.name, version=self.description.version)
        self.parallel = parallel or max(len(replicas.members), self.description.replicas)
        self._bases = Bases()
        self._ceiling = 0.0  # what the meter would read at the end of the owner's budget, when that was last asked

    def remaining(self) -> int | None:
        asked = pb.ModelRequest(model=self.description.name)
        reply = self._replicas.call(lambda r: r.stub.GetBudget(asked, FREE_CALL_SECONDS, self._metadata))
        return reply.remaining if reply.HasField("remaining") else None

    def weights(self) -> dict[str, torch.Tensor]:
        parts, asked = defaultdict(list), pb.ModelRequest(model=self._model.model, version=self.description.revision)
        call = self._replicas.call
        for reply in call(lambda r: list(r.stub.GetWeights(asked, self._deadline, self._metadata)), long=True):
            parts[reply.name].append(codec.decode(reply.values, "a weight"))
        return {name: torch.cat(parts[name]).view(tensor.shape) for name, tensor in self.description.tunable.items()}

    def ask(self, query: Query, request_id: str) -> Answer:
        parts = list(pieces(query, self.description, self.parallel))
        stop = Stop() if self.parallel > 1 and len(parts) > 1 and self._affordable(query.evaluations) else None

        def answer(number: int, piece: Piece, to_follow: int = 0) -> list[Answer]:
            return [*map(piece.placed, self._answer(_Request(piece.query, f"{request_id}/{number}", stop, to_follow)))]

        if len(parts) == 1:
            blocks = answer(0, parts[0])
            whole = len(blocks) == 1 and query.probes is None and query.noise is None
            return blocks[0] if whole else assembled(query, blocks)
        if stop is None:
            # So the oracle refuses the first piece that is no repeat, and none is paid for in vain.
            costs = itertools.accumulate(piece.query.evaluations for piece in parts)
            in_turn = zip(itertools.count(), parts, (query.evaluations - cost for cost in costs))
            return assembled(query, [block for part in in_turn for block in answer(*part)])
        with ThreadPoolExecutor(self.parallel, "zoracle-request") as threads:
            futures = [threads.submit(answer, *part) for part in enumerate(parts)]
            try:
                use_the_wait(query.evaluations)
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                # After an error or Ctrl-C, the oracles stop computing.
                threads.shutdown(wait=False, cancel_futures=True)
                stop.set()
        return assembled(query, [block for future in futures for block in future.result()])

    def splitting(self, parallel: int) -> "OracleBackend":
        """Give a view of this connection that splits queries as it would for so many requests at once."""
        if parallel == self.parallel:
            return self
        view = copy.copy(self)
        view.parallel = parallel
        return view

    def close(self) -> None:
        self._replicas.close()

    def _affordable(self, evaluations: int) -> bool:
        if self.meter.spent + evaluations > self._ceiling:
            self._ceiling = math.inf if (left := self.remaining()) is None else self.meter.spent + left
        return self.meter.spent + evaluations <= self._ceiling

    def _answer(self, request: _Request) -> list[Answer]:
        offset = self._bases.rebased(request.query.offset, self.description)

        def attempt(replica: Replica) -> list[Answer]:
            sent = replica.offsets.shortest(offset, self.description)
            try:
                blocks = self._call(replica, request, sent)
            except errors.NotCached:
                blocks = self._call(replica, request, sent := in_full(offset, self.description))
            replica.offsets.note(offset, sent)
            return blocks

        blocks = self._replicas.call(attempt, long=True, stop=request.stop)
        if request.unheard and not request.charged:
            # The answer came free because a lost attempt had paid for it.
            self.meter.count(evaluations=request.query.evaluations)
        return blocks

    def _call(self, replica: Replica, request: _Request, offset: Offset) -> list[Answer]:
        query = request.query
        message = (query if offset is query.offset else replace(query, offset=offset)).to_proto()
        seeded = query.offset.sizes or isinstance(query.probes, WeightDirections)
        message.model, message.request_id = self._model.model, request.id
        message.evaluations_to_follow = request.to_follow
        version = self.description.revision if seeded else self._model.version
        message.version = f"{version}@{self.description.pin}" if self.description.pin else version
        self.meter.count(bytes_sent=(size := message.ByteSize()))
        small = size <= codec.MESSAGE_BYTES and query.evaluations <= _QUICK_EVALUATIONS
        call, blocks, earlier = None, [], request.charged
        try:
            if not (small and request.stop is None and is_quick(query, self.description)):
                sent = threading.Event()
                replies = call = replica.stub.Query(_sending(message, sent), self._deadline, self._metadata)
                if request.stop:
                    request.stop.watch(call)
                if has_work(query.evaluations):
                    sent.wait(_HEAD_START_SECONDS)
                    use_the_wait(query.evaluations)
            elif has_work(query.evaluations):
                call = replica.stub.QuickQuery.future(message, self._deadline, self._metadata)
                use_the_wait(query.evaluations)
                replies = call.result().replies
            else:
                replies = replica.stub.QuickQuery(message, self._deadline, self._metadata).replies
            for reply in replies:
                if reply.charged:
                    request.charged += reply.charged
                    self.meter.count(evaluations=reply.charged)
                else:
                    blocks.append(Answer.from_proto(reply))
        except grpc.RpcError as raw:
            # A QuickQuery that fails has no replies to tell of its charge.
            if request.charged == earlier and (charged := errors.charge_of(raw)):
                request.charged += charged
                self.meter.count(evaluations=charged)
            error = errors.from_rpc_error(raw, replica.address)
            if isinstance(error, errors.NotCached):
                raise error from None
            request.unheard |= type(error) in (errors.Unreachable, errors.LedgerDown)
            raise
        finally:
            if call is not None:
                call.cancel()  # after Ctrl-C, the oracle stops computing
        return blocks


def _sending(message: pb.QueryRequest, sent: threading.Event) -> Iterator[pb.QueryRequest]:
    yield from codec.fragments(message)
    sent.set()
