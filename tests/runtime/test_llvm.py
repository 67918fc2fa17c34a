import kernelfarm as kf
import psutil
import pytest
from kernelfarm.runtime.cpu import support
from kernelfarm.runtime.llvm import compile_assembly, compile_object
from kernelfarm.runtime.symbols import undefined_symbols
from kernelfarm.runtime.targets.tags import TAGS
from support.handwritten import mirror_parts

NATIVE = kf.Target.parse("native")


@pytest.mark.parametrize("tag", ["x86-64", "aarch64", "armv7", "riscv64", "apple-m1", "intel-mac"])
def test_a_call_that_a_device_may_lack_is_refused(tag):
    ir = "declare void @absent()\ndefine void @f() nounwind { call void @absent() ret void }"
    target = kf.Target.parse(tag)
    with pytest.raises(kf.BuildError, match="calls absent,"):
        compile_object(ir, target)
    assert undefined_symbols(compile_object(ir, target, imports=["absent"])) == {"absent"}


@pytest.mark.parametrize(
    ("ir", "message"),
    [
        ("\ndefine void @f() { oops }", "(?s)cannot parse.*:2:"),
        ("define i32 @f() { %a = add i32 %a, 1 ret i32 %a }", "not valid"),
    ],
)
def test_bad_ir_is_a_build_error(ir, message):
    with pytest.raises(kf.BuildError, match=message):
        compile_object(ir, NATIVE)


def test_helpers_are_inlined_and_variables_leave_the_stack():
    ir = """
define internal void @helper(ptr %p, i32 %x) alwaysinline nounwind { store i32 %x, ptr %p ret void }
define i32 @f(i32 %x) nounwind {
  %p = alloca i32 call void @helper(ptr %p, i32 %x) %y = load i32, ptr %p ret i32 %y
}"""
    assembly = compile_assembly(ir, kf.Target.parse("x86-64"))
    assert "helper" not in assembly and "%rsp" not in assembly


@pytest.mark.parametrize("tag", [name for name, tag in TAGS.items() if tag.options["kind"] == "llvm"])
def test_the_pool_and_the_timer_compile_for_every_tag(tag):
    target = kf.Target.parse(tag)
    code = compile_object(support.pool_and_timer_ir(target), target, imports=support.IMPORTS)
    assert undefined_symbols(code) >= set(support.IMPORTS)


def test_building_does_not_leak():
    ir = mirror_parts()[1]

    def memory_after(builds):
        for _ in range(builds):
            compile_object(ir, NATIVE)
        return psutil.Process().memory_info().rss

    before = memory_after(30)
    assert memory_after(200) - before < 2 << 20


def test_passes_skipped_for_x86_are_back_for_the_next_target():
    strided = """define void @clear(ptr %data, i64 %count) {
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %offset = mul i64 %i, 1001
  %place = getelementptr i8, ptr %data, i64 %offset
  store i8 0, ptr %place
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %end
end:
  ret void
}"""
    assert "imul" in compile_assembly(strided, kf.Target.parse("x86-64-avx2"))
    assert "\tmul\t" not in compile_assembly(strided, kf.Target.parse("riscv64"))
