"""What an exported model has beyond a kernel: its weights, its pools and its assertions."""

import hashlib

from ..errors import ArgumentError, BuildError
from ..module.file import Contents
from ..module.manifest import ALIGNMENT, FIRST_ASSERTION, Kernel
from ..module.plan import ModulePlan
from ..module.weights import Weights
from . import calling
from .names import c_comment, c_names

# Code reaches its constants with signed 32-bit offsets, and the weights lie among them.
MOST_WEIGHT_BYTES = 1920 << 20
# LLVM would take minutes to parse the weights as text. So it lays out a block of zeros that starts with this
# marker, and the weights are written over that block in the finished file.
_MARKER = hashlib.sha256(b"kernelfarm weights").digest()


def shippable_weights(contents: Contents) -> Weights | None:
    if (size := contents.kernels[0].weight_bytes) > MOST_WEIGHT_BYTES:
        raise ArgumentError(
            f"the model has {size:,} bytes of weights, and a file for C can hold "
            f"{MOST_WEIGHT_BYTES >> 20:,} MiB. Save it as a .kfm file."
        )
    return contents.require_weights() if size else None


def with_weights(code: bytes, weights: Weights) -> list[bytes | memoryview]:
    """The parts of an object file or a library, with the weights in the place that was kept for them."""
    if code.count(_MARKER) != 1:
        raise BuildError("cannot find the place for the weights in the compiled model.")
    start, whole = code.index(_MARKER), memoryview(code)
    return [whole[:start], weights.block.data, whole[start + len(weights.block) :]]


def pool_declarations(prefix: str, plan: ModulePlan) -> str:
    names = c_names([pool.name for pool in plan.pools])
    sizes = "".join(
        f"#define {prefix}_{name}_bytes {pool.bytes}\n" for name, pool in zip(names, plan.pools, strict=True)
    )
    parameters = "".join(f",\n    void * /* {prefix}_{name}_bytes */" for name in names)
    return f"""
{sizes}
/* The same, with the caller's memory for each pool that is not NULL. The instance uses it only during a run.
 * It must be aligned to {ALIGNMENT} bytes, or the result is NULL. */
{prefix} *{prefix}_create_in(
    int /* threads */{parameters});
"""


def results(kernel: Kernel) -> str:
    """What `run` returns, as the text of a comment."""
    faults = [*calling.faults(kernel), *enumerate(map(c_comment, kernel.assertions), FIRST_ASSERTION)]
    if not faults:
        return "Returns 0."
    lines = "".join(f"\n *   {fault}: {message}" for fault, message in faults)
    return f"Returns 0; or, with the outputs unfinished, one of these:{lines}"


def functions(prefix: str, model: Kernel, online_processors: int) -> str:
    """An instance is one block: the context, the argument list, and the pools that were not given."""
    assert model.plan
    tensors, pools = range(len(model.inputs) + len(model.outputs)), range(len(model.plan.pools))
    arguments_bytes = -(-8 * (len(tensors) + 1 + len(pools)) // ALIGNMENT) * ALIGNMENT
    zeros = f"[{max(model.weight_bytes - len(_MARKER), 0)} x i8]"
    marker = "".join(f"\\{byte:02x}" for byte in _MARKER)
    # Pool n takes the bytes from %end{n} to %end{n + 1} of the instance, which are none if it was given.
    measure = "".join(
        f"""
  %own{n} = icmp eq ptr %given{n}, null
  %size{n} = select i1 %own{n}, i64 {model.plan.pools[n].bytes}, i64 0
  %end{n + 1} = add i64 %end{n}, %size{n}
  %address{n} = ptrtoint ptr %given{n} to i64
  %bits{n + 1} = or i64 %bits{n}, %address{n}"""
        for n in pools
    )
    place = "".join(
        f"""
  %inside{n} = getelementptr i8, ptr %instance, i64 %end{n}
  %pool{n} = select i1 %own{n}, ptr %inside{n}, ptr %given{n}
  {_store(f"%pool{n}", len(tensors) + 1 + n)}"""
        for n in pools
    )
    stores = "\n  ".join(_store(f"%tensor{n}", n) for n in tensors)
    return f"""
@weights = internal constant <{{ [{len(_MARKER)} x i8], {zeros} }}>
  <{{ [{len(_MARKER)} x i8] c"{marker}", {zeros} zeroinitializer }}>, align {ALIGNMENT}
declare i32 @"{model.pools_symbol}"(ptr, ptr, ptr)

define ptr @{prefix}_create_in(i32 %asked{"".join(f", ptr %given{n}" for n in pools)}) nounwind {{
entry:
  %online = call i32 @sysconf(i32 {online_processors})
  %is.given = icmp sgt i32 %asked, 0
  %wanted = select i1 %is.given, i32 %asked, i32 {model.threads or "%online"}
  %some = call i32 @llvm.smax.i32(i32 %wanted, i32 1)
  %threads = sext i32 %some to i64
  %end0 = add i64 {ALIGNMENT}, {arguments_bytes}
  %bits0 = add i64 0, 0{measure}
  %low.bits = and i64 %bits{len(pools)}, {ALIGNMENT - 1}
  %aligned = icmp eq i64 %low.bits, 0
  br i1 %aligned, label %allocate, label %refuse
allocate:
  %instance = call ptr @allocate(i64 %end{len(pools)})
  %failed = icmp eq ptr %instance, null
  br i1 %failed, label %refuse, label %fill
fill:
  %whole = insertvalue %context {{ ptr @kf_parallel_for, ptr null, i64 0, ptr null }}, i64 %threads, 2
  store %context %whole, ptr %instance
  %arguments = getelementptr i8, ptr %instance, i64 {ALIGNMENT}
  {_store("@weights", len(tensors))}{place}
  ret ptr %instance
refuse:
  ret ptr null
}}

define ptr @{prefix}_create(i32 %asked) nounwind {{
  %instance = call ptr @{prefix}_create_in(i32 %asked{", ptr null" * len(pools)})
  ret ptr %instance
}}

define i32 @{prefix}_run(
    ptr %instance{"".join(f", ptr %tensor{n}" for n in tensors)}{calling.size_parameters(model)}) nounwind {{
  %arguments = getelementptr i8, ptr %instance, i64 {ALIGNMENT}
  {stores}
  {calling.checked_call(model, model.pools_symbol)}
}}

define void @{prefix}_destroy(ptr %instance) nounwind {{
  call void @free(ptr %instance)
  ret void
}}
"""


def _store(value: str, position: int) -> str:
    slot = f"%slot{position}"
    return f"{slot} = getelementptr ptr, ptr %arguments, i32 {position}\n  store ptr {value}, ptr {slot}"
