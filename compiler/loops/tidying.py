"""The passes that every back end runs: removing unit loops, and bounding the size of unrolled code."""

from .. import limits
from ..stages.refusal import refuse
from ..stages.stage import LoopKind
from .program import Allocate, Body, For, If, Program, Statement, Store, buffers_used, transform


def remove_unit_loops(program: Program) -> Program:
    """A variable of extent 1 is already 0 in every form, so its loop does nothing."""

    def change(statement: Statement) -> Body:
        if isinstance(statement, For) and statement.variable.extent == 1 and not statement.attributes:
            return statement.body
        return (statement,)

    return program.map(lambda body: transform(body, change))


def check_unrolled_size(program: Program) -> Program:
    for statement in program.prepare + program.body:
        for nest in statement.body if isinstance(statement, Allocate) else (statement,):
            _unrolled_size((nest,))
    return program


def _unrolled_size(body: Body) -> int:
    total = 0
    for statement in body:
        match statement:
            case For(mark=LoopKind.TENSORIZED, stop=2 | 4):  # One dot product covers its iterations.
                total += _unrolled_size(statement.body)
            case For(mark=LoopKind.TENSORIZED, stop=8 | 16 | 32) if _reads_shared_memory(statement):
                total += _unrolled_size(statement.body)  # So does a GPU's mma.
            case For(mark=LoopKind.UNROLLED | LoopKind.TENSORIZED):
                size = (statement.stop - statement.start) * _unrolled_size(statement.body)
                if size > limits.UNROLLED_OPERATIONS:
                    refuse(
                        f"unrolling loop {statement.variable.name} would write out about {size} operations; "
                        f"the limit is {limits.UNROLLED_OPERATIONS}.",
                        "Split it, and unroll only the inner part.",
                    )
                total += size
            case For(mark=LoopKind.VECTORIZED):
                total += min(-(-statement.stop // 8), limits.UNROLLED_VECTORS) * _unrolled_size(
                    statement.body
                )
            case For() | Allocate():
                total += _unrolled_size(statement.body)
            case If():
                total += _unrolled_size(statement.body + statement.otherwise)
            case _:
                total += 1 + (len(statement.nodes) if isinstance(statement, Store) else 0)
    return total


def _reads_shared_memory(loop: For) -> bool:
    return any(buffer.scope == "shared" for buffer in buffers_used(loop.body))
