import ctypes
import importlib.util
import struct
import subprocess
import sys
from pathlib import Path

import kernelfarm as kf
import numpy as np
import pytest
from kernelfarm.runtime.export.linking import run_zig
from kernelfarm.runtime.symbols import undefined_symbols
from support.emulators import EMULATORS
from support.handwritten import census, mirror, mirrored
from support.lab import Lab, kernelfarm
from support.small_models import EXPECTED, X, two_layers
from support.small_sized import appending

EXAMPLE = Path(__file__).parents[3] / "examples" / "shipping" / "main.c"
MATMUL = ["matmul", "m=96", "n=128", "k=64", "--threads", "2"]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared libraries are linked for Linux")


def compile_c(folder, *arguments, system=None):
    system = system or f"{kf.Target.parse('native').architecture}-linux-gnu"
    glibc = "2.27" if "riscv" in system else "2.17"
    options = [
        "-target",
        f"{system}.{glibc}",
        "-O2",
        "-s",
        "-rtlib=none",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-I.",
    ]
    run_zig(["cc", *options, *map(str, arguments), "-lpthread", "-lm", "-o", "program"], folder)


def run_example(folder, *kernel_files, emulator=None):
    compile_c(folder, EXAMPLE, *kernel_files, "-Wl,-rpath,$ORIGIN", system=emulator and emulator.system)
    command = [*(emulator.command.split() if emulator else ()), folder / "program"]
    assert (
        subprocess.run(command, capture_output=True, text=True).stdout
        == "12288 of 12288 elements are right\n"
    )


def succeed(*arguments):
    result = kernelfarm(*arguments)
    assert result.returncode == 0, result.stderr


@linux_only
def test_the_example_calls_a_tuned_kernel(tmp_path):
    db = ["--db", tmp_path / "records.db"]
    succeed("tune", *MATMUL, "--trials", 4, *db)
    for name in ("matmul.o", "matmul.so"):
        succeed("build", *MATMUL, *db, "-o", tmp_path / name)
        run_example(tmp_path, name)


def test_the_example_calls_a_kernel_tuned_under_an_emulator(tmp_path):
    emulator, options = EMULATORS["aarch64"], ["--db", tmp_path / "records.db", "--key", "pi"]
    with Lab(tmp_path) as lab:
        lab.start_device("pi", *emulator.options)
        succeed("tune", *MATMUL, "--trials", 2, "--tracker", lab.address, *options)
    succeed("build", *MATMUL, *options, "-o", tmp_path / "matmul.so")
    run_example(tmp_path, "matmul.so", emulator=emulator)


@pytest.mark.parametrize(
    ("name", "file"),
    [("aarch64", "matmul.o"), ("armv7", "matmul.o"), ("armv7", "matmul.so"), ("rvv", "matmul.o")],
)
def test_the_example_runs_on_threads_on_other_processors(tmp_path, name, file):
    schedule = kf.Schedule(kf.ops.matmul(96, 128, 64))
    schedule.parallel(schedule.loops("C")[0])
    kf.build(schedule, EMULATORS[name].target, threads=3).save(tmp_path / file)
    run_example(tmp_path, file, emulator=EMULATORS[name])


@pytest.mark.parametrize(("tag", "cpu_type"), [("apple-m2", 0x0100000C), ("intel-mac", 0x01000007)])
def test_a_mac_object_links_into_a_mac_program(tmp_path, tag, cpu_type):
    succeed("build", *MATMUL, "--untuned", "--target", tag, "-o", tmp_path / "matmul.o")
    system = f"{kf.Target.parse(tag).architecture}-macos"
    run_zig(
        ["cc", "-target", system, "-O2", "-rtlib=none", "-I.", str(EXAMPLE), "matmul.o", "-o", "program"],
        tmp_path,
    )
    for name, file_type in (("matmul.o", 1), ("program", 2)):
        assert struct.unpack_from("<II4xI", (tmp_path / name).read_bytes()) == (
            0xFEEDFACF,
            cpu_type,
            file_type,
        )


def call(library, name, *arguments):
    function = getattr(library, name)
    function.restype = ctypes.c_void_p
    return function(
        *(ctypes.c_void_p(each.ctypes.data if isinstance(each, np.ndarray) else each) for each in arguments)
    )


