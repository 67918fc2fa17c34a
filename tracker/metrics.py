"""Prometheus metrics, read from the broker and the ledger when they are asked for."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..rpc.transport import address as addresses
from .entities import Reason
from .service import Service


class _LabCollector(Collector):
    def __init__(self, service: Service):
        self._service, self._loop = service, asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        # This runs on the HTTP server's thread, and the broker belongs to the event loop.
        return asyncio.run_coroutine_threadsafe(self._read(), self._loop).result(timeout=10)

    async def _read(self) -> list[Metric]:
        broker, ledger = self._service.broker, self._service.ledger
        devices = GaugeMetricFamily("kernelfarm_devices", "Devices known", labels=["key", "state"])
        counts = Counter((device.identity.key, device.state) for device in broker.devices.values())
        for labels, count in counts.items():
            devices.add_metric(labels, count)
        endings = CounterMetricFamily("kernelfarm_requests", "Lease requests that ended", labels=["reason"])
        for reason in Reason:
            endings.add_metric([reason], ledger.endings[reason])
        waits = [waited for _, waited in broker.queue()]
        return [
            devices,
            endings,
            GaugeMetricFamily("kernelfarm_queue_length", "Requests waiting", len(waits)),
            GaugeMetricFamily("kernelfarm_longest_wait_seconds", "The oldest request", max(waits, default=0)),
            GaugeMetricFamily(
                "kernelfarm_tunes", "Tunes running, once for each key", len(self._service.tunes)
            ),
            CounterMetricFamily("kernelfarm_refusals", "Calls refused for their token", ledger.refusals),
            CounterMetricFamily("kernelfarm_grants", "Leases granted", ledger.grants),
            CounterMetricFamily("kernelfarm_leased_seconds", "Length of ended leases", ledger.leased_seconds),
            CounterMetricFamily("kernelfarm_relayed_bytes", "Session traffic", ledger.relayed_bytes),
        ]


@contextmanager
def serving_metrics(address: str, service: Service) -> Iterator[str]:
    """Serve the metrics over HTTP. Yields the address, with the port that was picked if it was 0."""
    registry = CollectorRegistry()
    registry.register(_LabCollector(service))
    ProcessCollector(registry=registry)
    host, port = addresses.split(address)
    server, _ = start_http_server(port, host, registry)
    try:
        yield addresses.join(host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()
