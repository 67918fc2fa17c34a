"""What an agent does for its device between leases."""

import asyncio
import shlex
import sys

import psutil
import pytest
from kernelfarm.devices.agent import power
from kernelfarm.devices.settings import AgentSettings
from support.lab import Lab, eventually, is_gone
from support.lab_kernels import X, doubler


@pytest.mark.slow
def test_a_board_that_stops_answering_is_power_cycled_until_it_answers(tmp_path):
    cable, tries = tmp_path / "cable", tmp_path / "tries"
    # The first try fails, and the second brings the board back.
    script = (
        'echo $KERNELFARM_DEVICE >> "$1"; [ $(wc -l < "$1") = 2 ] && touch "$2" || { echo no relay; exit 3; }'
    )
    switch = shlex.join(["sh", "-c", script, "-", str(tries), str(cable)])
    with Lab(tmp_path) as lab:
        backend = "support.lab_backends:Unpluggable"
        lab.spawn(
            sys.executable,
            "-m",
            "support.lab_backends",
            lab.address,
            "pi",
            backend,
            cable,
            switch,
            log="agents",
        )
        lab.wait_for("pi", "idle", 90)
        failed, worked = (each["reason"] for each in lab.events("power_cycled"))
        assert "failed (status 3: no relay)" in failed
        assert "the board was power-cycled" in worked
        assert "the cable is out" in lab.events("quarantined")[0]["reason"]
        assert len(lab.events("recovered")) == 1
    assert tries.read_text() == "pi\npi\n"


def test_the_pause_between_power_cycles_doubles_to_a_limit_and_a_pass_resets_it(monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(power, "time", clock := Clock())
    switch = power.PowerSwitch(
        AgentSettings(tracker=None, key="k", power_cycle="true", boot_seconds=10), "pi"
    )

    def next_pause():
        started = clock.now
        while not switch.is_due:
            switch.note_self_test(has_passed=False)
            clock.now += 1
        asyncio.run(switch.cycle())
        return clock.now - started

    assert [next_pause() for _ in range(8)] == [2, 10, 20, 40, 80, 160, 320, 320]
    switch.note_self_test(has_passed=True)
    assert [next_pause() for _ in range(3)] == [10, 10, 20]


@pytest.mark.parametrize("victim", ["worker", pytest.param("fork server", marks=pytest.mark.slow)])
def test_a_frozen_process_is_replaced_while_the_device_is_idle(tmp_path, victim):
    with Lab(tmp_path) as lab:
        [fork_server] = psutil.Process(lab.start_device("cpu").pid).children()
        frozen = eventually(fork_server.children)[-1] if victim == "worker" else fork_server
        frozen.suspend()
        eventually(lambda: "froze or died" in (lab.device("cpu").last_error or ""), 90)
        eventually(lambda: is_gone(frozen))
        with lab.client.lease("cpu") as device:
            assert (device.load(doubler())(X) == 2 * X).all()
