"""Channels to a server: encrypted unless it is on this machine, and never carrying a key in clear to another."""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from ...core.storage import PathLike
from ...protos.addresses import host_and_port, is_loopback
from ...protos.errors import BadFile, InvalidArgument

Metadata = tuple[tuple[str, str], ...]

KEY_VARIABLE = "ZORACLE_KEY"
_OPTIONS = (
    ("grpc.max_receive_message_length", 256 << 20),  # one row of outputs cannot be split
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),  # gRPC's own skip a large request, so ours do them all
)
# A query may compute for many minutes, so pings find a lost server sooner than a deadline could. An oracle allows them
# often. By default, any other gRPC server hangs up on a client that pings more than once in five minutes.
_ORACLE_PING_MS, _STOCK_PING_MS = 20_000, 360_000
# A name may stand for several replicas, as a headless Service's does.
_REMOTE = (("grpc.lb_policy_name", "round_robin"), ("grpc.dns_min_time_between_resolutions_ms", 2_000))
# Else http_proxy would take a key in clear off this machine.
_LOCAL = (("grpc.enable_http_proxy", 0),)


@dataclass(frozen=True)
class Security:
    """`connect` explains the fields."""

    key: str | None = field(default=None, repr=False)
    tls: bool | None = None
    ca: PathLike | None = None
    certificate: PathLike | None = None
    private_key: PathLike | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.private_key is None):
            raise InvalidArgument("mutual TLS needs both certificate and private_key")
        if self.tls is False and (self.ca or self.certificate):
            raise InvalidArgument("ca and certificate are for TLS, which is turned off")

    @property
    def metadata(self) -> Metadata:
        key = (os.environ.get(KEY_VARIABLE, "") if self.key is None else self.key).strip()
        if not key.isascii() or not key.isprintable() or " " in key:
            raise InvalidArgument("the key has spaces or other characters that no key has; give it alone, on one line")
        return (("authorization", f"Bearer {key}"),) if key else ()

    def encrypts(self, address: str) -> bool:
        return bool(self.ca or self.certificate or not _is_local(address)) if self.tls is None else self.tls

    def channel(self, address: str, *, oracle: bool = True) -> grpc.Channel:
        pings = "grpc.keepalive_time_ms", _ORACLE_PING_MS if oracle else _STOCK_PING_MS
        options = (*_OPTIONS, pings, *(_LOCAL if _is_local(address) else _REMOTE))
        target = address if address.startswith("unix:") else f"dns:///{address}"
        if self.encrypts(address):
            return grpc.secure_channel(target, self._credentials(), options)
        if self.metadata and not _is_local(address):
            raise InvalidArgument(
                f"a key is not sent to {address} without TLS; turn TLS on, or give no key and unset {KEY_VARIABLE}"
            )
        return grpc.insecure_channel(target, options)

    def _credentials(self) -> grpc.ChannelCredentials:
        """gRPC reports a bad file only as a failed handshake, so they are tried with `ssl` first."""
        files, context = (self.ca, self.private_key, self.certificate), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            contents = [None if file is None else Path(file).read_bytes() for file in files]
            if self.ca:
                context.load_verify_locations(self.ca)
            if self.certificate:
                context.load_cert_chain(self.certificate, self.private_key, password=lambda: b"")
        except ssl.SSLError as error:
            given = ", ".join(str(file) for file in files if file)
            raise BadFile(f"cannot use {given} for TLS; give PEM files: {error.reason or error}") from None
        except OSError as error:
            raise BadFile(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(*contents)


def addresses(text: str) -> list[str]:
    """Replicas are separated by commas."""
    return list(dict.fromkeys(part.strip().removeprefix("dns:///") for part in text.split(",")))


def with_metadata(channel: grpc.Channel, metadata: Metadata) -> grpc.Channel:
    """For unary calls that others make."""
    return grpc.intercept_channel(channel, _Adding(metadata)) if metadata else channel


def _is_local(address: str) -> bool:
    if address.startswith("unix:"):
        return True
    if "://" in address:
        raise InvalidArgument(f"write the address as HOST:PORT, without {address.partition('://')[0]}://")
    return is_loopback(host_and_port(address, "the address")[0])


class _Adding(grpc.UnaryUnaryClientInterceptor):
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def intercept_unary_unary(self, continuation: Callable[..., Any], client_call_details: Any, request: Any) -> Any:
        metadata = (*(client_call_details.metadata or ()), *self._metadata)
        return continuation(client_call_details._replace(metadata=metadata), request)
