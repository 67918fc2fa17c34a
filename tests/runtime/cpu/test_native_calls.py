import kernelfarm as kf
import numpy as np
import pytest


def test_calls_stay_native_as_the_size_changes_and_prefix_views_come_and_go(monkeypatch):
    n = kf.size("n", most=9, least=2)
    a, b, k = kf.placeholder((2, n, 3), name="a"), kf.placeholder((2, 1, n + 1), name="b"), kf.reduce_axis(n)
    y = kf.compute((2, 3), lambda i, j: kf.sum(a[i, k, j] * b[i, 0, k + 1], k))
    module, random = kf.build(kf.Workload([a, b], [y])), np.random.default_rng(0)
    first, second = (random.integers(0, 9, shape).astype(np.float32) for shape in ((2, 12, 3), (2, 1, 20)))

    def call(x, w):
        np.testing.assert_array_equal(module(x, w), (w[..., 1:] @ x)[:, 0])

    call(first[:, :2], second[..., :3])
    slow, convert = [], module._convert_and_call
    monkeypatch.setattr(module, "_convert_and_call", lambda *given: slow.append(1) or convert(*given))
    for length in (9, 2, 5):
        call(first[:, :length], second[..., : length + 1])
        call(first[:, :length].copy(), second[..., 3 : length + 4])
    assert not slow
    for x in (first[::-1, :4], first[:, :8:2], first[:, :4, ::-1], np.broadcast_to(first[0, :4], (2, 4, 3))):
        call(x, second[..., :5])
    assert len(slow) == 4
    for length, other in ((10, 11), (1, 2), (4, 4)):
        with pytest.raises(kf.ArgumentError, match="n = "):
            module(first[:, :length], second[..., :other])
