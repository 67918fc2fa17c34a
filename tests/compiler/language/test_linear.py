"""Index forms against Python's own integers."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st
from kernelfarm.compiler.analysis.bounds import relax
from kernelfarm.compiler.language.linear import Linear, Variable

VARIABLES = [Variable("a", 5), Variable("b", 4), Variable("c", 6)]
POINTS = list(itertools.product(*(range(variable.extent) for variable in VARIABLES)))
FORMULAS = st.recursive(
    st.sampled_from("abc"),
    lambda inner: st.one_of(
        st.builds("({} + {})".format, inner, inner | st.integers(-9, 9)),
        st.builds("({} * {})".format, inner, st.sampled_from([-4, -1, 2, 3, 4, 6, 8])),
        st.builds(
            "({} {} {})".format, inner, st.sampled_from(["//", "%"]), st.sampled_from([1, 2, 3, 4, 8, 12])
        ),
        st.builds("({0} // {1} * {1} + {0} % {1})".format, inner, st.sampled_from([2, 3, 4, 8])),
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(FORMULAS, st.integers(0, 3))
def test_a_form_has_the_value_range_and_region_of_its_formula(formula, fixed):
    code = compile(formula, "formula", "eval")
    form = eval(code, {variable.name: variable.form for variable in VARIABLES})
    start, width = relax(form, frozenset(VARIABLES[:fixed]))
    assert start.variables <= set(VARIABLES[:fixed])
    for point in POINTS:
        values = dict(zip(VARIABLES, point, strict=True))
        expected = eval(code, dict(zip("abc", point, strict=True)))
        assert form.low <= form.evaluate(values) == expected <= form.high
        assert 0 <= expected - start.evaluate(values) <= width


def test_splits_and_fuses_leave_no_division_behind():
    outer, inner = Variable("outer", 7).form, Variable("inner", 8).form
    assert ((outer * 8 + inner) // 8, (outer * 8 + inner) % 8) == (outer, inner)
    assert (outer * 8 + inner) // 28 * 28 + (outer * 8 + inner) % 28 == outer * 8 + inner
    assert ((outer * 8 + inner) % 24).stride(*inner.terms) == 1
    assert inner // 9 == Linear.of(0)
