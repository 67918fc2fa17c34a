"""A program or a script that was written against a release keeps working."""

import json

import kernelfarm as kf
import pytest
from catalogue import operator_of

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
# These members and parameters of subpackages' names took or gave objects whose classes were not exported.
INTERNAL = {
    "kernelfarm.rpc.Failure.from_wire",
    "kernelfarm.rpc.Failure.to_wire",
    "kernelfarm.devices.run_agent(nursery=)",
}


@pytest.fixture(scope="module")
def old(released):
    return released.run("describe.py")


@pytest.fixture(scope="module")
def new(today, old, tmp_path_factory):
    file = tmp_path_factory.mktemp("interface") / "released.json"
    file.write_text(json.dumps(old))
    return today.run("describe.py", file)


def broken_calls(old, new):
    """Why some call that fits the parameters `old` would fail, or mean something else, with `new`."""
    positional = [each for each in new if each[1] in BY_POSITION]
    named = {each[0]: each for each in new if each[1] in BY_NAME}
    matched = []
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                yield f"*{name} is gone"
            continue
        ways = [next(iter(positional[position:]), None)] if kind in BY_POSITION else []
        ways += [named.get(name)] if kind in BY_NAME else []
        if None in ways or ways[0] != ways[-1]:
            yield f"{name} is gone, or has moved"
            continue
        matched.append(ways[0])
        if default is not None and (ways[0][2] is None or len({default, ways[0][2]} - {"..."}) > 1):
            yield f"the default of {name} was {default}, and is {ways[0][2]}"
    for each in new:
        if each not in matched and each[2] is None and not each[1].startswith("VAR_"):
            yield f"{each[0]} is required"


def test_every_exported_name_and_member_is_still_there(old, new):
    assert {"kernelfarm.Module.bind", "kernelfarm.tuner.checking.make_cases"} < old["names"].keys()
    assert sorted(old["names"].keys() - new["names"].keys() - INTERNAL) == []


def test_every_call_that_was_right_still_is(old, new):
    faults = []
    for name, was in old["names"].items():
        if was.get("parameters") is not None and name in new["names"]:
            now = new["names"][name].get("parameters")
            promised = [each for each in was["parameters"] if f"{name}({each[0]}=)" not in INTERNAL]
            reasons = ["it cannot be called"] if now is None else broken_calls(promised, now)
            faults += [f"{name}: {reason}" for reason in reasons]
    assert faults == []


def test_classes_keep_their_bases_and_enums_their_values(old, new):
    for name in old["names"].keys() & new["names"].keys():
        was, now = old["names"][name], new["names"][name]
        assert set(was.get("bases", ())) <= set(now.get("bases", ())), name
        assert was.get("value") == now.get("value"), name


def test_every_command_line_that_was_right_still_is(old, new):
    faults = [f"{command} is gone" for command in old["commands"].keys() - new["commands"].keys()]
    for command in old["commands"].keys() & new["commands"].keys():
        was, now = old["commands"][command], new["commands"][command]
        faults += [f"{command} {flag} is gone" for flag in was.keys() - now.keys()]
        for flag, after in now.items():
            before = was.get(flag, after | {"required": False})
            if (
                after["required"] > before["required"]
                or after["repeats"] < before["repeats"]
                or after["takes a value"] != before["takes a value"]
                or (after["default"] != before["default"] and not before["required"])
                or (after["choices"] and not set(before["choices"] or [None]) <= set(after["choices"]))
            ):
                faults.append(f"{command} {flag} was {was.get(flag)}, and is {after}")
    assert faults == []


def test_the_wire_protocol_has_only_grown(old, new):
    assert {name: new["protocol"].get(name) for name in old["protocol"]} == old["protocol"]


def test_operators_keep_their_structural_hashes(release, old, new):
    changed = {operator_of(call) for call, hashes in old["hashes"].items() if new["hashes"][call] != hashes}
    assert changed == set(release["corrected"])


def test_targets_keep_their_identities(released):
    rows = json.loads(released.kernelfarm("targets", "--json"))["targets"]
    identities = {row["name"]: row["identity"] for row in rows}
    assert {"native", "armv7", "nvidia/h100"} < identities.keys()
    assert {tag: kf.Target.parse(tag).identity for tag in identities} == identities
    assert all(kf.Target.parse(identity).identity == identity for identity in identities.values())
