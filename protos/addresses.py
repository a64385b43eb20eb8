"""HOST:PORT, and whether it stays on this machine."""

import ipaddress

from .errors import InvalidArgument


def host_and_port(address: str, what: str) -> tuple[str, int]:
    """`what` names the address in errors. An IPv6 host keeps its brackets."""
    host, _, port = address.rpartition(":")
    if not host or not port.isascii() or not port.isdigit() or len(port) > 5 or int(port) > 65535:
        raise InvalidArgument(f"{what} is {address!r}; write HOST:PORT, such as 127.0.0.1:50051")
    return host, int(port)


def is_loopback(host: str) -> bool:
    """By its spelling alone: a name that resolves to this machine now may not do so later."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
