"""What the text form may call, and the operators that it may use. The writer and the reader share these."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from ....runtime.dtypes import DType
from ....runtime.errors import DefinitionError
from ...diagnostics import explain
from .. import functions, reductions
from ..expression import Expression, Index, NonNegative, Operand, Operation
from ..operations import OPERATIONS, as_form
from ..ordered import functions as ordered
from ..promotion import as_dtype, as_expression
from ..sizes import size
from ..tables import table


def verbatim(name: str, dtype: Any, *given: Operand) -> Expression:
    """One operation exactly as given: not folded, widened or merged into an index.

    `to_text` writes this where no other call would give the same node, as after a model's stages were fused.
    The name "index" makes a number an index of that dtype, and "holds" tests that an index is at least 0.
    """
    operands, wanted = tuple(map(as_expression, given)), as_dtype(dtype)
    dtypes = [operand.dtype for operand in operands]
    is_typed = not any(getattr(operand, "weak", False) for operand in operands)
    if name in ("index", "holds") and len(operands) == 1 and (form := as_form(operands[0])) is not None:
        if name == "holds" and wanted is DType.BOOL:
            return NonNegative(form)
        if name == "index" and wanted in (DType.INT32, DType.INT64) and wanted.bits >= dtypes[0].bits:
            return Index(form, wanted)
    elif is_typed and _is_well_typed(name, dtypes, wanted):
        return Operation(name, operands, wanted)
    raise DefinitionError(
        explain(f"there is no operation {name!r:.40} from {', '.join(dtypes)} to {wanted}.")
    )


def _is_well_typed(name: str, dtypes: list[DType], result: DType) -> bool:
    if name == "select":
        return dtypes == [DType.BOOL, result, result]
    if name == "cast":
        return len(dtypes) == 1 and dtypes[0] is not result
    if name == "reinterpret":
        return len(dtypes) == 1 and dtypes[0].bits == result.bits and DType.BOOL not in (*dtypes, result)
    if not isinstance(name, str) or (rule := OPERATIONS.get(name)) is None or not dtypes:
        return False
    expected = [dtypes[0], DType.INT32] if name == "ldexp" else dtypes[:1] * rule.arity
    return (
        dtypes == expected
        and dtypes[0] in rule.accepts
        and result is (DType.BOOL if rule.returns_bool else dtypes[0])
    )


#: By their names after `kf.`
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: function
        for name, function in vars(functions).items()
        if inspect.isfunction(function) and function.__module__ == functions.__name__ and name[0] != "_"
    },
    **{
        name: getattr(reductions, name) for name in (*reductions.COMBINERS, "argmin", "argmax", "reduce_axis")
    },
    **{name: getattr(ordered, name) for name in ("scan", "previous", "recur", "scatter", "argsort")},
    "size": size,
    "table": table,
    "experimental.verbatim": verbatim,
}

#: Python's function for each operator's symbol.
BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
UNARY: dict[str, Callable[[Any], Any]] = {"-": operator.neg, "+": operator.pos, "~": operator.invert}
