"""Where a tracker listens: HOST:PORT, or unix:PATH."""

import ipaddress
import socket
from contextlib import suppress

from ...runtime.errors import ArgumentError

UNIX = "unix:"
DEFAULT = "127.0.0.1:9190"


def split(address: str) -> tuple[str, int]:
    """The host, without the brackets of an IPv6 address, and the port."""
    host, _, port = address.strip().rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    plain = host.isprintable() and not set(host) & set("/:[] ")
    if not (host and (bracketed or plain) and port.isdecimal() and int(port) < 1 << 16):
        raise ArgumentError(f"{address!r} is not an address. Write HOST:PORT, such as {DEFAULT}.")
    return host.strip("[]").lower(), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def normalise(address: str) -> str:
    return address if address.startswith(UNIX) else join(*split(address))


def is_local(address: str) -> bool:
    """Whether only this machine can reach the address. Names are not looked up: their meaning can change."""
    if address.startswith(UNIX):
        return True
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_same(one: str, other: str) -> bool:
    """Whether two addresses are equal, or are spellings of the same port on loopback."""
    (host, port), (other_host, other_port) = split(one), split(other)
    return port == other_port and (host == other_host or (_is_loopback(host) and _is_loopback(other_host)))


def _is_loopback(host: str) -> bool:
    with suppress(OSError, ValueError):
        return socket.inet_aton(host.removeprefix("::ffff:"))[0] == 127  # It also reads 127.1.
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.removesuffix(".") in ("localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback")
