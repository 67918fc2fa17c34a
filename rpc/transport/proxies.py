"""Telling when gRPC dials through an HTTP proxy, which seldom reaches a tracker on the local network."""

import ipaddress
import os
from contextlib import suppress

from . import address as addresses

# gRPC reads the first of each list that is set, and only in lower case.
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy")


def proxy_advice(address: str) -> str | None:
    """What to try, if a proxy is in the way. Its URL is left out: it may hold a password."""
    proxy = next((name for name in _PROXIES if name in os.environ), None)
    if proxy is None or not os.environ[proxy] or addresses.is_local(address):
        return None
    exemptions = next((name for name in _EXEMPTIONS if name in os.environ), "no_proxy")
    host, _ = addresses.split(address)
    if any(_covers(entry.strip().lower(), host) for entry in os.environ.get(exemptions, "").split(",")):
        return None
    place = exemptions if exemptions == "no_proxy" else f"{exemptions}, which overrides no_proxy"
    return f"It was dialled through the proxy in ${proxy}. To reach it directly, add {host} to {place}."


def _covers(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return bool(entry) and (host == entry or host.endswith(f".{entry.removeprefix('.')}"))
