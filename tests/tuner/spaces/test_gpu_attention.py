"""The GPU's rules for attention: one launch, what its main loop is made of, and its results in simulation."""

import random

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.reference import evaluate
from kernelfarm.experimental import count_bank_conflicts
from kernelfarm.runtime.cuda.driver import open_gpu
from kernelfarm.tuner.search import first_choice
from kernelfarm.tuner.search.points import Points
from kernelfarm.tuner.spaces.cuda.attention import find_gpu_attentions
from support import small_networks
from support.main_loops import count, main_loop

A100, T4 = kf.Target.parse("nvidia/a100"), kf.Target.parse("cuda -arch=sm_75")
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-12}


def attention(
    length, keys, heads=2, shared=2, depth=16, features=None, dtype="float16", mask=None, **options
):
    shapes = (heads, length, depth), (shared, keys, depth), (shared, keys, features or depth)
    inputs = [kf.placeholder(shape, dtype) for shape in shapes] + ([kf.placeholder(*mask)] if mask else [])
    return kf.Workload(inputs, [nn.attention(*inputs, **options)])


def sliced(length):
    """Heads that are slices of one tensor, with a result that is transposed back."""
    x = kf.placeholder((length, 96), "float16")
    heads = [nn.transpose(nn.reshape(part, (length, 2, 16)), (1, 0, 2)) for part in nn.split(x, 3, axis=-1)]
    return kf.Workload([x], [nn.transpose(nn.attention(*heads, causal=True), (1, 0, 2))])


def transposed():
    q, k, v = (kf.placeholder((16, 40), "float16") for _ in "qkv")
    return kf.Workload([q, k, v], [nn.attention(*(nn.transpose(each, (1, 0)) for each in (q, k, v)))])


def growing(dtype, usual):
    n, past = kf.size("n", most=80, usual=usual), kf.size("past", most=200, usual=100)
    q, (k, v) = kf.placeholder((4, n, 16), dtype), (kf.placeholder((2, past + n, 16), dtype) for _ in "kv")
    return kf.Workload([q, k, v], [nn.attention(q, k, v, causal=True, offset=past)])


#: Each with the rule that must come first.
WORKLOADS = {
    "sizes that divide": ("mma", lambda: kf.ops.attention(1, 1, 64, 32, key_length=128, dtype="float16")),
    "causal, with tails": ("mma", lambda: attention(70, 139, depth=24, features=26, causal=True, offset=69)),
    "rows that see nothing": ("mma", lambda: attention(90, 70, 1, 1, causal=True, offset=-67)),
    "grouped heads in bfloat16": ("mma", lambda: attention(19, 23, heads=4, dtype="bfloat16")),
    "a mask, and an odd depth": ("mma", lambda: attention(33, 75, depth=13, mask=((33, 75), "bool"))),
    "a bias, and many features": (
        "mma",
        lambda: attention(9, 40, 1, 1, features=136, mask=((40,), "float16")),
    ),
    "slices": ("mma", lambda: sliced(50)),
    "transposed operands": ("mma", transposed),
    "float32": ("tiles", lambda: attention(37, 70, 4, features=40, dtype="float32", causal=True, offset=20)),
    "float64": ("tiles", lambda: attention(17, 9, depth=5, features=11, dtype="float64")),
    "one query": ("rows", lambda: attention(1, 300, heads=4, depth=32, mask=((300,), "bool"))),
    "three queries": (
        "rows",
        lambda: attention(3, 37, depth=10, features=3, dtype="float32", causal=True, offset=30),
    ),
}


def rule_of(schedule):
    (rule,) = (value for key, value in schedule.trace.decisions.items() if key.endswith(".attention"))
    return rule


def random_inputs(workload, shapes=None):
    generator, inputs = np.random.default_rng(0), []
    for tensor, shape in zip(
        workload.inputs, shapes or [each.shape for each in workload.inputs], strict=True
    ):
        values = generator.normal(size=shape)
        inputs.append(values > 0 if tensor.dtype == "bool" else values.astype(tensor.dtype.numpy))
    return inputs


def assert_right(module, workload, shapes=None):
    inputs = random_inputs(workload, shapes)
    [expected] = (each.astype(np.float64) for each in evaluate(workload, inputs))
    tolerance = TOLERANCES[workload.outputs[0].dtype] * np.abs(expected).max()
    np.testing.assert_allclose(module(*inputs).astype(np.float64), expected, 0, tolerance, equal_nan=False)


def simulated(schedule, target=A100):
    assert str(kf.lower(schedule)).count("launch(") == 1
    return kf.build(schedule, target, simulate=True)


def quick(*names):
    return [pytest.param(name, marks=[] if name in names else pytest.mark.slow) for name in WORKLOADS]


