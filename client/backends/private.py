"""A private model, as a client holds it: teachers that give noisy answers, and no others."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ...core.privacy import PrivateBudget
from ...core.private_query import PrivateAnswer, PrivateDescription, PrivateQuery, checked_private
from ...core.query import Answer, Query
from ...protos import codec, errors, oracle_pb2, private_pb2_grpc
from ...protos import private_pb2 as pb
from ..arguments import Array, Inputs, as_tensor, named_inputs
from .backend import Meter
from .channels import Metadata
from .replicas import Replicas
from .transport import FREE_CALL_SECONDS

T = TypeVar("T")


class Teachers:
    """What `model.teachers` gives. It is also that model's backend, which refuses every other query."""

    expands_probes = True

    def __init__(self, replicas: Replicas, model: str, meter: Meter, metadata: Metadata, deadline: float) -> None:
        self._replicas, self.meter, self._metadata, self._deadline = replicas, meter, metadata, deadline
        asked = oracle_pb2.ModelRequest(model=model)
        reply = self._call(lambda stub: stub.Describe(asked, FREE_CALL_SECONDS, metadata))
        self.about = PrivateDescription.from_proto(reply)
        self.description, self._counted = self.about.model, set[str]()

    @property
    def budget(self) -> PrivateBudget:
        """As the ledger has it now. Reading it costs nothing."""
        asked = oracle_pb2.ModelRequest(model=self.description.name)
        reply = self._call(lambda stub: stub.GetBudget(asked, FREE_CALL_SECONDS, self._metadata))
        evaluations = reply.evaluations if reply.HasField("evaluations") else None
        return PrivateBudget(self.about.delta, reply.limit, reply.spent, reply.remaining, evaluations)

    def query(
        self,
        x: Inputs,
        kind: str = "votes",
        *,
        mu: float = 0.0,
        radius: float | None = None,
        centre: Array | None = None,
        request_id: str | None = None,
    ) -> PrivateAnswer:
        """The teachers' mean votes, probabilities, logits or hints for a batch, with noise that makes it μ-private.

        Each teacher's whole answer is first projected on the ball of `radius` about `centre`. The same `request_id`
        and query get the same answer again, at no cost.
        """
        centre = None if centre is None else as_tensor(centre, "the centre")
        query = checked_private(PrivateQuery(named_inputs(x, self.description), kind, mu, radius, centre), self.about)
        return self.send(query, request_id or secrets.token_hex(16))

    def send(self, query: PrivateQuery, request_id: str) -> PrivateAnswer:
        """A query as it is: one that was paid for is answered even if the model has changed since."""
        request = query.to_proto()
        request.model, request.version, request.request_id = self.description.name, self.description.version, request_id
        data = request.SerializeToString()

        def parts() -> Iterator[pb.Part]:
            self.meter.count(bytes_sent=len(data))
            return (
                pb.Part(data=data[at : at + codec.MESSAGE_BYTES]) for at in range(0, len(data), codec.MESSAGE_BYTES)
            )

        with self.meter.holding(query.rows):
            reply = self._call(lambda stub: stub.Ask(parts(), self._deadline, self._metadata), long=True)
            self.meter.count(evaluations=query.rows * (request_id not in self._counted))
            self._counted.add(request_id)
        return PrivateAnswer.from_proto(reply)

    def ask(self, query: Query, request_id: str) -> Answer:
        raise self.refusal()

    def weights(self) -> dict[str, torch.Tensor]:
        raise self.refusal()

    def refusal(self) -> errors.PrivateModel:
        return errors.PrivateModel(f"{self.description.name} is private: it gives only noisy answers, as to `distill`")

    def remaining(self) -> int | None:
        return self.budget.evaluations

    def close(self) -> None:
        self._replicas.close()

    def _call(self, method: Callable[[Any], T], long: bool = False) -> T:
        return self._replicas.call(lambda r: method(private_pb2_grpc.PrivateOracleStub(r.channel)), long=long)
