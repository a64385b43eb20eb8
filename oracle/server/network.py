"""Where an oracle may listen, and with which certificates."""

import ssl

import grpc

from ...protos.addresses import host_and_port, is_loopback
from ...protos.errors import BadModel, InvalidArgument
from ..settings import OracleSettings, TlsSettings

# What a server needs for the oracle's guards to hold, and for its clients to be served.
SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # else a second oracle would silently share the port
    ("grpc.compression_enabled_algorithms_bitset", 1),  # none: a compressed request can be tiny, and expand a lot
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # clients ping during long queries
    ("grpc.keepalive_time_ms", 60_000),  # a caller that has vanished gives up its places in the queue
    ("grpc.keepalive_timeout_ms", 20_000),
)


def network_problems(settings: OracleSettings) -> list[str]:
    problems = []
    try:
        if settings.metrics is not None:
            host_and_port(settings.metrics, "metrics")
        host, _ = host_and_port(settings.listen, "listen")
    except InvalidArgument as error:
        problems.append(str(error))
    else:
        lacking = {
            "keys": not settings.keys and "let anyone on the network query the model; set keys = true",
            "tls": not settings.tls and "send keys and data in clear; add a [tls] table",
        }
        problems += [
            f'listening on {host} would {harm} in oracle.toml or, if a proxy in front sees to it, add "{what}" to '
            "proxy_provides"
            for what, harm in lacking.items()
            if harm and not is_loopback(host) and what not in settings.proxy_provides
        ]
    try:
        credentials(settings.tls)
    except BadModel as error:
        problems += error.problems
    return problems


def credentials(tls: TlsSettings | None) -> grpc.ServerCredentials | None:
    """gRPC says of a bad certificate only that it cannot bind, so the files are tried with `ssl` first."""
    if tls is None:
        return None
    try:
        certificate, key = tls.certificate.read_bytes(), tls.private_key.read_bytes()
        callers = tls.client_ca.read_bytes() if tls.client_ca else None
    except OSError as error:
        raise BadModel(f"tls: cannot read {error.filename}: {error.strerror}") from None
    context, what = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "a certificate and its unencrypted private key"
    try:
        context.load_cert_chain(tls.certificate, tls.private_key, password=lambda: b"")
        if tls.client_ca:
            what = "certificates for client_ca"
            context.load_verify_locations(tls.client_ca)
    except ssl.SSLError as error:
        raise BadModel(f"tls: the files are not {what}, in PEM: {error.reason or error}") from None
    return grpc.ssl_server_credentials([(key, certificate)], callers, require_client_auth=callers is not None)
