"""Kernels to ship: an object file or a shared library with a C header, needing only the C library."""

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..cores import MAX_THREADS
from ..dtypes import DType
from ..errors import ArgumentError
from ..files import write_atomically
from ..llvm import compile_together
from ..module.file import Contents
from ..module.manifest import ALIGNMENT, Kernel, Parameter
from ..targets.target import Target
from . import calling, models
from .linking import link_shared
from .names import c_name, c_names

_FIRST_LINE = "/* Written by kernelfarm. Changes will be lost when the kernel is built again.\n"
_ONLINE_PROCESSORS = {"linux": 84, "macos": 58}  # _SC_NPROCESSORS_ONLN
# C has no portable 16-bit floats, so those travel as their bits.
_C_TYPES = {dtype: f"{dtype}_t" for dtype in DType if dtype.is_integer}
_C_TYPES |= {DType.BOOL: "uint8_t", DType.FLOAT16: "uint16_t", DType.BFLOAT16: "uint16_t"}
_C_TYPES |= {DType.FLOAT32: "float", DType.FLOAT64: "double"}


@dataclass(frozen=True)
class _Entry:
    """A kernel, and the prefix of its C functions."""

    prefix: str
    kernel: Kernel

    @property
    def tensors(self) -> list[tuple[int, Parameter]]:
        return list(enumerate((*self.kernel.inputs, *self.kernel.outputs)))

    @property
    def constants(self) -> list[tuple[int, Parameter]]:
        return [(position, each) for position, each in self.tensors if each.constant]

    @property
    def variables(self) -> list[tuple[int, Parameter]]:
        return [(position, each) for position, each in self.tensors if not each.constant]


def export(path: Path, contents: Contents, pool_ir: str, imports: Iterable[str]) -> None:
    """Write `path`, which ends in .o or .so, and a header beside it.

    `pool_ir` defines kf_parallel_for. It and the kernels may call `imports`.
    """
    target, kernels, ir = contents.target, contents.kernels, contents.require_ir()
    weights = models.shippable_weights(contents)
    header_path = path.with_suffix(".h")
    shared = path.suffix.lower() == ".so"
    if shared and target.system != "linux":
        raise ArgumentError(f"cannot link {path} for a Mac. Write a .o file, and link it there with cc.")
    if header_path.is_file() and not header_path.read_text(errors="replace").lstrip("\ufeff").startswith(
        _FIRST_LINE
    ):
        raise ArgumentError(f"{header_path} exists, and kernelfarm did not write it. Choose another name.")
    stem = "kf_" + c_name(path.stem.removeprefix("lib") if shared else path.stem)
    entries = [_Entry(stem if len(kernels) == 1 else f"{stem}_{c_name(each.name)}", each) for each in kernels]
    if len({entry.prefix for entry in entries}) < len(entries):
        raise ArgumentError(
            f"the kernels {[each.name for each in kernels]} do not have different names in C."
        )
    header = _header(stem, entries, target)
    # A program may hold kernels for several processors and choose as it starts. The linker keeps one pool of
    # each name, so one that was compiled for a newer processor must not stand in for an older one's.
    pool = f"kf_pool_{zlib.crc32(target.identity.encode()):08x}"
    additions = (pool_ir, _entry_points(entries, target))
    code = compile_together(
        [ir, *(re.sub(r"@kf_parallel_for\b", f"@{pool}", each) for each in additions)],
        target,
        imports=[*imports, "posix_memalign", "free", "sysconf"],
        exports={pool}
        | {f"{each.prefix}_{verb}" for each in entries for verb in ("create", "create_in", "run", "destroy")},
    )
    if shared:
        # The pool's threads outlive any use of the library, so dlclose must leave it in place.
        options = ["-z", "nodelete", "-soname", path.name]
        code = link_shared(code, target, needs=["libm.so.6", "libpthread.so.0", "libc.so.6"], options=options)
    write_atomically(path, models.with_weights(code, weights) if weights else code)
    write_atomically(header_path, header.encode())


def _header(stem: str, entries: Sequence[_Entry], target: Target) -> str:
    return f"""{_FIRST_LINE} *
 * Target: {target.identity}
 *
 * Tensors are dense and row-major, and run fastest when aligned to {ALIGNMENT} bytes.
 * An output must not overlap another tensor. A bool is 0 or 1; 16-bit floats are passed as their bits.
 * An instance serves one call at a time: make one for each thread that calls. */
#ifndef {stem}_h
#define {stem}_h

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif
{"".join(map(_declarations, entries))}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _declarations(entry: _Entry) -> str:
    prefix, kernel = entry.prefix, entry.kernel

    def parameters(tensors: Sequence[tuple[int, Parameter]]) -> str:
        # Names go in comments, where they cannot collide with a keyword or a macro.
        return "".join(
            f",\n    {'const ' if position < len(kernel.inputs) else ''}{_C_TYPES[each.dtype]} *"
            f" /* {c_name(each.name)}: {calling.shape_comment(kernel, position)} */"
            for position, each in tensors
        )

    default = f"{kernel.threads}, which it was tuned for" if kernel.threads else "one for each core"
    notes = f"Threads of 0 means {default}."
    if entry.constants:
        notes += "\n * It packs the constant tensors, which must stay as they are until it is destroyed."
    names = c_names([each.name for _, each in entry.tensors])
    defines = "".join(
        f"#define {prefix}_{name}_elements {each.bytes // each.dtype.bytes}\n"
        for name, (_, each) in zip(names, entry.tensors, strict=True)
    )
    defines += calling.size_defines(prefix, kernel)
    if kernel.plan:
        notes += f" It uses at most {kernel.plan.threads}."
    return f"""
{defines}
typedef struct {prefix} {prefix};

