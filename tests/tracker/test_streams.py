"""The streams of changes: to whoever watches a lab, and to each tune."""

import json
import random
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain

import pytest
from kernelfarm.rpc.client.roster import Progress, Roster
from kernelfarm.rpc.client.watch import LabWatch
from kernelfarm.tracker.streams.shares import deal
from kernelfarm.tracker.streams.tunes import CROWD
from support.lab import KERNELFARM, Lab, eventually
from support.simulated_agents import simulated_agents


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


def timeless(status):
    return [replace(each, lease_age=None, last_seen=None) for each in status.devices]


def test_a_watcher_ends_with_the_trackers_own_status_whatever_happens(lab):
    choices, held = random.Random(0), {}
    watch = LabWatch(lab.client).start()
    with simulated_agents(lab, dict.fromkeys("abcd", "cpu")):
        with simulated_agents(lab, {"brief": "gpu"}):
            eventually(lambda: "brief" in watch.view.devices)
        lab.wait_for("brief", "offline")
        lab.client.forget("brief")
        for name in choices.choices("abcd", k=40):
            if name in held:
                held.pop(name).close()
                lab.client.drain(name, reason=name)
            else:
                lab.client.drain(name, resume=True)
                held[name] = lab.client.lease(name=name)
        eventually(lambda: timeless(watch.view.status()) == timeless(lab.client.status()))
        eventually(
            lambda: (
                [each.device for each in watch.view.history]
                == [each["device"] for each in lab.events("ended")]
            )
        )
        assert watch.view.generation == 1
        lab.tracker.kill()
        lab.restart_tracker()
        eventually(lambda: watch.view.generation == 2 and len(watch.view.devices) == 4)


@pytest.mark.slow
def test_status_watch_shows_a_change_as_it_comes(lab):
    watcher = lab.spawn(*KERNELFARM, "status", "--watch", "--json", "--tracker", lab.address, log="watcher")
    assert json.loads(watcher.stdout.readline())["devices"] == []
    with simulated_agents(lab, {"a": "cpu"}), lab.client.lease("cpu"):
        eventually(
            lambda: any(each["lease_age"] for each in json.loads(watcher.stdout.readline())["devices"])
        )


def test_tunes_take_turns_in_a_small_lab_and_get_shares_in_a_crowded_one(lab):
    names = [f"device{number}" for number in range(CROWD // 2)]
    with simulated_agents(lab, dict.fromkeys(names, "cpu")), ExitStack() as stack:

        def follow():
            client = stack.enter_context(lab.connect())
            return stack.enter_context(closing(Roster(client, "cpu", 0, lambda: Progress("conv", 7, 0.5))))

        rosters = [follow() for _ in range(3)]
        eventually(lambda: all(set(each.devices) == set(names) for each in rosters))
        assert {(each.name, each.trials, each.best_seconds) for each in lab.client.status().tunes} == {
            ("conv", 7, 0.5)
        }
        rosters.append(follow())
        eventually(lambda: [len(each.devices) for each in rosters] == [len(names) // 4] * 4)
        assert {name for each in rosters for name in each.devices} == set(names)
        rosters.pop().close()
        eventually(lambda: all(set(each.devices) == set(names) for each in rosters))
        assert len(lab.client.status().tunes) == 3


def test_shares_are_even_and_a_newcomer_moves_no_more_devices_than_it_gets():
    choices = random.Random(0)
    for _ in range(200):
        devices, tunes = list(map(str, range(choices.randint(1, 30)))), choices.randint(1, 30)
        before = deal(devices, dict.fromkeys(range(tunes), ()))
        after = deal(devices, before | {tunes: ()})
        sizes, users = [len(each) for each in after.values()], Counter(chain(*after.values()))
        assert (len(sizes), set(users)) == (tunes + 1, set(devices))
        assert min(sizes) >= max(1, max(sizes) - 1)
        assert min(users.values()) >= max(users.values()) - 1
        assert all(set(after[tune]) <= set(before[tune]) for tune in before)
