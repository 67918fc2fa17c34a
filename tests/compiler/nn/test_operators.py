import re

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.reference import evaluate
from kernelfarm.tuner.search import Search
from support import nn_cases
from support.nn_cases import CASES, TensorCase


def first_candidate(workload):
    [schedule] = Search(workload, kf.Target.parse("native"), threads=1).propose(1)
    return schedule


def reference(workload, inputs):
    (output,) = evaluate(workload, inputs)
    return np.asarray(output).astype(workload.outputs[0].dtype.numpy)


def plain(workload, inputs):
    return kf.build(workload)(*inputs)


def searched(workload, inputs):
    return kf.build(first_candidate(workload), threads=1)(*inputs)


def run(schedule, output, *pairs):
    """The value of `output`, given pairs of a placeholder and its value."""
    workload = kf.Workload([tensor for tensor, _ in pairs], [output])
    return schedule(workload, [np.asarray(value, tensor.dtype.numpy) for tensor, value in pairs])


def operator_of(case):
    return case.label.partition("-")[0]


def residual_block(x, first, second):
    hidden = nn.relu(nn.group_norm(nn.conv2d(x, first, stride=2, pad=1), groups=2))
    larger = nn.resize(nn.conv2d(hidden, second), scale=2)
    doubled = kf.compute(x.shape, lambda *index: 2 * larger[index], "doubled")
    return nn.flatten(nn.max_pool2d(nn.concat([nn.relu(nn.add(x, doubled)), x], axis=1), 2), start=1)


def direct_residual_block(x, first, second):
    hidden = nn_cases.conv(x, first, stride=2, pad=1)
    hidden = nn_cases.standardized(hidden.reshape(1, 2, -1), 2).reshape(hidden.shape).clip(0)
    larger = nn_cases.conv(hidden, second).repeat(2, 2).repeat(2, 3)
    return nn_cases.pool(np.concatenate([(x + 2 * larger).clip(0), x], 1), np.max, 2).reshape(1, -1)


def self_attention(x, weight):
    parts = nn.split(nn.dense(nn.layer_norm(x), weight), 3, axis=-1)
    heads = [nn.transpose(nn.reshape(part, (5, 2, 3)), (1, 0, 2)) for part in parts]
    return nn.add(x, nn.reshape(nn.transpose(nn.attention(*heads, causal=True), (1, 0, 2)), x.shape))


def direct_self_attention(x, weight):
    heads = (nn_cases.standardized(x, 1) @ weight.T).reshape(5, 3, 2, 3).transpose(1, 2, 0, 3)
    return x + nn_cases.attention(*heads, causal=True).swapaxes(0, 1).reshape(x.shape)


NETWORKS = [
    TensorCase("block", residual_block, direct_residual_block, ((1, 3, 6, 10), (4, 3, 3, 3), (3, 4, 1, 1))),
    TensorCase("self_attention", self_attention, direct_self_attention, ((5, 6), (18, 6))),
]
ONE_OF_EACH = list({re.sub(r"\dd$", "", operator_of(case)): case for case in CASES}.values())


@pytest.mark.parametrize("case", CASES + NETWORKS, ids=str)
def test_definitions_match_numpy(case):
    case.check(reference)


@pytest.mark.parametrize("case", ONE_OF_EACH + NETWORKS, ids=str)
@pytest.mark.parametrize("schedule", [plain, searched])
def test_kernels_match_numpy(case, schedule):
    case.check(schedule)


def test_every_operator_has_a_case():
    # Those with an ordered loop have theirs in ordered_cases.py.
    plain = {name for name in nn.__all__ if ".ordered." not in getattr(nn, name).__module__}
    assert {operator_of(case) for case in CASES} == plain


@pytest.mark.parametrize("case", NETWORKS, ids=str)
def test_stages_whose_names_repeat_are_told_apart_in_a_trace(case):
    workload = case.workload()
    assert len({tensor.name for tensor in workload.tensors}) < len(workload.tensors)
    schedule = first_candidate(workload)
    replayed = kf.Trace.from_json(schedule.trace.to_json()).apply(case.workload())
    assert str(kf.lower(replayed)) == str(kf.lower(schedule))


@pytest.mark.parametrize("schedule", [plain, searched])
@pytest.mark.parametrize("shape", [(20_000_000,), (5, 4_000_037)])
def test_a_long_mean_is_accurate(shape, schedule):
    x = kf.placeholder(shape)
    assert run(schedule, nn.mean(x), (x, np.ones(shape, np.float32))) == pytest.approx(1, abs=1e-7)


def test_a_long_dot_product_is_accurate():
    x = kf.placeholder(20_000_000)
    assert run(plain, nn.matmul(x, x), (x, np.ones(x.shape, np.float32))) == 20_000_000


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_are_summed_in_float32(dtype):
    x = kf.placeholder(4096, dtype)
    assert run(plain, nn.sum(x), (x, np.ones(4096))) == 4096


@pytest.mark.parametrize("schedule", [plain, searched])
@pytest.mark.parametrize("norm", [nn.layer_norm, nn.instance_norm, lambda x: nn.group_norm(x, groups=1)])
def test_norms_are_accurate_where_the_mean_is_large(norm, schedule):
    x, noisy = kf.placeholder((3, 1, 768)), np.random.default_rng(0).uniform(999.9, 1000.1, 768)
    rows = np.array([np.full(768, 100.1), np.full(768, 12345.678), noisy], np.float32)
    result = run(schedule, norm(x), (x, rows[:, None]))[:, 0]
    assert not result[:2].any()
    np.testing.assert_allclose(result[2], nn_cases.standardized(rows[2].astype(np.float64), 0), 0, 1e-5)


@pytest.mark.parametrize("schedule", [plain, searched])
@pytest.mark.parametrize(("dtype", "hidden", "shown"), [("bool", 0, 1), ("float32", -np.inf, 0)])
def test_a_query_that_sees_no_key_gives_zeros(dtype, hidden, shown, schedule):
    q, v, mask = kf.placeholder((1, 1, 2, 2)), kf.placeholder((1, 1, 2, 2)), kf.placeholder((2, 2), dtype)
    values = (q, np.ones(q.shape)), (v, [[[[1, 2], [3, 4]]]]), (mask, [[hidden] * 2, [shown] * 2])
    assert run(schedule, nn.attention(q, q, v, mask), *values).tolist() == [[[[0, 0], [2, 3]]]]


def test_each_sequence_may_have_its_own_offset_at_run_time():
    q, v, offset = kf.placeholder((3, 1, 1, 1)), kf.placeholder((4, 1)), kf.placeholder(3, "int64")
    values = (q, np.zeros(q.shape)), (v, [[2], [4], [6], [8]]), (offset, [-1, 1, 3])
    assert run(plain, nn.attention(q, v, v, causal=True, offset=offset), *values).ravel().tolist() == [
        0,
        3,
        5,
    ]


@pytest.mark.parametrize("schedule", [plain, searched])
def test_hundreds_of_pieces_are_joined(schedule):
    x = kf.placeholder(600)
    joined = nn.concat(nn.split(x, 200)[::-1])
    expected = np.arange(600).reshape(200, 3)[::-1].ravel()
    np.testing.assert_array_equal(run(schedule, joined, (x, np.arange(600))), expected)
