"""How much of a workload's outputs its cases really check."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...compiler.language.workload import Workload
from ...compiler.reference.arithmetic import Array
from ...rpc.case import Case, tolerances_of
from ...runtime.dtypes import DType
from .intervals import smallest
from .sizes import refusing_without_memory

# An element whose tolerance reaches this fraction of its size is unchecked.
_BLIND = 0.5
# If no element of an output shows an error of this fraction of its value, the user is told.
_NOTICED = 0.05
_SAMPLE = 4096


def is_loose(cases: Sequence[Case], fraction: float) -> bool:
    """Whether, in every case, most elements of some output may be off by `fraction` of their size."""

    def is_tight(case: Case, position: int) -> bool:
        expected, tolerance = map(_sample, _output(case, position))
        sizes = _magnitudes(expected)
        return bool(not sizes.any() or 2 * np.sum(tolerance < fraction * sizes) > np.count_nonzero(sizes))

    def is_informative(case: Case, position: int) -> bool:
        return case is cases[0] or bool(_magnitudes(_sample(case.expected[position])).any())

    return not all(
        any(is_tight(case, position) and is_informative(case, position) for case in cases)
        for position in range(len(cases[0].expected))
    )


def unchecked(workload: Workload, cases: Sequence[Case]) -> str | None:
    """What the cases leave unchecked, in a clause for each output, or None if they check everything."""
    with refusing_without_memory(workload):
        return "; ".join(_gaps(workload, [case for case in cases if case.sizes == cases[0].sizes])) or None


def unchecked_elements(cases: Sequence[Case], position: int) -> Array:
    """The flat positions of the elements of an output that no case checks."""
    expected, tolerance = _output(cases[0], position)
    dtype = DType(expected.dtype.name)
    # An element that happens to lie near zero is judged by the size of a typical one.
    sizes = _magnitudes(_sample(expected))
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
    suspects = np.flatnonzero(
        tolerance >= max(_BLIND * typical, 2 * smallest(dtype) if dtype.is_float else 0.5)
    )
    for case in cases:
        expected, tolerance = _output(case, position)
        suspects = suspects[tolerance[suspects] >= _BLIND * _magnitudes(expected[suspects])]
    return suspects


def _gaps(workload: Workload, cases: Sequence[Case]) -> Iterator[str]:
    for position, output in enumerate(workload.outputs):
        outputs = [_output(case, position) for case in cases]
        total = outputs[0][0].size
        if count := len(unchecked_elements(cases, position)):
            yield f"rounding could hide any error in {count:,} of the {total:,} elements of {output.name}"
        if count == total or any(
            _shows_errors(*map(_sample, pair)) or _shows_errors(*pair) for pair in outputs
        ):
            continue
        if not any(_magnitudes(expected).any() for expected, _ in outputs):
            yield f"{output.name} has only zeros, infinities or NaN on the test inputs"
        else:
            yield f"rounding could hide an error of {_NOTICED:.0%} in all of {output.name}"


def _shows_errors(expected: Array, tolerance: Array) -> bool:
    return bool(np.any(tolerance < _NOTICED * _magnitudes(expected)))


def _output(case: Case, position: int) -> tuple[Array, Array]:
    """An output's expected values and their tolerances, both flat."""
    expected, tolerance = case.expected[position].reshape(-1), tolerances_of(case)[position].absolute
    return expected, np.broadcast_to(np.reshape(tolerance, -1), expected.shape)


def _sample(flat: Array) -> Array:
    return flat if flat.size <= _SAMPLE else flat[np.random.default_rng(0).integers(0, flat.size, _SAMPLE)]


def _magnitudes(values: Array) -> Array:
    """Infinity and NaN count as zero: a kernel that is wrong by a factor gives them too."""
    return np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0.0)
