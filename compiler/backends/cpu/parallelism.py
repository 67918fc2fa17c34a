"""The pass that leaves one level of parallel loops, which is all that the thread pool runs."""

from dataclasses import replace

from ...loops.program import Body, For, Program, Statement, map_bodies, transform
from ...stages.stage import LoopKind


def serialise_nested_parallelism(program: Program) -> Program:
    """The outermost parallel loop already occupies the threads."""

    def serial(statement: Statement) -> Body:
        if isinstance(statement, For) and statement.mark is LoopKind.PARALLEL:
            return (replace(statement, mark=LoopKind.SERIAL),)
        return (statement,)

    def visit(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            parallel = isinstance(statement, For) and statement.mark is LoopKind.PARALLEL
            result += map_bodies(statement, (lambda inner: transform(inner, serial)) if parallel else visit)
        return tuple(result)

    return program.map(visit)
