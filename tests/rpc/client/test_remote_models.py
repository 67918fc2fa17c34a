"""A model on a leased device."""

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.module.weights import Weights
from support.emulators import EMULATORS
from support.lab import Lab
from support.small_models import EXPECTED, X, check_decoding, decoder, two_layers


@pytest.mark.parametrize("kind", ["native", "aarch64"])
def test_a_model_is_called_timed_and_profiled_and_its_weights_travel_once(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Weights.pieces, "__defaults__", (1024,))  # So that the worker must join several.
    with Lab(tmp_path) as lab:
        lab.start_device("board", *(EMULATORS[kind].options if kind in EMULATORS else ()))
        with lab.client.lease("board") as device:
            module = kf.Module.from_bytes(two_layers(device.target).to_bytes())
            remote = device.load(module)
            module._weights.block[:] = 0  # Sent again, they would no longer match their digests.
            assert (remote(X) == EXPECTED).all()
            with pytest.raises(kf.ArgumentError, match="must be below 100"):
                remote(X + 200)
            assert (remote({"x": X}) == EXPECTED).all() and remote.time(X, seconds=0).median > 0
            profile = remote.profile(X, seconds=0)
            assert len(profile.steps) == 3 and profile.seconds > 0 and profile.emulated == (kind != "native")


@pytest.mark.parametrize("kind", ["native", pytest.param("armv7", marks=pytest.mark.slow)])
def test_state_stays_on_the_device(tmp_path, monkeypatch, kind):
    with Lab(tmp_path) as lab:
        lab.start_device("board", *(EMULATORS[kind].options if kind in EMULATORS else ()))
        with lab.client.lease("board") as device:
            remote = device.load(decoder(device.target))
            check_decoding(remote)
            step, ids, ask, sent = remote.with_state(), np.array([[1, 2]]), device._session.ask, []
            step(ids)

            def counted(request, blobs, payload, into):
                sent.append([len(part) for part in (*payload, *into)])
                return ask(request, blobs, payload, into)

            monkeypatch.setattr(device._session, "ask", counted)
            total = step(ids)
            assert sent == [[ids.nbytes, total.nbytes]]
