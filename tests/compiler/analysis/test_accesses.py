import pytest
from kernelfarm.compiler.analysis.accesses import AccessKind, classify_access, covering_loads
from kernelfarm.compiler.language.linear import Variable

LANE, ROW, SHORT = Variable("lane", 8), Variable("row", 4), Variable("short", 3)


@pytest.mark.parametrize(
    ("offset", "options", "kind"),
    [
        (ROW.form, {}, AccessKind.BROADCAST),
        (ROW.form * 8 + LANE.form, {"unrolled": ROW}, AccessKind.CONTIGUOUS),
        (LANE.form * 16 + ROW.form, {"unrolled": ROW}, AccessKind.TRANSPOSING),
        (LANE.form * 16 + ROW.form, {}, AccessKind.STRIDED),
        (LANE.form * 16 + SHORT.form, {"unrolled": SHORT}, AccessKind.STRIDED),
        (LANE.form * 2 + ROW.form, {"unrolled": ROW}, AccessKind.STRIDED),
        (LANE.form // 3, {}, AccessKind.IRREGULAR),
        (ROW.form, {"gathered": True}, AccessKind.GATHER),
    ],
)
def test_an_access_is_classified_by_how_its_lanes_lie(offset, options, kind):
    assert classify_access(offset, LANE, **options) is kind


def test_covering_loads_stop_at_the_last_element_and_give_way_to_scalar_loads():
    assert covering_loads(range(0, 16, 2)) == ([0, 7], 8)
    assert covering_loads(range(0, 64, 8)) is None