@linux_only
def test_constants_are_given_once(tmp_path):
    mirror().save(tmp_path / "libmy kernel.so")
    library = ctypes.CDLL(tmp_path / "libmy kernel.so")
    a, w, c = np.random.default_rng(0).random((3, 3, 4), "float32")
    instance = call(library, "kf_my_kernel_create", 0, w)
    for data in (a, a + 1):
        call(library, "kf_my_kernel_run", instance, data, c)
        np.testing.assert_array_equal(c, mirrored(data, w))
    call(library, "kf_my_kernel_destroy", instance)


@linux_only
def test_an_exported_kernel_has_threads_of_its_own(tmp_path):
    census(16).save(tmp_path / "census.so")
    library = ctypes.CDLL(tmp_path / "census.so")
    effort, (visits, threads) = np.full(16, 300_000), np.zeros((2, 16), "int64")
    instance = call(library, "kf_census_create", 2)
    for calls in range(1, 200):
        call(library, "kf_census_run", instance, effort, visits, threads)
        assert (visits == calls).all()
        if threads.any():
            break
    assert set(threads) == {0, 1}


@linux_only
def test_several_files_and_kernels_share_a_program_whatever_their_names(tmp_path):
    x = kf.placeholder((4,), "float64", name="int */")
    sine, square = (
        kf.Workload([x], [kf.compute((4,), lambda i, f=f: f(x[i]), name="y")], name=name)
        for name, f in (("sin", kf.sin), ("free", lambda value: value * value))
    )
    kf.build([sine, square]).save(tmp_path / "both.o")
    kf.build(square).save(tmp_path / "one.o")
    (tmp_path / "main.c").write_text("""
        #include "both.h"
        #include "one.h"
        int main(void) {
            double x[4] = {0, 1, 2, 3}, y[4], z[4], w[4];
            kf_both_sin_run(kf_both_sin_create(1), x, y);
            kf_both_free_run(kf_both_free_create(1), x, z);
            kf_one_run(kf_one_create(1), z, w);
            return !(y[1] > 0.8414 && y[1] < 0.8415 && w[3] == 81);
        }""")
    compile_c(tmp_path, "main.c", "both.o", "one.o")
    subprocess.run([tmp_path / "program"], check=True)


def test_a_kernel_for_an_older_processor_does_not_use_a_newer_one_s_pool(tmp_path):
    """A Pi 5's pool has atomic instructions that a Pi 4 lacks."""
    schedule = kf.Schedule(kf.ops.matmul(96, 128, 64))
    schedule.parallel(schedule.loops("C")[0])
    kf.build(schedule, "raspberry-pi-5", threads=2).save(tmp_path / "newer.o")
    kf.build(schedule, "raspberry-pi-4", threads=2).save(tmp_path / "matmul.o")
    run_example(tmp_path, "newer.o", "matmul.o", emulator=EMULATORS["aarch64"])


def test_an_object_needs_no_linker_and_a_library_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    module = mirror(target="armv7")
    module.save(tmp_path / "kernel.o")
    assert not any("aeabi" in name for name in undefined_symbols((tmp_path / "kernel.o").read_bytes()))
    with pytest.raises(kf.BuildError, match=r"kernelfarm\[cross\]"):
        module.save(tmp_path / "kernel.so")


def test_a_header_of_the_users_own_is_not_overwritten(tmp_path):
    (tmp_path / "kernel.h").write_text("/* mine */")
    with pytest.raises(kf.ArgumentError, match="did not write it"):
        mirror().save(tmp_path / "kernel.o")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kernel.h", "/* mine */")]


@pytest.mark.parametrize(
    ("name", "message"),
    [("kernel.so", "for a Mac"), *((name, r"\.o and \.so") for name in ("a.dylib", "liba.so.1", "main.C"))],
)
def test_what_cannot_be_linked_is_refused(tmp_path, name, message):
    with pytest.raises(kf.ArgumentError, match=message):
        mirror(target="apple-m1").save(tmp_path / name)


@linux_only
@pytest.mark.parametrize(
    "emulator", [None, EMULATORS["aarch64"], EMULATORS["armv7"]], ids=["native", "aarch64", "armv7"]
)
def test_the_shipped_model_runs(tmp_path, emulator):
    command = [*(emulator.command.split() if emulator else ()), tmp_path / "program"]
    target = emulator.target if emulator else "native"
    subprocess.run([sys.executable, EXAMPLE.with_name("classifier.py"), target], cwd=tmp_path, check=True)
    compile_c(tmp_path, EXAMPLE.with_name("classify.c"), "classifier.o", system=emulator and emulator.system)
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "10 of 10 scores are right\n"


