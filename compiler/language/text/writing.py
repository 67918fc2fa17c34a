"""From a workload to the Python that defines it."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...naming import Names, identifier
from ..expression import Constant, Expression, Index, Load, NonNegative, Operation, nodes
from ..linear import Extent, Variable
from ..lookups import Literals, Lookup
from ..ordered.nodes import LAST, Ordered, Previous, Scan, Scatter, Sequential, Sort
from ..printing import ATOM
from ..promotion import as_expression
from ..reductions import Reduce, ReduceAxis
from ..sizes import extent_form, sizes_in
from ..tensor import Tensor
from ..workload import Workload
from . import spelling
from .spelling import Spelling, Spellings, call_text, literal, quoted
from .vocabulary import FUNCTIONS

_WIDTH = 110
# A part of an expression is given a name if its text is longer than this, or than the second if it is shared.
_LONGEST_PART, _LONGEST_REPEAT = 70, 24
_RESERVED = ("kf", "math", "abs", "workload")


def write_text(workload: Workload) -> str:
    return _Writer(workload).text()


class _Writer:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._lines: list[str] = []
        self._indices = {
            stage: list(map(Names(*_RESERVED).claim, (identifier(axis.name) for axis in stage.axes)))
            for stage in workload.tensors
        }
        # No index of any stage may hide another name.
        self._names = Names(*_RESERVED, *itertools.chain(*self._indices.values()))
        self.tensors = {tensor: self._names.claim(identifier(tensor.name)) for tensor in workload.tensors}
        self._sizes: dict[Variable, str] = {}
        self._tables: dict[Literals, str] = {}
        self._axes: dict[tuple[str, str, int], str] = {}
        self._temporaries: list[str] = []

    def text(self) -> str:
        workload = self._workload
        for size in workload.sizes:
            bounds = [f"most={size.most}", f"usual={size.usual}", *[f"least={size.least}"] * (size.least > 0)]
            (variable,) = sizes_in(size.form)
            self._sizes[variable] = self._names.claim(identifier(size.name))
            self._assign(self._sizes[variable], "size", quoted(size.name), *bounds)
        for tensor in workload.inputs:
            arguments = [self._shape(tensor), quoted(tensor.dtype), f"name={quoted(tensor.name)}"]
            self._assign(
                self.tensors[tensor], "placeholder", *arguments, *["constant=True"] * tensor.constant
            )
        for stage in workload.tensors[len(workload.inputs) :]:
            self._stage(stage)
        sides = [
            f"[{', '.join(map(self.tensors.__getitem__, side))}]"
            for side in (workload.inputs, workload.outputs)
        ]
        pairs = [f"{self.tensors[new]}: {self.tensors[old]}" for new, old in workload.updates.items()]
        updates = [f"updates={{{', '.join(pairs)}}}"] * bool(pairs)
        self._assign("workload", "Workload", *sides, f"name={quoted(workload.name)}", *updates)
        body = "\n".join(self._lines)
        return "import math\n\n" * ("math." in body) + f"import kernelfarm as kf\n\n{body}\n"

    def _assign(self, name: str, function: str, *arguments: str) -> None:
        line = f"{name} = {call_text(function, *arguments)}"
        if len(line) > _WIDTH:
            line = "\n".join([f"{name} = kf.{function}(", *(f"    {each}," for each in arguments), ")"])
        self._lines.append(line)

    def _extent(self, extent: Extent) -> str:
        return spelling.form_text(extent_form(extent), self._sizes)[0]

    def _shape(self, tensor: Tensor) -> str:
        return f"({', '.join(map(self._extent, tensor.shape))}{',' * (len(tensor.shape) == 1)})"

    def _stage(self, stage: Tensor) -> None:
        scope = self._sizes | dict(zip(stage.axes, self._indices[stage], strict=True))
        # A sort gives values of its axis, so where that starts matters.
        start = stage.body.position.constant if isinstance(stage.body, Sort) else 0
        repeats: Counter[tuple[str, str]] = Counter()
        for axis in stage.reduce_axes:
            extent = f"({start}, {self._extent(axis.extent + start)})" if start else self._extent(axis.extent)
            repeats[axis.name, extent] += 1
            if (key := (axis.name, extent, repeats[axis.name, extent])) not in self._axes:
                self._axes[key] = self._names.claim(identifier(axis.name))
                self._assign(self._axes[key], "reduce_axis", extent, f"name={quoted(axis.name)}")
            scope[axis] = self._axes[key]
        function = _Function(self, stage, scope, start)
        element, indices = function.element(), ", ".join(self._indices[stage])
        definition = f"lambda{' ' * bool(indices)}{indices}: {element}"
        if function.statements or len(definition) > _WIDTH - 5:
            definition = self._names.claim(f"{self.tensors[stage]}_at")
            body = [f"    {line}" for line in (*function.statements, f"return {element}")]
            self._lines += ["", "", f"def {definition}({indices}):", *body, "", ""]
        self._assign(
            self.tensors[stage], "compute", self._shape(stage), definition, f"name={quoted(stage.name)}"
        )

    def table(self, literals: Literals) -> str:
        if literals not in self._tables:
            self._tables[literals] = self._names.claim(identifier(literals.name))
            rows = [literal(spelling.shortest(each, literals.dtype)).text for each in literals.values]
            for extent in reversed(literals.shape):
                rows = [f"[{', '.join(rows[at : at + extent])}]" for at in range(0, len(rows), extent)]
            values = "\n    ".join(textwrap.wrap(rows[0], _WIDTH - 5, break_on_hyphens=False))
            self._assign(
                self._tables[literals],
                "table",
                values,
                quoted(literals.dtype),
                f"name={quoted(literals.name)}",
            )
        return self._tables[literals]

    def temporary(self, number: int) -> str:
        """Every function uses the same few names."""
        if number == len(self._temporaries):
            self._temporaries.append(self._names.claim(f"t{number}"))
        return self._temporaries[number]


class _Function:
    """The function that gives a stage's element."""

    def __init__(self, writer: _Writer, stage: Tensor, scope: dict[Variable, str], start: int) -> None:
        self._writer, self._stage, self._scope = writer, stage, scope
        #: In a form, a reduction's variable counts from 0, wherever its axis starts.
        self._in_forms = scope | {
            axis: f"({scope[axis]} {'-+'[start < 0]} {abs(start)})" for axis in stage.reduce_axes if start
        }
        self._spellings: dict[int, Spellings] = {}
        self.statements: list[str] = []

    def element(self) -> str:
        stage, body = self._stage, self._stage.body
        assert body is not None
        order = nodes(*stage.expressions)
        uses = Counter(id(operand) for node in order for operand in node.operands)
        # The checker knows that a node equals itself only if it is one object.
        twins = {id(node.operands[0]) for node in order if _compares_with_itself(node)}
        for node in (each for each in order if not isinstance(each, Ordered)):
            spellings = self._spelled(node)
            longest = 0 if id(node) in twins else _LONGEST_REPEAT if uses[id(node)] > 1 else _LONGEST_PART
            if node.operands and node is not body and len(spellings[0].text) > longest:
                name = self._writer.temporary(len(self.statements))
                self.statements.append(f"{name} = {spellings[0].text}")
                spellings = spelling.renamed(spellings, name)
            self._spellings[id(node)] = spellings
        if isinstance(body, Sequential | Previous | Sort):
            return self._ordered(body)
        return self._reduction() if stage.reduction else self._whole(body)

    def _spelled(self, node: Expression) -> Spellings:
        operands = [self._spellings[id(operand)] for operand in node.operands]
        match node:
            case Constant() | Index() | NonNegative():
                return spelling.spell_leaf(node, self._in_forms)
            case Load():
                return [_subscript(self._writer.tensors[node.tensor], node, [each[0] for each in operands])]
            case Lookup():
                # At numbers alone, a table would give a constant.
                is_fixed = all(isinstance(each[0].value, int) for each in operands)
                return [
                    _subscript(
                        self._writer.table(node.literals), node, [each[-is_fixed] for each in operands]
                    )
                ]
        assert isinstance(node, Operation)
        return spelling.spell_operation(node, operands)

    def _whole(self, node: Expression) -> str:
        """A node that stands by itself, where a Python number would get its default dtype."""
        spellings = self._spellings[id(node)]
        is_number = isinstance(node, Constant | Index) and not isinstance(spellings[0].value, Expression)
        is_default = isinstance(node, Constant) and as_expression(spellings[0].value).dtype is node.dtype
        return spellings[-1 if is_number and not is_default else 0].text

    def _reduction(self) -> str:
        stage, body, reduction = self._stage, self._stage.body, self._stage.reduction
        assert body is not None and reduction is not None
        names = [self._scope[axis] for axis in reduction.axes]
        over = f"axis={names[0] if len(names) == 1 else '[' + ', '.join(names) + ']'}"
        axes = [ReduceAxis(axis.form, variable=axis) for axis in reduction.axes]
        parts = [body.value if isinstance(body, Scatter) else body, *stage.expressions[1:]]
        operands = [self._spellings[id(part)] for part in parts]
        kind = "max" if reduction.kind == LAST else reduction.kind

        def way(**options: Any) -> Callable[..., Spelling]:
            def reduced(term: Spelling, init: Spelling | None = None) -> Spelling:
                value = FUNCTIONS[kind](term.value, axes, init=init and init.value, **options)
                extras = [f"init={init.text}"] if init else []
                extras += [f"{name}={quoted(each)}" for name, each in options.items()]
                return Spelling(", ".join([term.text, over, *extras]), ATOM, value)

            return reduced

        def gives_parts(chosen: Spelling) -> bool:
            made: Reduce = chosen.value
            return made.kind == kind and spelling.are_same(made.parts, parts, operands)

        ways = [way(), *[way(dtype=stage.dtype)] * (not isinstance(body, Scatter))]
        arguments = spelling.first_that(gives_parts, ways, operands).text
        if not isinstance(body, Scatter):
            return call_text(kind, arguments)
        place = ", ".join(self._spellings[id(each)][0].text for each in body.place)
        combine = [] if reduction.kind == LAST else [f"combine={quoted(kind)}"]
        return call_text("scatter", arguments, f"at=[{place}]", *combine)

    def _ordered(self, body: Ordered) -> str:
        return call_text(body.function, self._whole(body.value), *self._ordered_arguments(body))

    def _ordered_arguments(self, body: Ordered) -> Iterator[str]:
        if isinstance(body, Sequential):
            yield self._scope[self._stage.axes[body.dimension(self._stage.axes)]]
            yield from ["reverse=True"] * body.is_reversed
        if isinstance(body, Scan):
            yield from [f"combine={quoted(body.reduction.kind)}"] * (body.reduction.kind != "sum")
            yield from ["exclusive=True"] * body.is_exclusive
        if isinstance(body, Sort):
            yield self._scope[self._stage.reduce_axes[0]]
            yield f"rank={self._spellings[id(body.operands[1])][0].text}"
            yield from ["descending=True"] * body.is_descending


def _compares_with_itself(node: Expression) -> bool:
    return isinstance(node, Operation) and node.name == "equal" and node.operands[0] is node.operands[1]


def _subscript(name: str, node: Expression, indices: Sequence[Spelling]) -> Spelling:
    # To what is made from it, one element of a dtype is like any other, so the node can stand for its copy.
    return Spelling(f"{name}[{', '.join(index.text for index in indices) or '()'}]", ATOM, node)
