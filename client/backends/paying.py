"""Paying for a query once: by a request id that makes a repeat free, and by a journal of what was answered."""

import hashlib
from dataclasses import dataclass, replace

import torch

from ...core.journal import Journal
from ...core.offset import Offset
from ...core.query import Answer, Query
from ...protos import oracle_pb2 as pb
from .backend import Backend
from .transport import OracleBackend
from .waiting import use_the_wait


@dataclass
class Tag:
    """It numbers a series of queries under `name`, and adds up what their answers cost, whenever they were bought.

    With a `journal`, an answer is written there before it is used, and one that is there already is not asked for.
    """

    name: str
    journal: Journal | None = None
    queries: int = 0
    evaluations: int = 0

    def ask(self, backend: Backend, query: Query) -> Answer:
        self.queries += 1
        request_id = f"{self.name}/{self.queries}"
        if self.journal is not None and isinstance(backend, OracleBackend):
            backend = backend.splitting(self._parallel(self.journal, backend.parallel))
        if self.journal is None:
            answer = _bought(backend, query, request_id)
        elif (found := self.journal.find(key := f"{request_id} {_digest(query)}")) is None:
            self.journal.sync()
            answer = _bought(backend, query, request_id)
            self.journal.add(key, query.evaluations, answer.to_proto().SerializeToString())
        else:
            use_the_wait(query.evaluations)  # so that queries made during this one get the same numbers as before
            answer = Answer.from_proto(pb.QueryReply.FromString(found))
        self.evaluations += query.evaluations
        return answer

    def _parallel(self, journal: Journal, now: int) -> int:
        """A query is a repeat only if it is split as before, so a series keeps the replicas that it began with."""
        if (before := journal.find(key := f"{self.name} replicas")) is not None:
            return int(before)
        journal.add(key, 0, b"%d" % now)
        return now


def _bought(backend: Backend, query: Query, request_id: str) -> Answer:
    with backend.meter.holding(query.evaluations):
        return backend.ask(query, request_id)


def _digest(query: Query) -> str:
    """Hash what the oracle tells a repeat by, so that no answer is taken for another query's."""
    digest = hashlib.sha256(query.offset.digest)
    rest = replace(query, inputs={}, offset=Offset(), tolerance=0.0, curvature=False)  # the large parts are not copied
    digest.update(rest.to_proto().SerializeToString(deterministic=True))
    for name, x in sorted(query.inputs.items()):
        digest.update(f"{name} {x.dtype} {x.shape}".encode())
        digest.update(x.detach().contiguous().view(-1).view(torch.uint8).numpy(force=True).data)
    return digest.hexdigest()[:32]