@linux_only
def test_a_model_in_a_library_reports_a_false_assertion_and_refuses_a_misaligned_pool(tmp_path):
    two_layers().save(tmp_path / "liblayers.so")
    library = ctypes.CDLL(str(tmp_path / "liblayers.so"))
    library.kf_layers_create.restype = library.kf_layers_create_in.restype = ctypes.c_void_p
    instance, result = ctypes.c_void_p(library.kf_layers_create(0)), np.zeros_like(EXPECTED)
    for given, status in ((X + 200, 100), (X, 0)):
        assert library.kf_layers_run(instance, given.ctypes, result.ctypes) == status
    library.kf_layers_destroy(instance)
    assert (result == EXPECTED).all() and library.kf_layers_create_in(0, ctypes.c_void_p(8)) is None
    assert "100: x[0, 0] must be below 100 _/" in (tmp_path / "liblayers.h").read_text()


def test_tensor_names_that_collide_in_c_are_numbered(tmp_path):
    a, b, c = (kf.placeholder((size,), name=name) for size, name in enumerate(["a.b", "a/b", "a_b_2"], 1))
    kf.compile(kf.Model([a, b, c], [kf.nn.concat([a, b, c], axis=0)])).save(tmp_path / "m.o")
    header = (tmp_path / "m.h").read_text()
    assert all(
        f"kf_m_{each}\n" in header for each in ("a_b_elements 1", "a_b_3_elements 2", "a_b_2_elements 3")
    )


WITH_SIZES = r"""
#include <stdio.h>
#include "append.h"
#include "last.h"

static float cache[3][kf_append_past_most + kf_append_count_most][16], rows[3 * 4 * 16], total[3], other[1];

int main(void) {
    kf_append *append = kf_append_create(1);
    for (int i = 0; i < 3 * 4 * 16; i++) rows[i] = 1 + i / 16;
    /* The rows are dense, so with 2 of them each cache gets 1 and 2, 3 and 4, or 5 and 6. */
    for (int past = 0; past < 6; past += 2)
        printf("%d ", kf_append_run(append, cache[0][0], rows, cache[0][0], total, past, 2));
    printf("| %g %g %g | %g %g |", total[0], total[1], total[2], cache[2][5][15], cache[2][6][0]);
    printf(" %d", kf_append_run(append, cache[0][0], rows, cache[0][0], total, 29, 1));
    printf(" %d", kf_append_run(append, cache[0][0], rows, cache[0][0], total, 1, -1));
    printf(" %d |", kf_append_run(append, cache[0][0], rows, other, total, 1, 1));
    kf_append_destroy(append);

    kf_last *last = kf_last_create(1);
    printf(" %d", kf_last_run(last, NULL, total, 1));
    int status = kf_last_run(last, rows, total, 33);
    printf(" %d %g %g\n", status, total[0], total[1]);
    kf_last_destroy(last);
}
"""


def last_columns():
    half = kf.size("n", most=99) // 2
    x = kf.placeholder((2, half), name="x")
    return kf.Workload([x], [kf.compute(2, lambda i: x[i, half - 1], "y")], "last")


@pytest.mark.parametrize("name", ["native", pytest.param("armv7", marks=pytest.mark.slow)])
def test_sizes_follow_the_outputs_and_are_checked(tmp_path, name):
    emulator = EMULATORS.get(name)
    for workload in (appending(), last_columns()):
        kf.build(workload, emulator.target if emulator else name).save(tmp_path / f"{workload.name}.o")
    (tmp_path / "main.c").write_text(WITH_SIZES)
    compile_c(tmp_path, "main.c", "append.o", "last.o", system=emulator and emulator.system)
    command = [*(emulator.command.split() if emulator else ()), tmp_path / "program"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert printed == "0 0 0 | 144 336 528 | 6 0 | 10 10 11 | 10 0 1 2\n"
    header = (tmp_path / "append.h").read_text()
    assert "cache: float32[3, past, 16], the start of an array of [3, 32, 16]" in header
    assert "10: a size is outside its range, or not n // 2 >= 1" in (tmp_path / "last.h").read_text()
