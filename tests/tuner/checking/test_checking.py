import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.compiler.language.operations import FLOATS, OPERATIONS
from kernelfarm.compiler.reference.arithmetic import apply
from kernelfarm.runtime.dtypes import DType
from kernelfarm.tuner.checking import given_inputs, make_cases
from kernelfarm.tuner.checking.intervals import Interval, operate
from support.operator_cases import CASES
from support.random_kernels import random_case


def failure(cases, kernel):
    return next(filter(None, (case.check(kernel(*case.inputs)) for case in cases)), None)


def products(rows, length, dtype, *, without=None, then=lambda total: total):
    a = kf.placeholder((rows, length), dtype, name="a")
    b = kf.placeholder((length,), dtype, name="b")
    k = kf.reduce_axis(length, name="k")

    def term(i):
        return a[i, k] * b[k] if without is None else kf.if_then_else(k == without, 0, a[i, k] * b[k])

    total = kf.compute((rows,), lambda i: kf.sum(term(i), axis=k), name="total")
    return kf.Workload([a, b], [kf.compute((rows,), lambda i: then(total[i]), name="y")])


def after_a_sum(function, dtype="float32"):
    """Whatever `function` does, it does to values that differ from one schedule to the next."""
    return products(512, 96, dtype, then=function)


def reassociated(workload):
    """A right kernel that adds in another order than the plain one and the reference do."""
    schedule = kf.Schedule(workload)
    _, inner = schedule.split(schedule.loops("total")[-1], 8)
    schedule.rfactor(inner)
    return kf.build(schedule)