@pytest.mark.parametrize(
    "name", quick("causal, with tails", "grouped heads in bfloat16", "float32", "one query")
)
def test_the_first_choice_is_one_launch_and_is_right(name):
    rule, workload = WORKLOADS[name][0], WORKLOADS[name][1]()
    schedule = first_choice(workload, A100, None)
    assert rule_of(schedule) == rule
    assert_right(simulated(schedule), workload)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal, with tails", "grouped heads in bfloat16", "one query"])
def test_random_points_are_right_before_ampere(name):
    points = Points(WORKLOADS[name][1](), None, T4, 1)
    generator = random.Random(0)
    schedules = (points.schedule(points.at_random(generator)) for _ in range(20))
    schedule = next(each for each in schedules if rule_of(each) != "apart")
    assert_right(simulated(schedule, T4), schedule.workload)


@pytest.mark.parametrize(
    ("dtype", "usual", "rule"),
    [
        ("float16", 32, "mma"),
        pytest.param("float32", 32, "tiles", marks=pytest.mark.slow),
        pytest.param("float16", 1, "rows", marks=pytest.mark.slow),
    ],
)
def test_lengths_may_be_known_only_at_run_time(dtype, usual, rule):
    schedule = first_choice(growing(dtype, usual), A100, None)
    module = simulated(schedule)
    assert rule_of(schedule) == rule
    for queries, keys in ((1, 1), (1, 130), (35, 101)):
        assert_right(module, schedule.workload, [(4, queries, 16), (2, keys, 16), (2, keys, 16)])


def test_blocks_that_a_causal_mask_hides_are_skipped():
    workload = attention(32, 256, 1, 1, causal=True)
    q, k, v = (np.ones(x.shape, "float16") for x in workload.inputs)
    v[:, 64:] = np.nan
    assert (simulated(first_choice(workload, A100, None))(q, k, v) == 1).all()


@pytest.mark.parametrize(
    "options",
    [
        {"length": 2048, "depth": 64},
        {"length": 1001, "key_length": 1499, "depth": 72, "causal": True},
        pytest.param({"length": 300, "depth": 26}, marks=pytest.mark.slow),
        pytest.param({"length": 2048, "depth": 128, "causal": True}, marks=pytest.mark.slow),
    ],
    ids=["sizes that divide", "sizes that do not", "a depth of 26", "a depth of 128"],
)
def test_first_ranked_float16_attention_feeds_the_tensor_cores_and_stores_no_scores(options):
    schedule = first_choice(kf.ops.attention(heads=12, dtype="float16", **options), A100, None)
    loop = main_loop(assembled(schedule).source("ptx"))
    assert count(loop, "mma") and count(loop, "ldmatrix") and count(loop, "cp.async.c")
    assert not count(loop, ("ld.", "st.")) and count(loop, ("bar.", "barrier.")) == 1


def test_float32_attention_stores_no_scores_either():
    assembled(first_choice(kf.ops.attention(heads=12, length=2048, depth=64), A100, None))


def assembled(schedule):
    module = kf.build(schedule, A100)
    (launch,) = module.kernels[0].launches
    assert launch.registers and not launch.spilled_bytes and not module.kernels[0].common_bytes
    assert ".local" not in module.source("ptx")
    return module


@pytest.mark.parametrize(
    ("dtype", "depth"),
    [
        ("float16", 64),
        pytest.param("float16", 32, marks=pytest.mark.slow),
        pytest.param("float16", 72, marks=pytest.mark.slow),
        pytest.param("float32", 64, marks=pytest.mark.slow),
    ],
)
def test_shared_tiles_have_no_bank_conflicts(dtype, depth):
    workload = attention(40, 100, 1, 1, depth, dtype=dtype)
    conflicts = count_bank_conflicts(first_choice(workload, A100, None), A100, *random_inputs(workload))
    assert len(conflicts) >= 3 and not any(conflicts.values()), conflicts


@pytest.mark.slow
def test_the_ptx_itself_is_right(gpu):
    workload = attention(20, 40, 1, 1, causal=True, offset=20)
    target = open_gpu(0).target
    assert_right(kf.build(first_choice(workload, target, None), target), workload)


@pytest.mark.parametrize(("precision", "rule"), [("float32", "tiles"), ("float16", "mma")])
def test_an_imported_encoders_attention_is_one_launch(precision, rule):
    model = small_networks.minilm(64, heads=2, layers=1).model.with_precision(precision)
    (workload,) = filter(find_gpu_attentions, model._partition_for("cuda").workloads)
    schedule = first_choice(workload, A100, None)
    assert rule_of(schedule) == rule
    assembled(schedule)


def test_only_tensor_cores_can_take_weights_from_registers():
    schedule = first_choice(attention(16, 16, 1, 1, dtype="bfloat16"), A100, None)
    with pytest.raises(kf.ScheduleError, match="has none for bfloat16"):
        kf.build(schedule, T4)
