import pytest
from kernelfarm.devices.agent.neighbours import divide


@pytest.mark.parametrize(
    ("cores", "requests", "shares"),
    [
        (4, [None], [(0, 1, 2, 3)]),
        (5, [None, None], [(0, 1), (2, 3, 4)]),
        (4, [None, (1, 2), None], [(0,), (1, 2), (3,)]),
        (2, [(), None], [(), (0, 1)]),
        (2, [None] * 4, [(0,), (0,), (1,), (1,)]),
        (2, [(0, 1), None], [(0, 1), (0, 1)]),
    ],
)
def test_cores_are_shared_out(cores, requests, shares):
    assert divide(range(cores), dict(enumerate(requests))) == dict(enumerate(shares))
