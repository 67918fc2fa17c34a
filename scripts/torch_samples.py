"""Run PyTorch's own operator samples (OpInfo) through kernelfarm, and compare the results with eager mode.

usage: python scripts/torch_samples.py [NAME ...] [--dtypes float32,int64] [--most 8] [--cover] [--reference]

It prints each sample that comes out wrong, and exits with status 1 if there is one. A sample with an operator
that stays in PyTorch proves nothing, so it is counted apart.
"""

import argparse
import functools
import itertools
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

import kernelfarm as kf
import numpy as np
import torch
from kernelfarm.frontends.pytorch.lowering import Lowering
from kernelfarm.frontends.pytorch.registry import OPERATORS
from kernelfarm.runtime.module.arguments import from_dlpack
from kernelfarm.runtime.module.manifest import Kernel
from kernelfarm.tuner.pytorch.options import BackendOptions
from kernelfarm.tuner.pytorch.splitting import split
from kernelfarm.tuner.pytorch.subgraph import Subgraph
from torch._functorch.aot_autograd import _aot_export_function
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

OPERATIONS = {each.full_name: each for each in op_db}
aten, prims = torch.ops.aten, torch.ops.prims
#: Their results are uninitialised memory, so only the shapes and dtypes can be compared.
UNINITIALISED = ("empty", "new_empty")
#: The error allowed, relative to an element or to the typical element. Sums are ordered differently.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@dataclass(frozen=True)
class Sample:
    name: str
    operation: Callable
    dtype: torch.dtype
    number: int
    leaves: list
    structure: object

    @property
    def tensors(self):
        return [each.detach() for each in self.leaves if torch.is_tensor(each)]

    def function(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(each) else each for each in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        return tree_leaves(self.operation(first, *args, **kwargs))

    def __str__(self):
        leaves = [
            f"{each.dtype}{list(each.shape)}" if torch.is_tensor(each) else each for each in self.leaves
        ]
        text = f"{self.name} {self.dtype} #{self.number} {tree_unflatten(leaves, self.structure)}"
        return text.replace("torch.", "")[:240]


@dataclass(frozen=True)
class Outcome:
    #: "right", "wrong", "left to PyTorch", or "not traced" where PyTorch itself cannot make a graph.
    verdict: str
    cause: str = ""
    operators: frozenset = frozenset()


def samples(name, dtype, most=None, seed=0):
    """All of an operation's samples, or a seeded choice among its first hundred."""
    operation = OPERATIONS[name]
    if dtype not in operation.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        made = operation.sample_inputs("cpu", dtype, set_seed=False)
        numbered = list(enumerate(itertools.islice(made, most and 100)))
    chosen = random.Random(f"{name} {seed}").sample(numbered, min(most or len(numbered), len(numbered)))
    return [
        Sample(name, operation.op, dtype, number, *tree_flatten((each.input, each.args, each.kwargs)))
        for number, each in chosen
    ]


def other_samples():
    """Calls of the overloads that no sample of OpInfo leads to, each with the route that keeps it whole."""
    torch.manual_seed(0)
    x, image, n = torch.randn(3, 4), torch.randn(2, 2, 5, 6), torch.randint(1, 9, (3, 4))
    calls = {
        aten._assert_async.default: [n[0, 0]],
        aten._assert_async.msg: [n[0, 0], "it is 0"],
        aten._assert_scalar: [True, "it is false"],
        aten._embedding_bag: [x, n[0] % 3, torch.tensor([0, 1, 1]), False, 1],
        aten._native_batch_norm_legit_no_training: [x, x[0], x[1], x[2], x[0].abs(), 0.1, 1e-5],
        aten._upsample_bicubic2d_aa: [image, (3, 8), False],
        aten.alias: [x],
        aten.index.Tensor: [image, [n[:, :1] % 2, None, -n[0] % 5 - 5]],
        aten.clamp.default: [x, -0.5, 0.25],
        aten.clamp_max.default: [n, 4.5],
        aten.clamp_min.default: [x, 0],
        aten.copy: [x, n[0]],
        lambda x: aten.div.Scalar_mode(x, -3, rounding_mode="floor"): [n],
        aten.lift_fresh_copy: [x],
        aten.native_group_norm: [image, x[0, :2], x[1, :2], 2, 2, 30, 1, 1e-5],
        aten.native_layer_norm: [x, [4], x[0], x[1], 1e-5],
        aten.unsafe_split_with_sizes: [x, [1, 2]],
        aten.zero: [x],
        prims.broadcast_in_dim: [x, (3, 2, 4), (0, 2)],
        lambda x: x + prims.iota(4, start=3, step=2, dtype=n.dtype, device=n.device, requires_grad=False): [
            x
        ],
        prims.view_of: [x],
        aten._int_mm: [n.char(), n.T.char()],
        aten._reshape_alias: [x, (4, 3), (3, 1)],
        aten._scaled_dot_product_flash_attention_for_cpu: [image, image.sin(), image.cos(), 0.0, True],
        aten._unsafe_index: [x, [None, n % 4]],
        aten._unsafe_index_put: [x, [n[0] % 3], x[0], True],
        aten.fill.Tensor: [x, x[0, 0]],
        aten.native_dropout: [x, 0.5, False],
        aten.view.dtype: [x, torch.int32],
        aten.pow.Scalar: [2, x],
        prims.convert_element_type: [x * 9, torch.int8],
    }
    for operator in map(_operator_named, OPERATORS):
        if operator._overloadname in ("Scalar", "Tensor_Scalar") and len(operator._schema.arguments) in (
            2,
            3,
        ):
            calls.setdefault(operator, [n, 3] if operator is not aten.masked_fill.Scalar else [x, x > 0, 3])
        elif operator._overloadname == "Scalar_Tensor":
            calls[operator] = [13, n]
        elif "shift" in operator.__name__:
            calls[operator] = [n, n % 3]
    for operator, arguments in calls.items():
        yield _sample(str(operator), _first_result(operator), arguments), "trace"
    functional, state = torch.nn.functional, [torch.randn(5, 2, 3), torch.randn(1, 2, 3)]
    # No biases, one layer, no dropout, not training, one direction, and the length first.
    layer = False, 1, 0.0, False, False, False

    def gates(count):
        return [torch.randn(3 * count, 3) for _ in range(2)]

    for name, function, arguments in [
        ("linear", functional.linear, [image, image[0, 0], image[1, 0, :, 0]]),
        ("nll_loss", functools.partial(functional.nll_loss, reduction="sum"), [x, n[:, 0] % 4, x[0]]),
        ("matmul", torch.matmul, [image, image[0].mT]),
        ("attention", functional.scaled_dot_product_attention, [image, image.sin(), image.cos()]),
        (
            "lstm",
            lambda x, *rest: torch.lstm(x, rest[:2], rest[2:], *layer),
            [*state, state[1] / 2, *gates(4)],
        ),
        ("gru", lambda x, hidden, *rest: torch.gru(x, hidden, rest, *layer), [*state, *gates(3)]),
        ("rnn_relu", lambda x, hidden, *rest: torch.rnn_relu(x, hidden, rest, *layer), [*state, *gates(1)]),
        ("rnn_tanh", lambda x, hidden, *rest: torch.rnn_tanh(x, hidden, rest, *layer), [*state, *gates(1)]),
        ("to", lambda x: x.to(torch.float64) * torch.tensor([1, 2, 3, 4]), [x]),
    ]:
        yield _sample(name, function, arguments), "export"


def _sample(name, function, arguments):
    return Sample(name, function, torch.float32, 0, *tree_flatten((arguments[0], arguments[1:], {})))


def _operator_named(name):
    return functools.reduce(getattr, name.split("."), torch.ops)


def _first_result(operator):
    return lambda *arguments: tree_leaves([operator(*arguments)])[:1]


class _Calls(TorchDispatchMode):
    """The operators that eager mode calls. Finding them takes a hundredth of the time that a check does."""

    def __init__(self, sample):
        super().__init__()
        self.names = set()
        with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
            tensors = [each.clone() for each in sample.tensors]
            with self:
                sample.function(*tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(str(func))
        return func(*args, **(kwargs or {}))


def _may_reach_more(sample, proven, attempts):
    """Eager mode calls some operators that no graph has, so each gets only a few attempts."""
    names = _Calls(sample).names
    wanted = [each for each in names - proven if attempts[each] < 4] if names <= OPERATORS.keys() else []
    attempts.update(wanted)
    return bool(wanted)


def check(sample, route, *, reference=False):
    """With `reference`, NumPy evaluates the stages in place of compiled code, which is far quicker."""
    build = _evaluated if reference else kf.compile
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), _operators_lowered() as operators:
        try:
            expected = sample.function(*(each.clone() for each in sample.tensors))
            traced = {"compile": _captured, "export": _exported, "trace": _traced}[route](sample)
        except Exception as error:
            return Outcome("not traced", repr(error)[:200])
        try:
            actual = (_run_model if route == "export" else _run_segments)(traced, sample, build)
            # A graph returns the new values of the inputs that it writes first.
            _compare(sample, actual if route == "export" else actual[-len(expected) :], expected)
        except kf.DefinitionError as error:
            return Outcome("left to PyTorch", " ".join(str(error).split())[:200])
        except Exception as error:
            return Outcome("wrong", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return Outcome("right", operators=frozenset(operators))


def _captured(sample):
    """The graph that the back end would be given."""
    return _aot_export_function(sample.function, sample.tensors, no_tangents=True)[0]


def _traced(sample):
    """A graph of exactly the operators that were called."""
    return make_fx(sample.function, tracing_mode="fake")(*sample.tensors)


def _exported(sample):
    module = torch.nn.Module()
    module.forward = sample.function
    return torch.export.export(module, tuple(sample.tensors))


def _run_segments(graph, sample, build):
    compiled, unsupported = split(graph, (), BackendOptions({}, None))
    if unsupported:
        raise kf.DefinitionError(str(unsupported))
    with (
        mock.patch.object(BackendOptions, "build", lambda _, model, *others, tunes: build(model)),
        mock.patch.object(Subgraph, "run_eagerly", side_effect=AssertionError("it fell back on eager mode")),
    ):
        return compiled(*sample.tensors)


def _run_model(program, sample, build):
    model = kf.Model.from_torch(program)
    outputs = [torch.empty(each.shape, dtype=getattr(torch, each.dtype)) for each in model.outputs]
    build(model)(*sample.tensors, out=tuple(outputs))
    return outputs


def _evaluated(model):
    def call(*inputs, out, threads=None):
        arrays = [
            from_dlpack(each, "a sample") if torch.is_tensor(each) else each for each in (*inputs, *out)
        ]
        for output, value in zip(
            arrays[len(inputs) :], model._graph.evaluate(arrays[: len(inputs)]), strict=True
        ):
            np.copyto(output, value)

    call._kernel = Kernel(model.name, "", model.inputs, model.outputs)
    return call


@contextmanager
def _operators_lowered():
    operators, lower = set(), Lowering._lower

    def noting(lowering, step, known):
        call, results = lower(lowering, step, known)
        # An operator's function is not called for an empty result.
        if not results or any(each is not None and 0 not in each.shape for each in results):
            operators.add(str(step.operator))
        return call, results

    with mock.patch.object(Lowering, "_lower", noting):
        yield operators


def _compare(sample, actual, expected):
    if sample.name == "topk":
        # PyTorch leaves open which of several equal elements it takes, so look at what the positions hold.
        x, (_, *options), _ = tree_unflatten(sample.leaves, sample.structure)
        actual, expected = ([values, x.gather([*options, -1][0], at)] for values, at in (actual, expected))
    try:
        _assert_close(sample, actual, expected)
    except AssertionError:
        if sample.dtype not in (torch.float16, torch.bfloat16):
            raise
        # Some of eager mode's kernels round after every step. Ours may be nearer to the exact result.
        exact = sample.function(
            *(each.float() if each.dtype is sample.dtype else each for each in sample.tensors)
        )
        _assert_close(sample, actual, [a.to(b.dtype) for a, b in zip(exact, expected, strict=True)])


def _assert_close(sample, actual, expected):
    for found, wanted in zip(
        *([each for each in side if each is not None] for side in (actual, expected)), strict=True
    ):
        if not torch.is_tensor(wanted):
            assert found == wanted
        elif sample.name.startswith(UNINITIALISED):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        else:
            error = max(
                TOLERANCES.get(wanted.dtype, 0), TOLERANCES.get(sample.dtype, 0) * wanted.is_floating_point()
            )
            finite = wanted[wanted.isfinite()].double().abs()
            typical = max(finite.median().item() if finite.numel() else 0, 0.1)
            torch.testing.assert_close(found, wanted, rtol=error, atol=error * typical, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="OpInfo's names; all by default")
    parser.add_argument("--dtypes", default="float32,int64,bool,bfloat16")
    parser.add_argument("--most", type=int, help="samples for each operation and dtype; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--export", action="store_true", help="use kf.Model.from_torch, not the back end")
    parser.add_argument("--reference", action="store_true", help="evaluate with NumPy, and compile nothing")
    parser.add_argument("--verbose", action="store_true", help="print why samples were left to PyTorch")
    parser.add_argument("--cover", action="store_true", help="only enough to reach each lowered operator")
    given = parser.parse_args()
    torch.set_num_threads(1)
    counts, attempts, proven = Counter(), Counter(), set()
    from_opinfo = (
        (sample, "export" if given.export else "compile")
        for dtype, name in itertools.product(given.dtypes.split(","), given.names or OPERATIONS)
        for sample in samples(name, getattr(torch, dtype), given.most, given.seed)
        if not given.cover or _may_reach_more(sample, proven, attempts)
    )
    try:
        for sample, route in itertools.chain(() if given.names else other_samples(), from_opinfo):
            outcome = check(sample, route, reference=given.reference)
            counts[outcome.verdict] += 1
            proven |= outcome.operators
            if outcome.verdict == "wrong" or (given.verbose and outcome.cause):
                print(f"{outcome.verdict}: {sample}: {outcome.cause}", flush=True)
    finally:
        print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if not given.names:
        print("Lowered operators that no sample reached:", *sorted(OPERATORS.keys() - proven) or ["none"])
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
