"""Peers that break the protocol get an error, and the lab carries on."""

import hashlib
import math
import queue
import sys
import time

import grpc
import kernelfarm as kf
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernelfarm.proto import session_pb2 as jobs
from kernelfarm.proto import tracker_pb2 as wire
from kernelfarm.rpc.client.remote import module_blob, raw
from kernelfarm.rpc.client.session import Blob
from kernelfarm.rpc.transport import channels, limits
from support.lab import Lab
from support.lab_kernels import X, doubler

METADATA = channels.Endpoint("").metadata
LEASE = wire.ClientFrame(lease=wire.LeaseRequest(key="cpu", holder="test", wait=20)).SerializeToString()
quick = settings(max_examples=60, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.agent = lab.start_device("cpu", "--memory", 1024)
        with channels.Endpoint(lab.address).open() as lab.channel:
            yield lab


@pytest.fixture(autouse=True)
def still_serving(lab):
    yield
    with lab.client.lease("cpu") as device:
        np.testing.assert_array_equal(device.load(doubler())(X), 2 * X)
    assert "Traceback" not in lab.log("tracker") + lab.log("agents")
    assert lab.log("agents").count("is registered") == 1


def stream(lab, method, messages):
    return lab.channel.stream_stream(f"/kernelfarm.v1.Tracker/{method}")(
        messages, timeout=20, metadata=METADATA
    )


def session(lab, *messages):
    """A granted lease that has sent these, and stays open."""
    outbox = queue.SimpleQueue()
    for message in (LEASE, *messages):
        outbox.put(message if isinstance(message, bytes) else message.SerializeToString())
    call = stream(lab, "Lease", iter(outbox.get, None))
    call.add_callback(lambda: outbox.put(None))
    assert wire.DeviceFrame.FromString(next(call)).grant.device.name == "cpu"
    return call


def mutations(valid):
    spliced = st.tuples(st.integers(0, len(valid)), st.binary(max_size=4), st.integers(0, 4))
    return st.binary(max_size=40) | spliced.map(
        lambda cut: valid[: cut[0]] + cut[1] + valid[cut[0] + cut[2] :]
    )


@quick
@given(data=st.data())
def test_any_bytes_to_any_method_get_a_status(lab, data):
    report = wire.AgentReport(name="fake", key="fake", instance="1", target="{}", labels={"a": "b"})
    method, valid = data.draw(
        st.sampled_from(
            [
                ("Lease", wire.ClientFrame(lease=wire.LeaseRequest(key="cpu", holder="x", wait=0, hold=0.1))),
                ("Register", report),
                ("Serve", wire.DeviceFrame(accept="guess")),
                ("Demand", wire.DemandRequest(lease="guess")),
                ("Drain", wire.DrainRequest(name="nobody")),
            ]
        )
    )
    messages = data.draw(st.lists(mutations(valid.SerializeToString()), min_size=1, max_size=3))
    call = stream(lab, method, iter(messages))
    try:
        list(call)
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE", "ABORTED")
    assert lab.client.status().devices


@pytest.mark.parametrize(
    ("frames", "violation"),
    [
        ([b"\xff\xff\xff"], "malformed"),
        ([wire.ClientFrame(data=b"x")], "where a request was due"),
        (
            [wire.ClientFrame(request={"payload_bytes": 5}), wire.ClientFrame(request={})],
            "where data was due",
        ),
        (
            [wire.ClientFrame(request={"blobs": [{"digest": b"d", "size": 1, "attached": True}]}, data=b"x")],
            "digest",
        ),
        ([wire.ClientFrame(request={"blobs": [{"size": limits.BLOB_BYTES + 1}]})], "at most 2,048 MiB"),
        ([wire.ClientFrame(request={"blobs": [{}] * 201})], "at most 200 blobs"),
        ([wire.ClientFrame(request={"payload_bytes": limits.TENSOR_BYTES + 1})], "at most 4,096 MiB"),
    ],
)
def test_a_client_that_breaks_the_rules_is_told_how(lab, frames, violation):
    call = session(lab, *frames)
    assert violation in wire.DeviceFrame.FromString(next(call)).violation
    call.cancel()


def test_an_oversized_message_is_refused(lab):
    with pytest.raises(grpc.RpcError):
        list(session(lab, bytes(limits.MESSAGE_BYTES + 1)))


small = st.integers(0, 4)
smalls = st.lists(small, max_size=3)
numbers = st.sampled_from([0, 0.01, 0.01, -1, math.nan, math.inf])
threads = st.sampled_from([0, 1, 2**32 - 1])
expected = st.builds(
    jobs.Expected, blob=small, relative=numbers, absolute=numbers, absolute_blob=st.none() | small
)
cases = st.just(jobs.Case(inputs=[1], outputs=[{"blob": 1}])) | st.builds(
    jobs.Case, inputs=smalls, outputs=st.lists(expected, max_size=2)
)
problems = st.builds(jobs.Problem, cases=st.lists(cases, max_size=2), threads=threads)
module = st.just(0) | small
requests = st.one_of(
    st.builds(jobs.Request, time_limit=st.just(10) | numbers, free_tensors=smalls, **{job: strategy})
    for job, strategy in {
        "load": st.builds(jobs.Load, module=small),
        "upload": st.builds(jobs.Upload, tensor=small, size=st.sampled_from([0, 256, 2**31, 2**64 - 1])),
        "download": st.builds(jobs.Download, tensor=st.integers(5, 9)),
        "call": st.builds(
            jobs.Call,
            module=module,
            kernel=st.sampled_from(["double", ""]),
            inputs=smalls,
            outputs=smalls,
            threads=threads,
            seconds=numbers,
        ),
        "measure": st.builds(jobs.Measure, problem=problems, candidate=module, rival=st.none() | module),
        "race": st.builds(jobs.Race, problem=problems, modules=st.lists(module, max_size=2), seconds=numbers),
    }.items()
)


def test_no_request_that_parses_can_crash_a_worker(lab):
    blobs = [module_blob(doubler()), Blob.of(raw(X)), Blob.of(b""), Blob.of(b"odd")]

    @settings(quick, max_examples=300)
    @given(request=requests, payload=st.sampled_from([0, 3, 256, 512]))
    def ask(request, payload):
        reply = device._session.ask(request, blobs, [memoryview(bytes(payload))])
        assert reply.failure.cause != jobs.Failure.CRASH

    with lab.client.lease("cpu") as device:
        ask()


def test_a_damaged_module_is_an_error(lab):
    valid = doubler().to_bytes(source=False)

    @settings(quick, max_examples=200)
    @given(body=mutations(valid[:-32]))
    def load(body):
        # With a right checksum, so that the damage reaches the parsers behind it.
        blob = Blob.of(body + hashlib.sha256(body).digest())
        reply = device._session.ask(jobs.Request(load={}), [blob])
        assert reply.failure.cause in (0, jobs.Failure.INVALID, jobs.Failure.REFUSED_TARGET)

    with lab.client.lease("cpu") as device:
        load()


def test_a_slow_reader_makes_the_relay_push_back(lab):
    size = 900 << 20
    servers = [psutil.Process(lab.tracker.pid), psutil.Process(lab.agent.pid)]
    before = [server.memory_info().rss for server in servers]
    upload, download = {"upload": {"tensor": 1, "size": size}}, {"download": {"tensor": 1}}
    call = session(lab, wire.ClientFrame(request=upload), wire.ClientFrame(request=download))
    next(call)
    assert wire.DeviceFrame.FromString(next(call)).reply.payload_bytes == size
    time.sleep(2)
    growth = [server.memory_info().rss - start for server, start in zip(servers, before, strict=True)]
    call.cancel()
    assert max(growth) < 100 << 20


def test_another_protocol_version_is_refused_at_once(lab, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(channels, "PROTOCOL_VERSION", 99)
        with pytest.raises(kf.LeaseError, match=r"version 1, and the caller version 99"):
            kf.connect(lab.address)
    program = (
        "from kernelfarm.rpc.transport import channels; channels.PROTOCOL_VERSION = 99; "
        "import kernelfarm.__main__"
    )
    agent = lab.spawn(
        sys.executable, "-c", program, "device", "--tracker", lab.address, "--key", "k", log="old"
    )
    assert agent.wait(60) == 1
    assert "version 1, and the caller version 99" in lab.log("old")
