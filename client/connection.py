"""Opening a connection."""

import contextlib
import math
import os
from typing import Unpack

from ..core.storage import PathLike
from ..protos.errors import InvalidArgument, NotAnOracle, PrivateModel, Unreachable
from .backends.backend import Backend, Meter
from .backends.channels import Security, addresses, with_metadata
from .backends.open_inference import Declared, Endpoint, OpenInferenceBackend
from .backends.private import Teachers
from .backends.replicas import Replica, Replicas
from .backends.transport import OracleBackend
from .model import RemoteModel

PATIENCE_VARIABLE = "ZORACLE_PATIENCE"


def connect(
    address: str,
    *,
    model: str = "",
    budget: int | None = None,
    key: str | None = None,
    tls: bool | None = None,
    ca: PathLike | None = None,
    certificate: PathLike | None = None,
    private_key: PathLike | None = None,
    patience: float | None = None,
    deadline: float = 3600,
    parallel: int | None = None,
    **declared: Unpack[Declared],
) -> RemoteModel:
    """Reach the model named `model`, or the only one, at HOST:PORT: an oracle, or an Open Inference Protocol server.

    `budget` is the caller's own cap on spending, in evaluations. Use the result in a `with` block, or `close` it.

    `key` is by default the variable ZORACLE_KEY. `tls` is by default on, unless the server is on this machine and no
    file is given: `ca` to trust in place of the public authorities, `certificate` and `private_key` for mutual TLS.

    Several addresses, separated by commas, are replicas of one oracle. A query is spread over `parallel` requests, by
    default one for each replica. Each has `deadline` seconds, and is tried again for `patience` seconds if the oracle
    is lost or busy: by default ZORACLE_PATIENCE, or 60.

    `input_shape`, `input_dtype`, `output` and `output_kind` declare what an Open Inference server does not say.
    """
    if unknown := declared.keys() - Declared.__optional_keys__:
        raise TypeError(f"connect() got an unexpected keyword argument {min(unknown)!r}")
    if not 0 < deadline < 1e8 or (parallel is not None and parallel < 1):
        raise InvalidArgument("deadline is a number of seconds above 0, and parallel is at least 1")
    meter, security, patience = Meter(budget), Security(key, tls, ca, certificate, private_key), _seconds(patience)
    with contextlib.ExitStack() as opened:
        members = [
            opened.enter_context(contextlib.closing(Replica(one, security.channel))) for one in addresses(address)
        ]
        try:
            replicas = Replicas(members, patience)
            backend: Backend | None = OracleBackend(replicas, model, meter, security.metadata, deadline, parallel)
        except PrivateModel:
            backend = Teachers(replicas, model, meter, security.metadata, deadline)
        except NotAnOracle:
            if len(members) > 1:
                raise
            backend = None
        except Unreachable as error:
            raise type(error)(f"{error}{_hint(str(error), security.encrypts(members[0].address))}") from None
        if backend is None:
            opened.close()
            channel = opened.enter_context(security.channel(members[0].address, oracle=False))
            endpoint = Endpoint(with_metadata(channel, security.metadata), address, model, meter, deadline)
            backend = OpenInferenceBackend(endpoint, meter, declared)
        elif given := [option for option, value in declared.items() if value is not None]:
            raise InvalidArgument(f"the oracle at {address} describes its own model; leave out {', '.join(given)}")
        opened.pop_all()
    return RemoteModel(backend)


def _seconds(patience: float | None) -> float:
    given = os.environ.get(PATIENCE_VARIABLE) or 60 if patience is None else patience
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= math.inf:
            return float(given)
    raise InvalidArgument(f"the patience is {given!r}; give a number of seconds")


def _hint(failure: str, encrypted: bool) -> str:
    """gRPC's own words for a mismatch about TLS do not say so."""
    failure = failure.lower()
    if "wrong_version_number" in failure:
        return ". The server does not use TLS; if its network can be trusted, set tls=False (--no-tls)"
    if "certificate_verify_failed" in failure or "hostname verification" in failure or "peer name" in failure:
        return ". Its certificate must be for this host, and from a public authority or the one in ca (--ca)"
    if not any(words in failure for words in ("closed", "reset", "end of tcp", "alert", "broken pipe", "http/1")):
        return ""
    if encrypted:
        return ". The server may want mutual TLS (--certificate, --private-key), or no TLS (--no-tls)"
    return ". If the server uses TLS, give ca (--ca), or set tls=True (--tls)"
