"""The end of an exported `run` function: it checks the sizes, works out the pitches, and calls the kernel.

A program in C gives each size as an int64_t, after the outputs. Its tensors are dense, except that one which
grows in place has room for its capacity in that dimension, so that nothing in it ever moves.
"""

from ..cpu.formula_ir import FormulaWriter
from ..module.formulas import Formula
from ..module.manifest import Kernel, Parameter
from .names import c_comment, c_name, c_names

#: What `run` returns for sizes that it cannot take, and for an update that is not in place.
BAD_SIZES, NOT_IN_PLACE = 10, 11


def size_parameters(kernel: Kernel) -> str:
    """In LLVM IR, the parameters of `run` that follow the tensors."""
    return "".join(f", i64 %size{position}" for position in range(len(kernel.sizes)))


def checked_call(kernel: Kernel, symbol: str) -> str:
    """The last lines of `run`, which has %instance, %arguments, and a %tensor for each position."""
    if not (kernel.sizes or kernel.updates):
        return f'%status = call i32 @"{symbol}"(ptr %arguments, ptr null, ptr %instance)\n  ret i32 %status'
    parameters = (*kernel.inputs, *kernel.outputs)
    pitches = [
        _stored_extents(kernel, position)[each]
        for position, own in enumerate(parameters)
        for each in own.pitched
    ]
    lines = [f"%shapes = alloca i64, i32 {len(kernel.sizes) + len(pitches)}"]

    def require(test: str, fault: int) -> None:
        label = f"check{len(lines)}"
        lines.append(f"%{label}.holds = icmp {test}")
        lines.append(f"br i1 %{label}.holds, label %{label}, label %fault{fault}\n{label}:")

    def keep(position: int, value: str) -> None:
        lines.append(f"%shape{position} = getelementptr i64, ptr %shapes, i32 {position}")
        lines.append(f"store i64 {value}, ptr %shape{position}")

    for position, size in enumerate(kernel.sizes):
        require(f"sge i64 %size{position}, {size.least}", BAD_SIZES)
        require(f"sle i64 %size{position}, {size.most}", BAD_SIZES)
        keep(position, f"%size{position}")
    writer = FormulaWriter("%shapes")
    needs, extents = (
        [writer.value(each.formula) for each in kernel.requirements],
        list(map(writer.value, pitches)),
    )
    lines += writer.lines
    for need in needs:
        require(f"sge i64 {need}, 0", BAD_SIZES)
    for position, extent in enumerate(extents, len(kernel.sizes)):
        lines.append(f"%pitch{position} = call i64 @llvm.smax.i64(i64 {extent}, i64 0)")
        keep(position, f"%pitch{position}")
    for new, old in kernel.updates:
        require(f"eq ptr %tensor{len(kernel.inputs) + new}, %tensor{old}", NOT_IN_PLACE)
    lines += [
        f'%status = call i32 @"{symbol}"(ptr %arguments, ptr %shapes, ptr %instance)',
        "ret i32 %status",
    ]
    return "\n  ".join(lines) + "".join(
        f"\nfault{each}:\n  ret i32 {each}" for each in (BAD_SIZES, NOT_IN_PLACE)
    )


def size_declarations(kernel: Kernel) -> str:
    """In the header, the parameters of `run` that follow the tensors."""
    return "".join(
        f",\n    int64_t /* {c_name(each.name)}: {each.least} to {each.most} */" for each in kernel.sizes
    )


def size_defines(prefix: str, kernel: Kernel) -> str:
    names = c_names([size.name for size in kernel.sizes])
    return "".join(
        f"#define {prefix}_{name}_most {size.most}\n" for name, size in zip(names, kernel.sizes, strict=True)
    )


def shape_comment(kernel: Kernel, position: int) -> str:
    """How the tensor at a position must lie in memory."""
    parameters = (*kernel.inputs, *kernel.outputs)
    names, own = [c_name(size.name) for size in kernel.sizes], parameters[position]
    shape, stored = (
        f"[{', '.join(each.text(names) for each in extents)}]"
        for extents in (_extents(own), _stored_extents(kernel, position))
    )
    return f"{own.dtype}{shape}" + f", the start of an array of {stored}" * (stored != shape)


def faults(kernel: Kernel) -> list[tuple[int, str]]:
    """What the checks may return, each with its meaning as the text of a comment."""
    needs = "".join(f", or not {c_comment(each.text)}" for each in kernel.requirements)
    pairs = ", or ".join(
        f"{c_name(kernel.outputs[new].name)} is not at {c_name(kernel.inputs[old].name)}"
        for new, old in kernel.updates
    )
    return [(BAD_SIZES, f"a size is outside its range{needs}")] * bool(kernel.sizes) + [
        (NOT_IN_PLACE, f"an output that updates an input must have its address, but {pairs}")
    ] * bool(kernel.updates)


def _extents(parameter: Parameter) -> tuple[Formula, ...]:
    return parameter.extents or tuple(Formula("number", extent) for extent in parameter.shape)


def _stored_extents(kernel: Kernel, position: int) -> tuple[Formula, ...]:
    for new, old in kernel.updates:
        if position in (old, len(kernel.inputs) + new):
            output = kernel.outputs[new]
            triples = zip(_extents(output), _extents(kernel.inputs[old]), output.shape, strict=True)
            return tuple(
                after if after == before else Formula("number", most) for after, before, most in triples
            )
    return _extents((*kernel.inputs, *kernel.outputs)[position])
