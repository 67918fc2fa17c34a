"""The rates of this machine's first GPU, under the names that tuner/spaces/cuda/estimate.py gives them.

    python benchmarks/gpu_rates.py

Each is what one multiprocessor does in a cycle, or a number of cycles. A loop is timed at two lengths, so the
cost of launching it cancels.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kernelfarm.runtime.cuda.driver import Gpu, open_gpu
from kernelfarm.runtime.cuda.target import WARP

THREADS, BLOCKS_EACH, CHAINS, REPEATS = 512, 2, 8, 3
# A load moves a vector. A chase steps far enough that no load brings in the next one's line.
VECTOR_BYTES, CHASE_BYTES = 16, 4096 + 128

LOOP = """
.version 7.8
.target sm_{capability}
.address_size 64
.extern .shared .align 16 .b8 scratch[];
.visible .entry loop(.param .u64 data, .param .u64 count, .param .u64 mask)
{{
    .reg .pred %more;
    .reg .b32 %thread, %block, %w<16>;
    .reg .u64 %data, %left, %mask, %offset, %at, %start, %now;
    .reg .f32 %x, %f<32>;
    ld.param.u64 %data, [data];
    ld.param.u64 %left, [count];
    ld.param.u64 %mask, [mask];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %thread, %block, {threads}, %thread;
    mul.wide.u32 %offset, %thread, {vector};
    ld.global.f32 %x, [%data];
    {start}
again:
    {body}
    sub.s64 %left, %left, 1;
    setp.gt.s64 %more, %left, 0;
    @%more bra again;
    {end}
    ret;
}}
"""
# Subtracting, comparing and branching.
LOOP_INSTRUCTIONS = 3


@dataclass(frozen=True)
class Loop:
    """PTX for before, inside and after it. What it computes is stored, or ptxas would remove it."""

    start: str
    body: str
    end: str

    def ptx(self, capability: int) -> bytes:
        fields = {"capability": min(capability, 80), "threads": THREADS, "vector": VECTOR_BYTES}
        return LOOP.format(**fields, **vars(self)).encode()


def each(template: str, count: int) -> str:
    return "\n".join(template.format(n=n) for n in range(count))


def on_floats(body: str) -> Loop:
    total = each("add.rn.f32 %x, %x, %f{n};", 32) + "st.global.f32 [%data+256], %x;"
    loads = "".join(f"ld.global.f32 %f{n}, [%data+{4 * n}];" for n in range(32))
    return Loop(loads + "mov.b32 %w0, %x;", body, total)


FUSED = 128
MULTIPLY_ADDS = on_floats(each("fma.rn.f32 %f{n}, %f{n}, %x, %x;", 32) * (FUSED // 32))
CLOCK = Loop(
    "mov.u64 %start, %clock64; add.u64 %start, %start, %left;",
    "mov.u64 %now, %clock64; sub.s64 %left, %start, %now;",
    "",
)
MEMORY_CHASE = Loop(
    "mov.u64 %at, %data;",
    f"ld.global.cg.u64 %now, [%at+512]; add.u64 %at, %at, %now; add.u64 %at, %at, {CHASE_BYTES};",
    "st.global.u64 [%data+256], %at;",
)
SHARED_CHASE = Loop(
    "mov.u32 %w0, scratch; st.shared.u32 [%w0], %w0; bar.sync 0;",
    "ld.shared.u32 %w0, [%w0];" * CHAINS,
    "st.global.u32 [%data+256], %w0;",
)
NOTHING = Loop("", "", "")


def tensor_products(depth: int) -> Loop:
    a, b = (", ".join(["%w0"] * (depth // share)) for share in (4, 8))
    sums = (", ".join(f"%f{4 * chain + n}" for n in range(4)) for chain in range(CHAINS))
    instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.f16.f16.f32"
    return on_floats("".join(f"{instruction} {{{own}}}, {{{a}}}, {{{b}}}, {{{own}}};" for own in sums))


def sweep(threads: int) -> Loop:
    """Its loads pass by L1, and wrap around at `mask`."""
    loads = (
        "and.b64 %at, %offset, %mask; add.u64 %at, %at, %data;"
        f"add.u64 %offset, %offset, {threads * VECTOR_BYTES};"
        f"ld.global.cg.v4.u32 {{%w{n}, %w{n + 1}, %w{n + 2}, %w{n + 3}}}, [%at];"
        for n in range(0, 16, 4)
    )
    body = "".join(loads) + each("xor.b32 %block, %block, %w{n};", 16)
    return Loop("", body, "st.global.u32 [%data+256], %block;")


def power_of_two(at_most: int) -> int:
    return 1 << at_most.bit_length() - 1


class Bench:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.blocks = gpu, BLOCKS_EACH * gpu.target.cores
        self.size = power_of_two(max(32 * gpu.target.l2_bytes, 1 << 20))
        self._memory = gpu.allocate(self.size)

    def seconds(self, work: Callable[[], None]) -> float:
        """The fill keeps the GPU busy while the work is queued, and leaves the memory's start out of L2."""
        gpu, times = self.gpu, []
        for _ in range(REPEATS):
            gpu.fill(int(self._memory), 0, self.size)
            start = gpu.mark()
            work()
            times.append(gpu.seconds_between(start, gpu.mark()))
        return min(times)

    def launcher(self, loop: Loop, *, alone: bool, span: int = 1) -> Callable[[int], None]:
        gpu, shape = self.gpu, ((1, 1, 1), (1, 1, 1)) if alone else ((self.blocks, 1, 1), (THREADS, 1, 1))
        function = gpu.function(gpu.load(loop.ptx(gpu.target.capability)), "loop", 3, 16)
        return lambda count: gpu.launch(function, *shape, 16, [int(self._memory), count, span - 1])

    def each_round(self, loop: Loop, count: int, *, alone: bool = False, span: int = 1) -> float:
        """The seconds that one more round of the loop takes."""
        launch = self.launcher(loop, alone=alone, span=span)
        short, long = (self.seconds(functools.partial(launch, rounds)) for rounds in (count, 2 * count))
        return (long - short) / count


