import kernelfarm as kf
import numpy as np
import pytest

X, W = kf.placeholder((2, 4), name="x"), kf.placeholder((3, 4), name="w")
Y = kf.nn.relu(kf.nn.dense(X, W), name="y")
ONES = np.ones((3, 4), np.float32)


def test_it_prints_what_it_is():
    assert str(kf.Model([X], [Y], weights={W: ONES}, name="layer")).splitlines() == [
        "model layer",
        "  input       x: float32[2, 4]",
        "  output      y: float32[2, 3]",
        "  nodes       2: 1 dense, 1 y",
        "  operations  54",
        "  weights     48 bytes in 1 tensor",
    ]


def test_weights_are_copied_whatever_their_strides():
    weight = np.arange(12, dtype=">f4").reshape(4, 3).T
    model = kf.Model([X], [Y], weights={W: weight})
    weight[...] = 0
    assert kf.compile(model)(np.ones((2, 4), np.float32)).tolist() == [[18, 22, 26]] * 2


def test_it_has_no_limit_on_its_stages():
    y = X
    for _ in range(2500):
        y = kf.nn.add(y, 1)
    assert (kf.compile(kf.Model([X], [y]))(np.zeros((2, 4), np.float32)) == 2500).all()


@pytest.mark.parametrize(
    ("inputs", "outputs", "weights", "cause"),
    [
        ([X], [Y], {}, "reads w, which neither"),
        ([X], [], {W: ONES}, "no outputs"),
        ([X, W], [Y], {W: ONES}, "input w must be a placeholder with no weight"),
        ([X], [Y, Y], {W: ONES}, "2 outputs named y"),
        ([X], [Y], {"w": ONES}, "must be a placeholder, but is 'w'"),
        ([X], [Y], [ONES], "must map placeholders to arrays"),
        ([X], [ONES], {}, "output must be a tensor"),
        ([X], [Y], {W: ONES.T}, r"w of model must have shape \(3, 4\)"),
        ([X], [Y], {W: ONES.astype(float)}, "must have dtype float32"),
    ],
)
def test_a_faulty_model_is_refused(inputs, outputs, weights, cause):
    with pytest.raises(kf.Error, match=cause):
        kf.Model(inputs, outputs, weights=weights)
