"""Starts and stops a tracker."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack

from ..rpc.transport import address as addresses
from ..rpc.transport.channels import SERVER_OPTIONS

# isort: split
import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..rpc.transport.tasks import first
from ..runtime.errors import ArgumentError
from .calls import Gate
from .keyring import Keyring
from .ledger import Ledger
from .service import NAME, Service
from .settings import TrackerSettings

log = logging.getLogger(__name__)


async def serve(
    settings: TrackerSettings, stop: asyncio.Event, on_ready: Callable[[str], object] = lambda address: None
) -> None:
    """Run a tracker until `stop` is set. `on_ready` gets its address, with the port picked if that was 0."""
    if not (addresses.is_local(settings.listen) or settings.lab or settings.insecure):
        raise ArgumentError(
            f"other machines can reach {settings.listen}, and whoever reaches a tracker can run code on its "
            "devices. Make credentials with `kernelfarm lab` and pass --lab, or pass --insecure."
        )
    keyring = Keyring(settings.lab) if settings.lab else None
    ledger = Ledger()
    gate = Gate(keyring, ledger)
    service = Service(settings, gate, ledger)
    server = grpc.aio.server(handlers=[service.handler()], options=SERVER_OPTIONS)
    await _add_standard_services(server)
    with ExitStack() as stack:
        if settings.metrics:
            from .metrics import serving_metrics  # It takes a while to import, and few trackers need it.

            log.info("metrics on %s", stack.enter_context(serving_metrics(settings.metrics, service)))
        address = _bind(server, settings.listen, keyring)
        await server.start()
        try:
            on_ready(address)
            await first(stop.wait(), service.keep_time(), service.publish_changes())
        finally:
            gate.end_all()
            await server.stop(grace=0.5)


async def _add_standard_services(server: grpc.aio.Server) -> None:
    checks = health.aio.HealthServicer()
    await checks.set(NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)


def _bind(server: grpc.aio.Server, listen: str, keyring: Keyring | None) -> str:
    address = addresses.normalise(listen)
    try:
        if keyring:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([keyring.key_pair()]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        causes = "the port is taken, or the address is not this machine's"
        raise ArgumentError(f"cannot listen on {listen}: {causes}") from None
    return (
        address if address.startswith(addresses.UNIX) else addresses.join(addresses.split(address)[0], port)
    )
