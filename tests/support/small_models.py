"""Small models for the tests of what is done with a compiled one."""

import dataclasses
import functools

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn

X = (np.arange(8 * 32, dtype=np.float32).reshape(8, 32) % 7) - 3
W = (np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 5) - 2
EXPECTED = np.maximum(X @ W.T, 0) @ W.T
COMPLAINT = "x[0, 0] must be below 100 */"


@functools.cache
def two_layers(target="native", on_cpu=None):
    """Two dense layers that share a weight, and an assertion. Small whole numbers make the result exact."""
    x, w = kf.placeholder(X.shape, name="x"), kf.placeholder(W.shape, name="w")
    graph = kf.Model([x], [nn.dense(nn.relu(nn.dense(x, w)), w)], weights={w: W}, name="layers")._graph
    is_small = kf.compute((), lambda: x[0, 0] < 100, name="is_small")
    model = kf.Model._of(dataclasses.replace(graph, assertions={is_small: COMPLAINT}))
    return kf.compile(model, target, threads=2, on_cpu=on_cpu)


@functools.cache
def decoder(target="native", on_cpu=None):
    """Appends the embeddings of some tokens to a cache of two heads, sums that, and counts its calls."""
    batch, length, past = kf.size("batch", most=3), kf.size("length", most=4), kf.size("past", most=6)
    ids, calls = kf.placeholder((batch, length), "int64", "ids"), kf.placeholder((), name="calls")
    cache, table = kf.placeholder((batch, 2, past, 16), name="cache"), kf.placeholder(X.shape, name="table")
    new = nn.transpose(nn.reshape(nn.gather(table, ids), (batch, length, 2, 16)), (0, 2, 1, 3))
    longer, more = nn.concat([cache, new], axis=2, name="longer"), nn.add(calls, 1, name="more")
    total = nn.add(nn.sum(longer, axis=2), calls, name="total")
    state = {cache: longer, calls: more}
    model = kf.Model(
        [cache, ids, calls], [longer, total, more], weights={table: X}, state=state, name="decoder"
    )
    is_known = nn.all(nn.elementwise(lambda token: token < len(X), ids))
    graph = dataclasses.replace(model._graph, assertions={is_known: "a token is unknown"})
    return kf.compile(kf.Model._of(graph), target, threads=2, on_cpu=on_cpu)


def decoded(*calls):
    """What the decoder gives after calls with these tokens."""
    tokens = np.concatenate(calls, axis=1)
    return X[tokens].sum(axis=1).reshape(len(tokens), 2, 16) + len(calls) - 1


def check_decoding(module):
    """For a local module and a remote one alike."""
    first, second = module.with_state(), module.with_state()
    calls = [
        np.array([[1, 2, 3], [4, 5, 6]]),
        np.array([[7], [0]]),
        np.zeros((2, 0), int),
        np.full((2, 4), 2),
    ]
    for count, ids in enumerate(calls, 1):
        assert (second(ids=np.array([[count]])) == decoded(*np.arange(1, count + 1).reshape(-1, 1, 1))).all()
        with pytest.raises(kf.ArgumentError, match="a token is unknown"):
            first(np.array([[8], [1]]))
        assert first.time(ids, seconds=0).median > 0
        assert (first(ids) == decoded(*calls[:count])).all()
    with pytest.raises(kf.ArgumentError, match="input cache gives past = 8, which is past its capacity of 6"):
        first(calls[1])
    with pytest.raises(
        kf.ArgumentError, match="input cache gives batch = 1, but dimension 0 of input ids is 2"
    ):
        second(calls[1])
    first.reset(second.state)
    assert (first(np.array([[5]])) == second(np.array([[5]]))).all()
    first.reset()
    assert (first(calls[0]) == decoded(calls[0])).all()
