"""What kernelfarm.experimental lets a user add from outside the package."""

import runpy
from dataclasses import replace
from fractions import Fraction

import kernelfarm as kf
import pytest
from kernelfarm import experimental
from kernelfarm.compiler import extension_modules, extensions, intrinsics
from support.schedule_cases import assert_right, blur, dot_products

pytestmark = pytest.mark.usefixtures("forget_extensions")


def test_an_instruction_is_one_step_and_replays():
    @experimental.instruction(pure=True)
    def innermost(schedule, stage):
        return schedule.loops(stage)[-1]

    @experimental.instruction(
        name="cut",
        python=lambda arguments: f"s.cut({arguments['loop']}, share={arguments['share']})",
        to_json=lambda arguments: {**arguments, "share": str(arguments["share"])},
        from_json=lambda arguments: {**arguments, "share": Fraction(arguments["share"])},
    )
    def split_by_share(schedule, loop, share):
        outer, inner = schedule.split(loop, int(loop.extent * share))
        schedule.vectorize(inner)
        return outer

    s = kf.Schedule(blur())
    s.innermost("across")
    s.compute_at("across", s.cut(s.innermost("blurred"), Fraction(1, 2)))
    assert str(s.trace).splitlines() == [
        'x = s.innermost("blurred")',
        "x_outer = s.cut(x, share=Fraction(1, 2))",
        's.compute_at("across", x_outer)',
    ]
    typed = kf.Schedule(blur())
    exec(str(s.trace), {"s": typed, "Fraction": Fraction})
    renamed = kf.Trace.from_json(s.trace.to_json()).apply(blur(names="abc"))
    assert typed.trace == renamed.trace == s.trace
    assert_right(renamed)


def test_an_instruction_that_fails_halfway_or_lies_about_purity_changes_nothing():
    @experimental.instruction
    def halfway(schedule, loop):
        schedule.split(loop, 2)
        raise RuntimeError("halfway")

    @experimental.instruction(pure=True)
    def sly(schedule, loop):
        schedule.unroll(loop)

    s = kf.Schedule(blur())
    with pytest.raises(RuntimeError):
        s.halfway(s.loops("blurred")[0])
    with pytest.raises(kf.ScheduleError, match="declared pure"):
        s.sly(s.loops("blurred")[0])
    assert (str(s), str(s.trace)) == (str(kf.Schedule(blur())), "")


@pytest.mark.parametrize("name", ["split", "trace", "two words"])
def test_a_name_that_is_taken_or_unusable_is_refused(name):
    with pytest.raises(kf.ArgumentError, match="cannot name an instruction"):
        experimental.instruction(name=name)(lambda schedule: None)


def test_a_pass_can_be_added_watched_and_removed():
    def unroll_on_request(program):
        def change(statement):
            if isinstance(statement, experimental.For) and statement.attributes.get("please_unroll"):
                return (replace(statement, mark=experimental.Mark.UNROLLED),)
            return (statement,)

        return program.map(lambda body: experimental.transform(body, change))

    s = kf.Schedule(blur())
    s.annotate(s.loops("blurred")[1], "please_unroll")
    experimental.add_pass(unroll_on_request, after="build_loops")
    try:
        steps = experimental.lowering_steps(s)
        assert_right(s)
    finally:
        experimental.remove_pass("unroll_on_request")
    assert [step.name for step in steps[:2]] == ["build_loops", "unroll_on_request"]
    assert ["unrolled(11)" in str(step.program) for step in steps[:2]] == [False, True]
    assert all(step.seconds > 0 for step in steps)
    assert "unrolled" not in str(kf.lower(s))
    with pytest.raises(kf.ArgumentError, match="Did you mean split_tails"):
        experimental.add_pass(unroll_on_request, after="split_tail")
    with pytest.raises(kf.ArgumentError, match="needs a function and a name"):
        experimental.add_pass("unroll_on_request")


def dot_product_schedule(first, second, group, intrinsic=None):
    a, b = kf.placeholder((4, 32), first, "a"), kf.placeholder((32, 32), second, "b")
    r = kf.reduce_axis(32)
    c = kf.compute(
        (4, 32), lambda i, j: kf.sum(kf.cast(a[i, r], "int32") * kf.cast(b[r, j], "int32"), r), "c"
    )
    s = kf.Schedule(kf.Workload([a, b], [c]))
    i, j, k = s.loops(c)
    outer, inner = s.split(k, group)
    s.reorder(i, outer, inner, j)
    s.vectorize(j)
    s.tensorize(inner, intrinsic)
    return s


@pytest.mark.parametrize(
    ("target", "first", "second", "group", "instruction"),
    [
        ("x86_64-linux-gnu -mcpu=haswell", "int8", "uint8", 2, "vpmaddwd"),
        ("x86_64-linux-gnu -mcpu=alderlake", "int8", "uint8", 4, "vpdpbusd"),
        ("x86_64-linux-gnu -mcpu=cascadelake", "uint8", "int8", 4, "vpdpbusd"),
        ("x86_64-linux-gnu -mcpu=cascadelake", "int8", "int8", 2, "vpdpwssd"),
        ("aarch64-linux-gnu -mcpu=cortex-a76", "int8", "int8", 4, "sdot"),
        ("aarch64-linux-gnu -mcpu=cortex-a76", "uint8", "uint8", 4, "udot"),
        ("aarch64-linux-gnu -mcpu=neoverse-v1", "int8", "uint8", 4, "usdot"),
    ],
)
def test_tensorize_uses_the_targets_instruction_and_is_right_here(target, first, second, group, instruction):
    s = dot_product_schedule(first, second, group)
    assert instruction in kf.build(s, f"llvm -mtriple={target}").source("asm")
    assert_right(s)


def test_tensorize_falls_back_where_the_target_has_no_such_instruction():
    assert "dot" not in kf.build(dot_products(), "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72").source(
        "ll"
    )


def test_an_intrinsic_is_declared_as_data():
    experimental.register_intrinsic(replace(intrinsics.INTRINSICS["pmaddwd_128"], name="mine"))
    s = dot_product_schedule("int8", "int8", 2, "mine")
    assert "llvm.x86.sse2.pmadd.wd" in kf.build(s, "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell").source(
        "ll"
    )


@pytest.mark.parametrize(
    "registration",
    [
        "add_pass(copy.copy)",
        "remove_pass('split_tails')",
        "instruction(copy.copy)",
        "register_intrinsic(dataclasses.replace(intrinsics.INTRINSICS['sdot'], name='mine'))",
    ],
)
def test_builders_are_told_the_module_whose_import_registers(registration, tmp_path):
    """They were once told the module that defines a pass, and so built without the pass."""
    file = tmp_path / "installer.py"
    file.write_text(
        "import copy, dataclasses\n"
        "from kernelfarm.compiler import intrinsics\n"
        "from kernelfarm.experimental import *\n"
        f"def install(): {registration}\n"
        "install()\n"
    )
    extensions._modules.clear()
    runpy.run_path(str(file), run_name="installer")
    assert extension_modules() == ["installer"]
