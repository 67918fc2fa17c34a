"""Where neighbouring iterations of a reader need the same elements of its producer: a stencil's halo."""

from collections.abc import Sequence

from ..language.linear import Division, Variable
from .dataflow import Use


def overlapping_axes(uses: Sequence[Use], dimension: int) -> frozenset[Variable]:
    """The readers' axes along which successive steps read overlapping ranges of one dimension of a tensor.

    A producer that is computed at a loop along such an axis computes the overlap again in each iteration.
    `x[i + r]` and `x[i] + x[i + 1]` overlap along i, and `x[2 * i] + x[2 * i + 1]` does not.
    """
    indices = [(use.reader, index) for use in uses if (index := use.forms[dimension]) is not None]
    offsets = [index.constant for _, index in indices]
    found: set[Variable] = set()
    first_reads = dict(reversed(indices))
    for reader, index in indices:
        if index.terms != first_reads[reader].terms:
            # Reads that move differently, such as x[i] and x[n - i], have the whole axis as their hull.
            found |= index.variables | first_reads[reader].variables
        for atom, step in index.terms.items():
            finer = sum(
                abs(other_step) * (other.high - other.low)
                for other, other_step in index.terms.items()
                if other is not atom and abs(other_step) <= abs(step)
            )
            if isinstance(atom, Division) or finer + max(offsets) - min(offsets) >= abs(step):
                found |= atom.variables
    return frozenset(found)