def measure_rates(rounds: int = 2000) -> Iterator[tuple[str, float]]:
    gpu = open_gpu(0)
    with gpu.current():
        bench, warps = Bench(gpu), BLOCKS_EACH * THREADS // WARP
        # This long spin also brings the clock up from idle.
        cycle = bench.each_round(CLOCK, 10_000 * rounds, alone=True)
        yield "clock, MHz", 1e-6 / cycle
        cycles = bench.each_round(MULTIPLY_ADDS, rounds) / cycle
        yield "_WARP_INSTRUCTIONS", warps * (FUSED + LOOP_INSTRUCTIONS) / cycles
        depth = 16 if gpu.target.capability >= 80 else 8
        cycles = bench.each_round(tensor_products(depth), rounds) / cycle
        yield "_TENSOR_PRODUCTS", warps * CHAINS * 16 * 8 * depth / cycles
        loads, moved = sweep(bench.blocks * THREADS), 4 * VECTOR_BYTES * warps * WARP
        cycles = bench.each_round(loads, rounds, span=power_of_two(gpu.target.l2_bytes // 2)) / cycle
        yield "_L2_BYTES", moved / cycles
        once_through = bench.size // (moved * gpu.target.cores)
        yield "_MEMORY_BYTES", moved * cycle / bench.each_round(loads, once_through // 2, span=bench.size)
        steps = min(rounds, bench.size // (8 * CHASE_BYTES))
        yield "_MEMORY_LATENCY", bench.each_round(MEMORY_CHASE, steps, alone=True) / cycle
        yield "_SHARED_LATENCY", bench.each_round(SHARED_CHASE, rounds, alone=True) / cycle / CHAINS
        launch, count = bench.launcher(NOTHING, alone=True), min(rounds, 200)

        def launches() -> None:
            for _ in range(count):
                launch(1)

        graph = gpu.capture(launches)
        yield "_LAUNCH", bench.seconds(lambda: gpu.replay(graph)) / count / cycle


if __name__ == "__main__":
    for name, rate in measure_rates():
        print(f"{name}: {rate:.4g}")
