from dataclasses import asdict

import kernelfarm as kf
from kernelfarm import rpc
from kernelfarm.rpc.messages import read_failure, read_timing, write_failure, write_timing


def test_a_failure_and_a_time_cross_the_wire_unchanged():
    wrong = rpc.Failure(rpc.Cause.WRONG_OUTPUT, "y[1] is 2", None, rpc.Mismatch("y", (1,), 1.0, 2.0))
    for failure in wrong, rpc.Failure(rpc.Cause.CRASH, "it died", "SIGSEGV"):
        assert read_failure(write_failure(failure)) == failure
    for ratio in None, 0.5:
        timed = rpc.Measurement(seconds=2.0, ratio=ratio, samples=(1.0, 2.0, 3.0))
        assert read_timing(write_timing(timed)) == timed


def test_the_public_types_have_none_of_a_devices_fields():
    assert asdict(kf.RunResult(None, kf.Failure("crash"))) == {
        "seconds": None,
        "failure": {"cause": "crash", "message": ""},
        "ratio": None,
        "samples": (),
    }
