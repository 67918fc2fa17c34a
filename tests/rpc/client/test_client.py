"""A client, against servers that are not what they should be."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import kernelfarm as kf
import pytest
from kernelfarm.proto import tracker_pb2 as wire
from kernelfarm.rpc import TrackerAwayError
from kernelfarm.rpc.client import session
from kernelfarm.rpc.transport import address


@contextmanager
def server(**methods):
    handler = grpc.method_handlers_generic_handler("kernelfarm.v1.Tracker", methods)
    running = grpc.server(ThreadPoolExecutor(4), [handler])
    port = running.add_insecure_port("127.0.0.1:0")
    running.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        running.stop(0).wait()


def test_another_grpc_service_is_not_taken_for_a_tracker():
    with server() as other, pytest.raises(kf.LeaseError, match="not a kernelfarm tracker"):
        kf.connect(other)


def test_a_tracker_that_only_answers_pings_is_not_waited_for_for_ever(monkeypatch):
    def lease(frames, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        if wire.ClientFrame.FromString(next(frames)).lease.key == "granted":
            yield wire.DeviceFrame(grant={"hold": 0.1}).SerializeToString()
        ended.wait()

    monkeypatch.setattr(session, "_ANSWER_SECONDS", 0.1)
    greet = grpc.unary_unary_rpc_method_handler(lambda *_: b"")
    with server(Greet=greet, Lease=grpc.stream_stream_rpc_method_handler(lease)) as stuck:
        client = kf.connect(stuck)
        with pytest.raises(TrackerAwayError):
            client.lease("never granted", wait=0.1)
        with pytest.raises(kf.DeviceLostError):
            client.lease("granted").zeros(1, "int8")


@pytest.mark.parametrize(
    ("text", "normal", "local"),
    [
        (" LocalHost:9190\n", "localhost:9190", True),
        ("127.9.9.9:1", "127.9.9.9:1", True),
        ("[::1]:80", "[::1]:80", True),
        ("unix:/a b/socket", "unix:/a b/socket", True),
        ("[::]:80", "[::]:80", False),
        ("0.0.0.0:80", "0.0.0.0:80", False),
        ("127.0.0.1.example:80", "127.0.0.1.example:80", False),
    ],
)
def test_addresses_are_normalised_and_known_to_be_local_or_not(text, normal, local):
    assert (address.normalise(text), address.is_local(text)) == (normal, local)


@pytest.mark.parametrize("text", ["", "lab", ":80", "lab:", "lab:65536", "lab:-1", "::1:80", "http://lab:80"])
def test_what_is_not_an_address_is_refused(text):
    with pytest.raises(kf.ArgumentError, match="HOST:PORT"):
        address.normalise(text)
