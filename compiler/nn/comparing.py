"""Comparing extents, where a shape depends on the outcome and so needs the same one in every call."""

from dataclasses import dataclass, field, replace

from ...runtime.errors import DefinitionError
from ..diagnostics import explain
from ..language.linear import Extent, Linear
from ..language.proofs import implies
from ..language.sizes import extent_form, sizes_in, value_at
from ..language.tensor import Tensor


class UndecidedError(DefinitionError):
    """A shape depends on a comparison whose outcome changes with a run-time size."""


@dataclass
class Comparer:
    """Decides comparisons by the ranges of the sizes, or else by an assumption that each call then checks.

    An outcome is assumed only if it alone leaves every size its whole range, from 1 up. So `x[-1:]` assumes
    that x is not empty, and `table[past : past + length]` that the sum fits, though the two capacities may
    add up to more. `x[:5]` assumes nothing, since either outcome would refuse sizes that were asked for.
    """

    #: Forms of sizes that were assumed to be at least 0.
    assumptions: list[Linear] = field(default_factory=list)

    def at_least(self, a: Extent, b: Extent) -> bool:
        form = extent_form(a - b)
        return self._choose(form, -form - 1, a, b)

    def smaller(self, a: Extent, b: Extent) -> Extent:
        form = extent_form(a - b)
        return b if self._choose(form, -form, a, b) else a

    def larger(self, a: Extent, b: Extent) -> Extent:
        return -self.smaller(-a, -b)

    def applied_to(self, stage: Tensor) -> Tensor:
        """The stage, with the assumptions among its requirements."""
        return replace(stage, requirements=(*stage.requirements, *self.assumptions))

    def _choose(self, first: Linear, second: Linear, a: Extent, b: Extent) -> bool:
        """Whether the first form is the one that is at least 0."""
        for form in (first, second):
            if implies(self.assumptions, form):
                return form is first
        harmless = [form for form in (first, second) if _leaves_ranges_whole(form)]
        if len(harmless) != 1:
            names = " and ".join(size.name for size in sizes_in(first))
            a, b = (-a, -b) if extent_form(a + b).high <= 0 else (a, b)
            cause = f"a shape depends on how {a} compares with {b}, which changes from call to call."
            raise UndecidedError(explain(cause, f"Narrow {names} with least= or most=, or fix it."))
        self.assumptions += harmless
        return harmless[0] is first


def _leaves_ranges_whole(form: Linear) -> bool:
    """Whether each size can reach both of its ends with `form >= 0`, if the others go to one of theirs."""
    sizes = sizes_in(form)
    lowest, highest = (
        {each.name: max(each.low, 1) for each in sizes},
        {each.name: each.high for each in sizes},
    )
    corners = [{each.name: each.low for each in sizes}, lowest, highest]
    return value_at(form, {}) >= 0 and all(
        any(value_at(form, corner | {each.name: ends[each.name]}) >= 0 for corner in corners)
        for each in sizes
        for ends in (lowest, highest)
    )
