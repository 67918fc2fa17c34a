"""A schedule as a tree of loops, and as a Graphviz graph."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..analysis.bounds import Placement, infer_bounds
from ..language.expression import Expression, Load, rewrite
from ..language.sizes import is_sized
from ..language.workload import Workload
from ..stages.joint import Joint
from ..stages.layout import Layout
from ..stages.stage import Loop, RangeSchedule, Split, Stage, Stages, prefetch_text


def ranges(workload: Workload, kept: Sequence[RangeSchedule], general: Stages) -> str:
    """The tree of each schedule that is kept for a range of sizes, and then that of the general one."""
    if not kept:
        return tree(workload, general)
    headings = [
        " and ".join(
            f"{least} <= {size.name} <= {most}"
            for size, (least, most) in zip(workload.sizes, each.bounds, strict=True)
        )
        for each in kept
    ]
    lines = [f"{'elif' if number else 'if'} {text}:" for number, text in enumerate(headings)]
    trees = (tree(workload, stages) for stages in (*(each.stages for each in kept), general))
    return "\n".join(
        f"{line}\n{textwrap.indent(text, '    ')}"
        for line, text in zip([*lines, "else:"], trees, strict=True)
    )


def tree(workload: Workload, stages: Stages) -> str:
    """Extents come from the same bounds inference that lowering uses, so they are the ones that will run."""
    placements = infer_bounds(workload, stages)
    attached: dict[object, list[Placement]] = {}
    for placement in placements.values():
        attached.setdefault(placement.stage.location, []).append(placement)

    def by_stage_name(node: Expression) -> Expression:
        # Two tensors may share a name, which their stages never do.
        if isinstance(node, Load) and (name := stages[node.tensor].name) != node.tensor.name:
            return replace(node, tensor=replace(node.tensor, name=name))
        return node

    def shown(expression: Expression | None) -> Expression | None:
        return None if expression is None else rewrite(expression, by_stage_name)

    def lines(placement: Placement, indent: str) -> Iterator[str]:
        stage = placement.stage
        size = f"{stage.tensor.dtype}{list(placement.region)}"
        yield f"{indent}compute {stage.name}: {size}{_stage_notes(placement)}"
        for position, loop in enumerate(stage.loops, start=1):
            indent += "    "
            variable, mark = placement.variables[loop], stage.mark(loop)
            notes = ["ordered"] if loop in stage.ordered_loops else ["reduction"] * loop.is_reduction
            notes += ["accumulates here"] * bool(
                stage.op.reduction
                and not stage.op.is_ordered
                and position == stage.tile_start < len(stage.loops)
            )
            notes += [
                prefetch_text(stages[each.tensor].name, each.distance)
                for each in stage.prefetches
                if each.loop is loop
            ]
            notes += _attribute_notes(stage.loop_attributes.get(loop, {}))
            extent = f"{mark.word}({variable.extent})"
            yield f"{indent}for {variable.name} in {extent}:{_comment(notes)}"
            for inner in attached.get(loop, ()):
                yield from lines(inner, indent + "    ")
        over = [placement.variables[loop] for loop in stage.loops if loop.is_reduction]
        body, init = shown(placement.body), shown(placement.init)
        yield f"{indent}    {_assignment(stage, placement.element, body, over, init)}"

    inputs = [
        f"input {tensor.name}: {tensor.dtype}{list(tensor.shape)}"
        + _comment(["constant"] * tensor.constant + _attribute_notes(stages[tensor].attributes))
        for tensor in workload.inputs
    ]
    inlined = [
        f"inline {_assignment(stage, stage.op.axes, shown(stage.op.body))}"
        for stage in stages.values()
        if stage.location == "inlined"
    ]
    return "\n".join(inputs + inlined + [line for root in attached["root"] for line in lines(root, "")])


def _assignment(
    stage: Stage, element: Sequence[object], value: object, over: Sequence[object] = (), init: object = None
) -> str:
    if isinstance(value, Joint):
        index, terms = (", ".join(map(str, each)) for each in ([*element[:-1], ":"], value.values))
        return f"{stage.name}[{index}] = {value.name}({terms}, axis={over})"
    if stage.op.reduction:
        value = f"{stage.op.reduction.kind}({value}, axis={over}{'' if init is None else f', init={init}'})"
    return f"{stage.name}{list(element) or '[()]'} = {value}"


def _stage_notes(placement: Placement) -> str:
    stage, notes = placement.stage, []
    if stage.layout != Layout():
        notes.append(f"stored as {list(stage.layout.shape(placement.region))}")
    if is_sized(*(axis.extent for axis in stage.op.axes + stage.op.reduce_axes)):
        bounds = (
            f"{axis.name} < {axis.extent}"
            for axis in stage.op.axes + stage.op.reduce_axes
            if is_sized(axis.extent)
        )
        notes.append(f"while {' and '.join(bounds)}")
    notes += ["shared"] * (stage.scope == "shared")
    if stage.cooperative:
        notes.append(f"by all threads, {stage.cooperative} at a time")
    if stage.buffers > 1:
        notes.append(f"{stage.buffers} buffers")
    if placement.prepared:
        notes.append("prepared once")
    return _comment(notes + _attribute_notes(stage.attributes))


def _attribute_notes(attributes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value!r}" for key, value in attributes.items()]


def _comment(notes: list[str]) -> str:
    return f"  # {', '.join(notes)}" if notes else ""


def dot(stages: Stages) -> str:
    """Bold arrows carry data, thin ones derive loops, and dashed ones attach a stage to a loop."""
    numbers: dict[object, int] = {}

    def node(subject: object) -> str:
        return f"n{numbers.setdefault(subject, len(numbers))}"

    def label(*rows: str) -> str:
        # JSON escapes quotes, backslashes and line breaks just as Graphviz expects them.
        return json.dumps("\n".join(rows), ensure_ascii=False)

    lines, edges = ["digraph schedule {", '  node [shape=box, fontname="Helvetica"];'], []
    for tensor, stage in stages.items():
        title = label(
            stage.name, f"{tensor.dtype}{list(tensor.shape)}", *["inlined"] * (stage.location == "inlined")
        )
        lines += [f"  subgraph cluster_{node(tensor)} {{", f"    {node(tensor)} [label={title}, style=bold];"]
        derived = [loop for each in stage.relations for loop in (each.whole, each.outer, each.inner)]
        for loop in dict.fromkeys((*stage.roots, *derived)):
            if loop in stage.loops:
                text = label(
                    f"{stage.loops.index(loop) + 1}. {loop.name}", f"{stage.mark(loop)}({loop.extent})"
                )
                lines.append(f"    {node(loop)} [label={text}, shape=ellipse, style=filled];")
            else:
                lines.append(f"    {node(loop)} [label={label(loop.name)}, shape=ellipse];")
        lines.append("  }")
        edges += [f"{node(tensor)} -> {node(loop)} [arrowhead=none]" for loop in stage.roots]
        for relation in stage.relations:
            for part in (relation.outer, relation.inner):
                if isinstance(relation, Split):
                    edges.append(f'{node(relation.whole)} -> {node(part)} [label="split {relation.factor}"]')
                else:
                    edges.append(f'{node(part)} -> {node(relation.whole)} [label="fuse"]')
        edges += [f"{node(source)} -> {node(tensor)} [style=bold]" for source in stage.op.sources]
        if isinstance(stage.location, Loop):
            edges.append(f'{node(tensor)} -> {node(stage.location)} [style=dashed, label="computed at"]')
    return "\n".join([*lines, *(f"  {edge};" for edge in edges), "}"])
