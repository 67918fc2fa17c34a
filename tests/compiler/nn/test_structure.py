"""What rewrites and partitioning may rely on, and how bad arguments are refused."""

import inspect

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm import nn
from kernelfarm.compiler.language.expression import Load
from kernelfarm.compiler.reference import evaluate

X = kf.placeholder((2, 6, 4, 5), name="x")
WEIGHT = kf.placeholder((8, 6, 3, 3), name="weight")


@pytest.mark.parametrize(
    ("view", "indices"),
    [
        (nn.reshape(X, (2, 2, 3, 4, 5)), "i0, i1 * 3 + i2, i3, i4"),
        (nn.reshape(X, (2, 6, 20)), "i0, i1, i2 // 5, i2 % 5"),
        (nn.unsqueeze(X, 1), "i0, i2, i3, i4"),
        (nn.transpose(X, (0, 2, 3, 1)), "i0, i3, i1, i2"),
        (nn.slice(X, 4, step=-2, axis=1), "i0, -i1 * 2 + 4, i2, i3"),
        (nn.broadcast_to(X, (3, *X.shape)), "i1, i2, i3, i4"),
        (nn.resize(X, scale=2), "i0, i1, i2 // 2, i3 // 2"),
    ],
)
def test_a_view_is_one_load_with_the_simplest_indices(view, indices):
    assert isinstance(view.body, Load) and view.body.tensor is X
    assert ", ".join(map(repr, view.body.forms)) == indices


def test_a_view_that_changes_nothing_is_its_argument():
    views = [nn.reshape(X, (2, -1, 4, 5)), nn.transpose(X, range(4)), nn.slice(X, 0, 9), nn.squeeze(X)]
    views += [
        nn.broadcast_to(X, X.shape),
        nn.concat([X]),
        *nn.split(X, 1),
        nn.pad(X, 0),
        nn.resize(X, scale=1),
    ]
    assert all(view is X for view in views)


def test_the_channels_of_a_convolution_are_plain_variables():
    assert [repr(load.forms[:2]) for load in nn.conv2d(X, WEIGHT).loads] == ["(n, rc)", "(f, rc)"]


def test_thousands_of_operators_and_pieces_meet_no_limit():
    x = chain = kf.placeholder((2, 3))
    for _ in range(900):
        chain = nn.reshape(nn.transpose(chain), (2, 3))
    workload = kf.Workload([x], [nn.concat([chain, x] * 300)])
    assert workload.outputs[0].shape == (1200, 3)
    assert kf.Workload.from_json(workload.to_json()) == workload


def test_more_pieces_than_one_stage_takes_keep_their_order():
    x = kf.placeholder(520)
    [result] = evaluate(
        kf.Workload([x], [nn.concat(nn.split(x, 520)[::-1])]), [np.arange(520, dtype=np.float32)]
    )
    assert result.tolist() == list(range(520))[::-1]


@pytest.mark.parametrize("name", nn.__all__)
def test_an_array_in_place_of_a_tensor_is_refused_by_name(name):
    parameters = inspect.signature(getattr(nn, name)).parameters.values()
    required = [each for each in parameters if each.default is each.empty]
    positional = [np.ones(2) for each in required if each.kind is not each.KEYWORD_ONLY]
    named = {each.name: 1 for each in required if each.kind is each.KEYWORD_ONLY}
    with pytest.raises(kf.DefinitionError, match=rf"^nn\.{name}\(\): .* must be "):
        getattr(nn, name)(*positional, **named)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.add(X, WEIGHT), r"do not broadcast: their shapes are \(2, 6, 4, 5\) and \(8, 6, 3, 3\)"),
        (lambda: nn.matmul(X, X), "a has 5 columns, but b has 4 rows"),
        (lambda: nn.dense(X, WEIGHT), r"weight must have shape \(n, 5\)"),
        (lambda: nn.reshape(X, (7, -1)), "does not hold the 240 elements"),
        (lambda: nn.reshape(X, (0, -1)), "does not hold the 240 elements"),
        (lambda: nn.squeeze(X, 0), "axis must name only axes of extent 1"),
        (lambda: nn.slice(X, 2), "select nothing on axis 0"),
        (lambda: nn.slice(X, step=0), "step not 0"),
        (lambda: nn.split(X, 4, axis=1), "must divide up the extent of axis 1"),
        (lambda: nn.concat([X, WEIGHT]), "may differ only on axis 0"),
        (lambda: nn.pad(X, 1, mode="reflec"), "Did you mean reflect"),
        (lambda: nn.gather(X, X), "indices must have an integer dtype"),
        (lambda: nn.softmax(X, axis=4), "axis must be from -4 to 3"),
        (lambda: nn.conv1d(X, WEIGHT), "a channel axis and 1 more"),
        (lambda: nn.conv2d(X, WEIGHT, groups=2), "6 channels in each of 2 groups"),
        (lambda: nn.conv2d(X, WEIGHT, dilation=2), "spans 5, but axis 2 is only 4"),
        (lambda: nn.conv2d(X, WEIGHT, pad=(1, 1, 1, 1)), "pad must be one value, or one for each of 2 axes"),
        (lambda: nn.group_norm(X, groups=4), r"groups \(4\) must divide the 6 channels"),
        (lambda: nn.layer_norm(X, WEIGHT), "weight has shape .* does not broadcast"),
        (lambda: nn.attention(X, X, X, offset=1), "needs causal=True"),
        (lambda: nn.einsum("abcc", X), "subscript c of equation stands for extents 4 and 5"),
        (lambda: nn.einsum("ab...->z", X), "subscripts of its operands"),
        (lambda: nn.resize(X), "size or scale must be given"),
    ],
)
def test_refusals_name_the_operator_the_shapes_and_the_cause(call, message):
    with pytest.raises(kf.DefinitionError, match=rf"(?s)^nn\.\w+\(x: float32\[2, 6, 4, 5\].*{message}"):
        call()


def test_a_refusal_names_only_the_operator_that_was_called():
    with pytest.raises(kf.DefinitionError, match=r"^nn\.add\([^()]*\): the operands"):
        nn.add(X, WEIGHT)
