"""Telling a read such as `x[i, 0]` from the reads `x[i, k]` beside it, as in a norm that shifts each row."""

from collections.abc import Iterable

from ..language.expression import Load, variables


def is_fixed_in_row(load: Load, loads: Iterable[Load]) -> bool:
    """Whether `load` reads one fixed element of an input's row, while another of `loads` runs along that row.

    Such a read bypasses a copy of the row. A copy that is spread over threads could not serve it, since every
    thread needs the element that only one of them holds.
    """
    tensor = load.tensor
    if tensor.body is not None or tensor.constant or not load.forms or None in load.forms:
        return False
    return not variables(load.operands[-1]) and any(
        other.tensor is tensor and other.forms[:-1] == load.forms[:-1] and variables(other.operands[-1])
        for other in loads
    )
