"""A released agent runs a model that needs nothing new, and refuses any other clearly."""

import kernelfarm as kf
import pytest
from support.lab import Lab
from support.small_models import X, two_layers


def test_a_released_agent_runs_only_models_without_weights(released, tmp_path):
    x = kf.placeholder(X.shape, name="x")
    with Lab(tmp_path) as lab:
        lab.spawn(
            *released.command, "device", "--tracker", lab.address, "--name", "old", "--key", "old", log="old"
        )
        lab.wait_for("old", "idle", seconds=60)
        with lab.client.lease("old") as device:
            with pytest.raises(kf.ArgumentError, match="device old is too old to run this model"):
                device.load(two_layers(device.target))
            remote = device.load(kf.compile(kf.Model([x], [kf.nn.relu(x)]), device.target))
            assert (remote(X) == X.clip(0)).all()
            assert "too old" in remote.time(X, seconds=0, counters=True).counters.missing["cycles"]
