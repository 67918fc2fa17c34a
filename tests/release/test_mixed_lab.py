"""A lab is upgraded one machine at a time, so any of its parts may be a release's or today's."""

import json
import pickle
from types import SimpleNamespace

import kernelfarm as kf
import pytest
from pickles import restricted
from support.lab import Processes, eventually

SIDES = ["released", "today"]


@pytest.fixture(scope="module")
def sides(released, today):
    return {"released": released, "today": today}


@pytest.fixture(scope="module", params=[("today", "TLS"), ("released", "open")], ids="-".join)
def lab(request, sides, tmp_path_factory):
    """One side's tracker, with an agent of each side. The release makes the credentials."""
    side, security = request.param
    folder = tmp_path_factory.mktemp("lab")
    keys, secured = folder / "keys", security == "TLS"
    if secured:
        sides["released"].kernelfarm("lab", keys, "--tracker", "127.0.0.1:9190")
    with Processes(folder) as processes:
        command = [
            *sides[side].command,
            "tracker",
            "--listen",
            "127.0.0.1:0",
            *(["--lab", keys] if secured else []),
        ]
        line = processes.spawn(*command, log="tracker").stdout.readline()
        assert line.startswith("listening on "), processes.log("tracker")
        address, credentials = line.split()[-1], keys / "client.json" if secured else None
        for name, agent in sides.items():
            options = ["--credentials", keys / "device.json"] if secured else []
            processes.spawn(
                *agent.command,
                "device",
                "--tracker",
                address,
                "--name",
                name,
                "--key",
                name,
                *options,
                log=name,
            )
        with kf.connect(address, credentials=credentials) as client:
            eventually(lambda: [device.state for device in client.status().devices] == ["idle", "idle"], 90)
        yield SimpleNamespace(address=address, credentials=[credentials] if secured else [])


@pytest.mark.parametrize("client", SIDES)
def test_a_client_leases_calls_and_tunes_on_the_agents_of_both_sides(lab, sides, client, tmp_path):
    trials = sides[client].run("use_lab.py", tmp_path, lab.address, *lab.credentials)
    assert trials == {agent: [{agent: 3}, {}] for agent in SIDES}
    with pickle.loads((tmp_path / "client.pickle").read_bytes()) as unpickled:
        assert sorted(device.name for device in unpickled.status().devices) == SIDES


def test_status_keeps_its_json_fields(lab, released, today):
    options = ["--tracker", lab.address, *(f"--credentials={each}" for each in lab.credentials), "--json"]
    old, new = (json.loads(side.kernelfarm("status", *options)) for side in (released, today))
    assert len(old["devices"]) == 2
    assert restricted(new, old) == old
