import math
import re
from random import Random

import kernelfarm as kf
import pytest
from kernelfarm import nn
from kernelfarm.runtime.dtypes import DType
from support import nn_cases, operator_cases
from support.element_cases import edge_values, formulas
from support.random_kernels.ordered import random_ordered_workload
from support.random_kernels.sizes import random_sized_workload
from support.random_kernels.workloads import random_workload

HEADER = 'import kernelfarm as kf\nx = kf.placeholder(4, name="x")\n'
FOOTER = "\nworkload = kf.Workload([x], [y])\n"


def assert_round_trips(workload):
    """By the parser, and by Python itself."""
    text, names = workload.to_text(), {}
    exec(text, names)
    for loaded in (kf.Workload.from_text(text), names["workload"]):
        assert loaded.structural_hash == workload.structural_hash, text
        assert [each.name for each in (loaded, *loaded.tensors)] == [
            each.name for each in (workload, *workload.tensors)
        ]
    return text


def one_stage(function, *inputs, shape=(4, 5)):
    return kf.Workload(inputs, [kf.compute(shape, function, "y")])


def test_the_text_is_what_a_person_would_write():
    x, w = kf.placeholder((8, 3), name="x"), kf.placeholder(3, "float32", "w", constant=True)
    k = kf.reduce_axis(3)
    y = kf.compute(8, lambda i: kf.sum(kf.where(i + k < 8, x[i + k, k] ** 2, 0.1) * w[k], k), "y")
    assert assert_round_trips(kf.Workload([x, w], [y], "demo")).splitlines() == [
        "import kernelfarm as kf",
        "",
        'x = kf.placeholder((8, 3), "float32", name="x")',
        'w = kf.placeholder((3,), "float32", name="w", constant=True)',
        'k = kf.reduce_axis(3, name="k")',
        "y = kf.compute(",
        "    (8,),",
        "    lambda i: kf.sum(kf.if_then_else(i + k < 8, x[i + k, k] ** 2, 0.1) * w[k], axis=k),",
        '    name="y",',
        ")",
        'workload = kf.Workload([x, w], [y], name="demo")',
    ]


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=str)
def test_random_workloads_round_trip(seeds):
    draws = random_workload, random_ordered_workload, random_workload, random_sized_workload
    for seed in seeds:
        assert_round_trips(draws[seed % 4](Random(seed)))


def test_every_operator_round_trips_with_no_verbatim_node():
    for case in (*nn_cases.CASES[::3], *operator_cases.CASES[::3]):
        workload = case.workload() if callable(case.workload) else case.workload
        assert "verbatim" not in assert_round_trips(workload)


@pytest.mark.parametrize("dtype", DType)
def test_every_operation_and_every_odd_constant_round_trips(dtype):
    a, b = (kf.placeholder(2, dtype, name) for name in "ab")
    functions = [lambda i, f=f: f(a[i], b[i]) for f in formulas(dtype).values()]
    for value in (kf.cast(each.item(), dtype) for each in edge_values(dtype)[::3]):
        functions += [lambda i, c=value: c, lambda i, c=value: kf.where(c == a[i], c, kf.minimum(c, b[i]))]
    functions.append(lambda i: kf.table(edge_values(dtype))[kf.cast(a[i], "int32")])
    assert_round_trips(kf.Workload([a, b], [kf.compute(2, each) for each in functions]))