/* A new instance, or NULL if there is no memory. {notes} */
{prefix} *{prefix}_create(
    int /* threads */{parameters(entry.constants)});
{models.pool_declarations(prefix, kernel.plan) if kernel.plan else ""}
/* {models.results(kernel)} */
int {prefix}_run(
    {prefix} *{parameters(entry.variables)}{calling.size_declarations(kernel)});

void {prefix}_destroy({prefix} *);
"""


def _entry_points(entries: Sequence[_Entry], target: Target) -> str:
    word = f"i{8 * target.pointer_bytes}"
    return f"""
%context = type {{ ptr, ptr, i64, ptr }}
declare void @kf_parallel_for(ptr, ptr, ptr, i64)
declare i32 @posix_memalign(ptr, {word}, {word})
declare void @free(ptr)
declare i32 @sysconf(i32)   ; It returns a long, and the low half is enough.

; Null if there is no memory, or if the size does not fit in a size_t.
define internal ptr @allocate(i64 %bytes) nounwind {{
  %block.at = alloca ptr
  %capped = call i64 @llvm.umin.i64(i64 %bytes, i64 {2 ** (8 * target.pointer_bytes - 1) - 1})
  %as.pointer = inttoptr i64 %capped to ptr
  %size = ptrtoint ptr %as.pointer to {word}
  %error = call i32 @posix_memalign(ptr %block.at, {word} {ALIGNMENT}, {word} %size)
  %block = load ptr, ptr %block.at
  %failed = icmp ne i32 %error, 0
  %result = select i1 %failed, ptr null, ptr %block
  ret ptr %result
}}
""" + "".join(
        models.functions(each.prefix, each.kernel, _ONLINE_PROCESSORS[target.system])
        if each.kernel.plan
        else _functions(each, target)
        for each in entries
    )


def _functions(entry: _Entry, target: Target) -> str:
    """An instance is one block: the context, the argument list, the prepared constants, the workspace."""
    prefix, kernel = entry.prefix, entry.kernel
    prepared_offset = _round_up(ALIGNMENT + 8 * (len(entry.tensors) + 1))
    workspace_offset = prepared_offset + _round_up(kernel.prepared_bytes)

    def parameters(tensors: Sequence[tuple[int, Parameter]]) -> str:
        return "".join(f", ptr %tensor{position}" for position, _ in tensors)

    def stores(positions: Sequence[int]) -> str:
        return "\n  ".join(
            f"%slot{position} = getelementptr ptr, ptr %arguments, i32 {position}\n"
            f"  store ptr %tensor{position}, ptr %slot{position}"
            for position in positions
        )

    symbols = filter(None, (kernel.symbol, kernel.prepare_symbol))
    prepare = f'call i32 @"{kernel.prepare_symbol}"(ptr %arguments, ptr null, ptr %instance)'
    return (
        "".join(f'declare i32 @"{symbol}"(ptr, ptr, ptr)\n' for symbol in symbols)
        + f"""
define ptr @{prefix}_create(i32 %asked{parameters(entry.constants)}) nounwind {{
entry:
  %online = call i32 @sysconf(i32 {_ONLINE_PROCESSORS[target.system]})
  %cores = sext i32 %online to i64
  %given = sext i32 %asked to i64
  %is.given = icmp sgt i64 %given, 0
  %wanted = select i1 %is.given, i64 %given, i64 {kernel.threads or "%cores"}
  %some = call i64 @llvm.smax.i64(i64 %wanted, i64 1)
  %threads = call i64 @llvm.smin.i64(i64 %some, i64 {MAX_THREADS})
  %private = mul i64 %threads, {kernel.per_thread_bytes}
  %bytes = add i64 %private, {workspace_offset + kernel.common_bytes}
  %instance = call ptr @allocate(i64 %bytes)
  %failed = icmp eq ptr %instance, null
  br i1 %failed, label %done, label %fill
fill:
  %workspace = getelementptr i8, ptr %instance, i64 {workspace_offset}
  %partial = insertvalue %context {{ ptr @kf_parallel_for, ptr null, i64 0, ptr null }}, ptr %workspace, 1
  %whole = insertvalue %context %partial, i64 %threads, 2
  store %context %whole, ptr %instance
  %arguments = getelementptr i8, ptr %instance, i64 {ALIGNMENT}
  %tensor{len(entry.tensors)} = getelementptr i8, ptr %instance, i64 {prepared_offset}
  {stores([*(position for position, _ in entry.constants), len(entry.tensors)])}
  {prepare if kernel.prepare_symbol else ""}
  br label %done
done:
  ret ptr %instance
}}

define i32 @{prefix}_run(
    ptr %instance{parameters(entry.variables)}{calling.size_parameters(kernel)}) nounwind {{
  %arguments = getelementptr i8, ptr %instance, i64 {ALIGNMENT}
  {stores([position for position, _ in entry.variables])}
  {calling.checked_call(kernel, kernel.symbol)}
}}

define void @{prefix}_destroy(ptr %instance) nounwind {{
  call void @free(ptr %instance)
  ret void
}}
"""
    )


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
