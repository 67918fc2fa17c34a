"""The pool's threads stay awake while a model runs, and no longer."""

import ctypes

import kernelfarm as kf
import pytest
from kernelfarm.runtime.cpu import running
from support.small_models import X, two_layers


def test_a_model_tells_the_pool_when_it_starts_and_ends_even_if_an_assertion_stops_it():
    module, events = two_layers(), []
    module(X)
    frame = module._loaded.fast_calls[-1]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)
    pool = signature(running._support().library["kf_parallel_for"])

    @signature
    def listening(context, task, closure, count):
        events.extend([] if task else [count])
        pool(context, task, closure, count)

    frame.context.parallel_for = ctypes.cast(listening, ctypes.c_void_p)
    try:
        module(X)
        with pytest.raises(kf.Error, match="below 100"):
            module(X + 200)
    finally:
        frame.context.parallel_for = ctypes.cast(pool, ctypes.c_void_p)
    assert events[:4] == [-1, -2, -1, -2]