@pytest.mark.parametrize(
    "function",
    [
        lambda i, j: (i * 50_000) * (j * 50_000) % 7,
        lambda i, j: kf.cast(i * j, "int32") * 2**30 * 4,
        lambda i, j: i + kf.cast(1, "int32"),
        lambda i, j: 0 * i + 3,
        lambda i, j: kf.cast(0 * i, "float32"),
        lambda i, j: -(i // 2) * 3 - (j + i) % 3 // 2,
        lambda i, j: kf.where((i == j) | ~(2 * i > j), 1, 2**40),
        lambda i, j: kf.clz(1 << (i + 28) % 32),
        lambda i, j: kf.sum((k := kf.reduce_axis((-3, 2**20))) + i, k, dtype="int32"),
        lambda i, j: kf.argmax(i * (k := kf.reduce_axis((2, 9))) % 5, k, init=j),
        lambda i, j: kf.sum(1.5, [kf.reduce_axis(1), kf.reduce_axis(2), kf.reduce_axis(2)], dtype="float64"),
        lambda i, j: kf.table([[1, 2], [3, 4]])[0 * i, 0 * j + 1] == kf.table([-0.0, math.nan])[i % 2],
        lambda i, j: kf.experimental.verbatim("add", "int32", i, j),
    ],
)
def test_arithmetic_on_indices_keeps_its_widths(function):
    assert_round_trips(one_stage(function))


def test_sizes_and_updates_round_trip():
    n, past = kf.size("n", most=64, usual=8, least=1), kf.size("past tokens", most=100)
    cache, new = kf.placeholder((past, 4), name="cache"), kf.placeholder((n, 4), name="new")
    grown = kf.compute((past + n, 4), lambda i, j: kf.where(i < past, cache[i, j], new[i - past, j]), "grown")
    k = kf.reduce_axis((n + 1) // 2)
    flat = kf.compute(n * (past + 1), lambda i: kf.sum(new[2 * k, i % 4], k) / n + n * past, "flat")
    text = assert_round_trips(kf.Workload([cache, new], [grown, flat], updates={grown: cache}))
    assert 'kf.size("past tokens", most=100, usual=100)' in text and "updates={grown: cache}" in text


def test_ordered_stages_round_trip():
    x, places, k = (
        kf.placeholder((5, 6), name="x"),
        kf.placeholder(5, "int64", "places"),
        kf.reduce_axis((2, 6)),
    )
    weights = kf.placeholder((12, 6), name="w"), kf.placeholder((12, 3), name="r")
    outputs = [
        nn.cumsum(x, reverse=True, exclusive=True),
        nn.cummax(x, axis=0),
        nn.scatter(x, places, x),
        nn.bincount(places, 4),
        kf.compute(2, lambda j: kf.argsort(x[0, (3 * (m := kf.reduce_axis((-2, 1))) + 7) % 6], m, rank=j)),
        *nn.top_k(x, 2),
        kf.compute((5, 3), lambda i, j: kf.argsort(kf.where(k < 5, x[i, k], 0), k, rank=j, descending=True)),
        nn.lstm(nn.reshape(x, (5, 1, 6)), *weights, reverse=True)[0],
    ]
    for output in outputs:
        assert_round_trips(kf.Workload([x, places, *weights], [output]))


def test_awkward_names_stay_text():
    names = ["kf", "i", "lambda", 'a "b" \\', "é/0:1", "workload", "t0", "y_at"]
    inputs = [kf.placeholder((), name=name) for name in names]
    k = kf.reduce_axis(2, "math")
    assert_round_trips(
        one_stage(lambda i, kf_: kf.sum(sum(each[()] for each in inputs * 3) * math.inf, k), *inputs)
    )


def test_deep_and_shared_expressions_give_short_lines():
    x = kf.placeholder(4, name="x")

    def element(i):
        value = x[i]
        for _ in range(300):
            value = value * value - value / 3
        return value

    assert max(map(len, assert_round_trips(one_stage(element, x, shape=4)).splitlines())) <= 110


def test_text_written_by_hand_means_what_python_would_make_of_it():
    text = f'''"""Notes."""\r\nimport math\n{HEADER}n = 2 * 2  # a comment
k = kf.reduce_axis(n)
def y(i):
    scale = 1 / kf.sum(abs(x[k]), k)
    return (+x[n - 1 - i] * scale * math.pi).astype("float64") ** 2{"".join(" + 1" for _ in range(100))}
y = kf.compute([n], y){FOOTER}'''
    names = {}
    exec(text, names)
    assert kf.Workload.from_text(b"\xef\xbb\xbf" + text.encode()) == names["workload"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = kf.compute(4, lambda i: x[i + 1])", "reads x.* outside x"),
        ("y = kf.compute(4, lambda i: kf.exps(x[i]))", "Did you mean kf.exp"),
        ("y = kf.compute(4, lambda i: z[i])", "z is not defined"),
        ("y = kf.compute(4, lambda i: x[i] if i else 0)", "IfExp"),
        ("y = kf.compute(4, lambda i: 0 < i < 2)", "Compare"),
        ("y = kf.compute(4, lambda i, i: 0)", "different names"),
        ("y = kf.compute(4, lambda i: kf.exp())", "missing 1 required"),
        ("y = kf.compute(4, lambda i: kf.compute(4, 0)[i])", "inside a function"),
        ("y = kf.compute(4, lambda i: x[i]", "not valid Python"),
        ("y = kf.compute(4, 7)", "needs a function"),
        ("y = kf.size('n', most=0)", "most=0"),
        ("y = 1 / 0", "division by zero"),
        ("y = 'a' * 10**9", "takes numbers"),
        ("y = 9**9**9", "1024 bits"),
        ("y = 1 << 10**12", "1024 bits"),
        ("a = [1]; y = [a, a]", "written out"),
        ("y = " + "-" * 200 + "1", "nests more than 150"),
        ("y = " + "1+" * 50_000 + "1", "nest"),
        ("y = '\0'", "null character"),
        ("y = x.__class__", "Attribute"),
        ("y = kf.load('a')", "only the language's functions"),
        ("import os", "this statement"),
        ("while True: pass", "this statement"),
        ("kf = 1", "reserved"),
        ("y = kf.experimental.verbatim('add', 'int8', x[0], x[1])", "no operation 'add'"),
    ],
    ids=lambda each: each[:40],
)
def test_an_error_names_its_cause_and_its_line(line, message):
    with pytest.raises(kf.DefinitionError, match=message) as caught:
        kf.Workload.from_text(HEADER + line + FOOTER)
    assert re.findall(r"^  line \d+ ", str(caught.value), re.MULTILINE) == ["  line 3 "]


def test_an_error_inside_a_function_names_the_line_there():
    with pytest.raises(kf.DefinitionError, match=r"/ is not defined on int32.*\n  line 5   b = a / 2\n"):
        kf.Workload.from_text(
            f"{HEADER}def f(i):\n    a = i\n    b = a / 2\n    return b\ny = kf.compute(4, f)"
        )


def test_nothing_in_the_text_is_run(tmp_path):
    path = str(tmp_path / "made")
    for line in (
        f"y = open({path!r}, 'w')",
        f"y = kf.compute(4, lambda i: __import__('os').mkdir({path!r}))",
    ):
        with pytest.raises(kf.DefinitionError, match="only the language's functions"):
            kf.Workload.from_text(HEADER + line + FOOTER)
    assert not list(tmp_path.iterdir())


def test_other_refusals(tmp_path):
    with pytest.raises(kf.DefinitionError, match="one workload, but defines 0"):
        kf.Workload.from_text(HEADER)
    with pytest.raises(kf.DefinitionError, match="limit of 2 MiB"):
        kf.Workload.from_text("#" * (2**21 + 1))
    with pytest.raises(kf.ArgumentError, match="read_text"):
        kf.Workload.from_text(tmp_path)
