"""A test case for a kernel. The tuner makes it, the client sends it, and the device checks against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..runtime.errors import ArgumentError
from ..runtime.module.arguments import Array
from .compare import Tolerance, compare
from .measurement import DeviceFailure, Failure


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs, and the outputs that they must give."""

    inputs: Sequence[Array]
    expected: Sequence[Array]
    # For each output, how far its elements may be off. A number or an array is an absolute tolerance, and
    # infinity allows anything. With no tolerances, the outputs must be exact.
    tolerances: Sequence[Array | float | Tolerance] = ()
    output_names: Sequence[str] = ()
    # The value of each of the kernel's run-time sizes, in the kernel's order.
    sizes: Mapping[str, int] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"sizes": {}} | state)  # A pickle from release 0.1 has none.

    def check(self, outputs: Array | Sequence[Array]) -> Failure | None:
        """What is wrong with a kernel's output, or its several outputs, if anything is."""
        given = outputs if isinstance(outputs, tuple | list) else (outputs,)
        arrays = [np.ascontiguousarray(output).reshape(np.shape(output)) for output in given]
        if (kinds := _kinds(arrays)) != _kinds(self.expected):
            raise ArgumentError(f"the outputs must be {_kinds(self.expected)}, not {kinds}.")
        wrong = first_mismatch(self, arrays)
        return Failure(str(wrong.cause), wrong.message) if wrong else None


def tolerances_of(case: Case) -> list[Tolerance]:
    """One Tolerance for each output, however the case spells them."""
    given = case.tolerances or [0.0] * len(case.expected)
    if len(given) != len(case.expected):
        raise ArgumentError(f"a case has {len(case.expected)} outputs but {len(given)} tolerances")
    return [each if isinstance(each, Tolerance) else Tolerance(absolute=each) for each in given]


def first_mismatch(case: Case, outputs: Sequence[Array]) -> DeviceFailure | None:
    """Compare outputs that are known to be dense, and to have the expected shapes and dtypes."""
    names = case.output_names or [f"output{position}" for position in range(len(outputs))]
    for parts in zip(names, outputs, case.expected, tolerances_of(case), strict=True):
        if failure := compare(*parts):
            return failure
    return None


def _kinds(arrays: Sequence[Array]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