@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [
        (1, 1_000_000, "float32"),
        (1, 30_000, "float16"),
        (1, 1000, "bfloat16"),
        (1, 100_000, "float64"),
        (64, 16_384, "bfloat16"),
    ],
)
def test_one_dropped_term_of_a_long_sum_is_caught_and_no_order_is(rows, length, dtype):
    workload = products(rows, length, dtype)
    cases = make_cases(workload)
    assert failure(cases, kf.build(workload)) is None
    assert failure(cases, reassociated(workload)) is None
    # Where zeros must thin the inputs, a term is missed only if it is zero in all rows.
    places = [place for place in (0, length // 3, length - 1, *range(1, 50)) if cases[1].inputs[1][place]][:3]
    assert places == [0, length // 3, length - 1] or rows > 1
    for place in places:
        assert failure(cases, kf.build(products(rows, length, dtype, without=place))).cause == "wrong_output"


@pytest.mark.parametrize(
    "then", [kf.tanh, kf.sigmoid, lambda x: x * (1 + kf.erf(x)), lambda x: kf.maximum(x, 0)]
)
def test_an_activation_does_not_hide_a_dropped_term(then):
    cases = make_cases(products(32, 8192, "float32", then=then))
    assert failure(cases, kf.build(products(32, 8192, "float32", then=then))) is None
    assert failure(cases, kf.build(products(32, 8192, "float32", without=4000, then=then)))


def test_a_dropped_term_is_caught_in_softmax_and_layer_norm():
    def softmax(x, skip):
        exponentials = np.exp(x - x.max(1, keepdims=True))
        return exponentials / exponentials[:, skip:].sum(1, keepdims=True)

    def layer_norm(x, weight, bias, skip):
        centred = x - x.mean(1, keepdims=True)
        variance = np.square(centred)[:, skip:].sum(1, keepdims=True) / np.float32(x.shape[1])
        return centred / np.sqrt(variance + np.float32(1e-5)) * weight + bias

    for workload, kernel in ((kf.ops.softmax(16, 2048), softmax), (kf.ops.layer_norm(16, 2048), layer_norm)):
        cases = make_cases(workload)
        assert failure(cases, lambda *inputs, kernel=kernel: kernel(*inputs, 0)) is None
        assert failure(cases, lambda *inputs, kernel=kernel: kernel(*inputs, 1))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_operator_passes_and_one_wrong_element_does_not(case):
    workload = case.workload()
    cases, module = make_cases(workload), kf.build(workload)
    assert failure(cases, module) is None

    def spoilt(*inputs):
        output = np.array(module(*inputs))
        last = output.reshape(-1)[-1:]
        last[...] = ~last if output.dtype.kind in "biu" else last * 1.25 + 0.25
        return output

    assert failure(cases, spoilt)


TREACHEROUS = {
    "log of either sign": kf.log,
    "a pole": lambda x: 1 / x,
    "overflow": lambda x: kf.exp(x * 200),
    "cancellation": lambda x: kf.sqrt(x * x + 1) - kf.abs(x),
    "steps": lambda x: kf.floor(x * 4096),
    "quantising": lambda x: kf.cast(kf.round(x * 3000), "int32") + 7,
    "a jump": lambda x: kf.if_then_else(kf.nearbyint(x * 65536) % 2 == 0, x, -x),
    "a remainder": lambda x: (x * 1000) % 0.125,
    "waves": lambda x: kf.tan(x * 500) + kf.sin(x * 500),
    "a test for NaN": lambda x: kf.isnan(kf.sqrt(x)),
    "bits": lambda x: kf.reinterpret(kf.cast(x, "float32"), "int32") & 1,
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", TREACHEROUS)
def test_rounding_never_fails_a_right_kernel(name, dtype):
    workload = after_a_sum(TREACHEROUS[name], dtype)
    cases = make_cases(workload)
    assert failure(cases, kf.build(workload)) is None
    assert failure(cases, reassociated(workload)) is None


@pytest.mark.parametrize("seed", range(40))
def test_random_workloads_pass_under_random_schedules(seed):
    schedule = random_case(seed).schedule
    assert failure(make_cases(schedule.workload), kf.build(schedule)) is None


def test_a_product_may_be_fused_into_the_next_sum():
    x, y = (kf.placeholder((4096,), name=name) for name in "xy")
    cases = make_cases(kf.Workload([x, y], [kf.compute((4096,), lambda i: x[i] * y[i] - x[i])]))
    assert failure(cases, lambda x, y: (x.astype(np.float64) * y - x).astype(np.float32)) is None
    assert failure(cases, lambda x, y: x * y - x + np.float32(1e-5))


def test_argmax_may_take_either_side_of_a_near_tie_and_nothing_else():
    x = kf.placeholder((2, 8), name="x")
    k = kf.reduce_axis(8)
    workload = kf.Workload([x], [kf.compute((2,), lambda i: kf.argmax(kf.exp(x[i, k]), axis=k))])
    values = np.zeros((2, 8), np.float32)
    values[0, 2:4], values[1, 5] = [1, 1 + 2**-23], 1
    [case] = make_cases(workload, given_inputs(workload, [values]))
    verdicts = [case.check(np.array(answer, np.int32)) is None for answer in ([2, 5], [3, 5], [7, 5], [3, 6])]
    assert verdicts == [True, True, False, False]


def test_users_inputs_may_hold_nan_infinity_and_terms_that_cancel():
    workload = products(4, 4096, "float32")
    a = np.full((4, 4096), 0.1, np.float32)
    a[0, 7], a[1, 9], a[2, 2048:] = np.nan, np.inf, -0.1
    cases = make_cases(workload, given_inputs(workload, {"a": a[:, ::-1], "b": np.ones(4096, np.float32)}))
    np.testing.assert_array_equal(cases[0].inputs[0], a[:, ::-1])
    assert failure(cases, kf.build(workload)) is None
    assert failure(cases, reassociated(workload)) is None
    assert failure(cases, kf.build(products(4, 4096, "float32", without=5)))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([None], "has 2 inputs"),
        ({"c": 1}, "no input 'c'"),
        ({"b": np.ones(3, np.float32)}, "shape"),
        (7, "list"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(kf.ArgumentError, match=message):
        given_inputs(products(4, 8, "float32"), inputs)


@pytest.mark.parametrize(
    "function", [kf.log, kf.rsqrt, kf.acos, kf.acosh, kf.atanh, lambda x: kf.tanh(x * 64)]
)
def test_inputs_are_chosen_so_that_outputs_vary(function):
    x = kf.placeholder((1000,))
    [case] = make_cases(kf.Workload([x], [kf.compute((1000,), lambda i: function(x[i]))]))
    assert np.isfinite(case.expected[0]).all()
    assert len(np.unique(case.expected[0])) > 250


def test_a_long_product_is_not_timed_on_denormals():
    [case] = make_cases(kf.ops.reduce(shape=(64, 2048), kind="prod"))
    assert np.abs(case.expected[0]).min() > 1e-20


def test_gathered_indices_cover_their_table():
    table, ids = kf.placeholder((1000, 4), name="table"), kf.placeholder((500,), "int32", name="ids")
    workload = kf.Workload([table, ids], [kf.compute((500, 4), lambda i, j: table[ids[i], j])])
    [case] = make_cases(workload)
    assert 0 <= case.inputs[1].min() < 50 and 950 < case.inputs[1].max() < 1000
    assert case.check(kf.build(workload)(*case.inputs)) is None


def test_outputs_that_cannot_be_checked_are_reported(caplog):
    x = kf.placeholder((64,))
    make_cases(
        kf.Workload([x], [kf.compute((64,), lambda i: kf.reinterpret(kf.exp(x[i]), "int32"), name="bits")])
    )
    assert "output bits cannot be checked" in caplog.text


@pytest.mark.parametrize("name", [name for name, rule in OPERATIONS.items() if rule.accepts >= FLOATS])
def test_an_interval_holds_every_result_from_inside_its_operands(name):
    random, rule = np.random.default_rng(0), OPERATIONS[name]
    dtype = DType.BOOL if rule.returns_bool else DType.FLOAT32
    ends = np.sort(
        random.normal(size=(rule.arity, 1, 3000)) * 2 + random.normal(size=(rule.arity, 2, 3000)) / 8, 1
    )
    operands = [Interval(*pair.astype(np.float32)) for pair in ends]
    if name == "ldexp":
        operands[1] = Interval.point(random.integers(-9, 9, 3000, np.int32))
    with np.errstate(all="ignore"):
        bounds = operate(name, operands, dtype)
        known = np.ones(3000, bool) if bounds.unbounded is None else ~bounds.unbounded
        assert known.mean() > 0.2
        for _ in range(20):
            inside = [
                np.clip(random.normal(each.low, 0.2).astype(each.low.dtype), each.low, each.high)
                for each in operands
            ]
            values = apply(name, inside, dtype)
            assert ((bounds.low <= values) & (values <= bounds.high))[known].all()
