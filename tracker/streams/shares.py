"""Dividing a key's devices among its tunes, evenly, and moving as few as possible when either come and go."""

from collections.abc import Collection, Hashable, Mapping
from itertools import islice
from typing import TypeVar

Owner = TypeVar("Owner", bound=Hashable)
Item = TypeVar("Item", bound=Hashable)


def deal(devices: Collection[str], before: Mapping[Owner, Collection[str]]) -> dict[Owner, list[str]]:
    """Each tune's devices, given those that it had. With fewer devices than tunes, tunes share one each."""
    if len(devices) >= len(before) or not devices:
        return _share_out(devices, before)
    users: dict[str, list[Owner]] = {device: [] for device in devices}
    for tune, had in before.items():
        for device in users.keys() & had:
            users[device].append(tune)
    return {tune: [device] for device, tunes in _share_out(before, users).items() for tune in tunes}


def _share_out(items: Collection[Item], before: Mapping[Owner, Collection[Item]]) -> dict[Owner, list[Item]]:
    left = dict.fromkeys(items)
    least, extras = divmod(len(left), len(before))
    kept = {owner: [item for item in had if item in left] for owner, had in before.items()}
    # Those who have most already get the extras.
    owners = sorted(kept, key=lambda owner: -len(kept[owner]))
    quotas = {owner: least + (place < extras) for place, owner in enumerate(owners)}
    shares = {}
    for owner, quota in quotas.items():
        shares[owner] = [item for item in kept[owner] if item in left][:quota]
        for item in shares[owner]:
            del left[item]
    rest = iter(left)
    return {owner: [*share, *islice(rest, quotas[owner] - len(share))] for owner, share in shares.items()}
