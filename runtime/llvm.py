"""From LLVM IR to machine code, and from machine code into this process."""

import itertools
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, cast

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from .backend import MachineSettings, backend_for
from .errors import BuildError
from .symbols import undefined_symbols
from .targets.target import Target

# What LLVM falls back on where a processor has no instruction. Every C library has these.
_MATHS = "ceil copysign floor fma fmax fmin fmod nearbyint rint round sqrt trunc ldexp"
C_LIBRARY = frozenset(
    {"memcpy", "memmove", "memset", "bzero", "memset_pattern16", "_GLOBAL_OFFSET_TABLE_"}
    | {name + suffix for name in _MATHS.split() for suffix in ("", "f")}
)

# llvmlite has a lock of its own, but a fork in another thread would leave that one held for ever.
exclusive = threading.RLock()
os.register_at_fork(
    before=exclusive.acquire, after_in_parent=exclusive.release, after_in_child=exclusive.release
)
_library_numbers = itertools.count()


def compile_object(ir: str, target: Target, *, imports: Iterable[str] = ()) -> bytes:
    """A relocatable object. It may call only `imports` and the functions in `C_LIBRARY`."""
    return compile_together([ir], target, imports=imports)


def compile_together(
    sources: Sequence[str], target: Target, *, imports: Iterable[str], exports: Collection[str] | None = None
) -> bytes:
    """One object from several pieces of IR. If `exports` is given, all other functions become private."""
    allowed = C_LIBRARY.union(imports)
    code = _emit_object(sources, target, exports)
    missing = undefined_symbols(code) - allowed
    # Which helpers LLVM calls is known only once it has generated the code.
    if missing and (helpers := _settings(target).helper_ir):
        code = _emit_object([*sources, helpers], target, exports)
        missing = undefined_symbols(code) - allowed
    if missing:
        names = ", ".join(sorted(missing))
        raise BuildError(f"the code for '{target}' calls {names}, which a device may lack.")
    return code


def compile_assembly(ir: str, target: Target) -> str:
    with _optimized([ir], target, None) as module, _code_generator(target) as machine:
        return str(machine.emit_assembly(module))


def reduces_strength(target: Target) -> bool:
    """Whether LLVM's loop strength reduction runs for this target."""
    return "lsr" not in _settings(target).disabled_passes


def load_object(
    code: bytes, symbols: Iterable[str], *, permanent: bool = False, imports: Mapping[str, int] | None = None
) -> Mapping[str, int]:
    """Link an object into this process and return its symbols' addresses.

    They are valid while the result lives or, if `permanent`, even while Python is shutting down. `imports`
    gives addresses that take the place of the process's own symbols.
    """
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    for symbol, address in (imports or {}).items():
        builder.import_symbol(symbol, address)
    with exclusive:
        try:
            library = builder.link(_jit(), f"module{next(_library_numbers)}")
        except RuntimeError as error:
            raise BuildError(f"cannot load the module's code: {error}") from None
    if permanent:
        library.detach()
    return cast(Mapping[str, int], library)


@cache
def _jit() -> Any:
    _initialize()
    jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    # The pool's threads may still be running its code as Python exits, so it is never torn down.
    jit._owned = True
    return jit


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@lru_cache(maxsize=16)
def _settings(target: Target) -> MachineSettings:
    return backend_for(target.kind).machine_settings(target)


@lru_cache(maxsize=16)
def _machine(target: Target) -> Any:
    _initialize()
    settings = _settings(target)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=settings.cpu,
        features=settings.features,
        opt=settings.optimization_level,
        reloc=settings.relocation_model,
        codemodel=settings.code_model,
        abiname=settings.abi,
    )


def _emit_object(sources: Sequence[str], target: Target, exports: Collection[str] | None) -> bytes:
    with _optimized(sources, target, exports) as module, _code_generator(target) as machine:
        return bytes(machine.emit_object(module))


@contextmanager
def _code_generator(target: Target) -> Iterator[Any]:
    """LLVM's options belong to the whole process, so they are put back for other targets and other users."""
    disabled = _settings(target).disabled_passes
    for name in disabled:
        llvm.set_option("kernelfarm", f"-disable-{name}=true")
    try:
        yield _machine(target)
    finally:
        for name in disabled:
            llvm.set_option("kernelfarm", f"-disable-{name}=false")


@contextmanager
def _optimized(sources: Sequence[str], target: Target, exports: Collection[str] | None) -> Iterator[Any]:
    # A context keeps every type and constant that it has seen, so each build gets its own.
    with exclusive, llvm.create_context() as context, _parse(sources[0], target, context) as module:
        try:
            for source in sources[1:]:
                module.link_in(_parse(source, target, context))
            module.verify()
        except RuntimeError as error:
            raise BuildError(f"the IR is not valid: {error}") from None
        if exports is not None:
            for function in module.functions:
                if not function.is_declaration and function.name not in exports:
                    function.linkage = "internal"
        _run_passes(module, _machine(target))
        if "@llvm.coro.begin(" in sources[0]:
            _split_coroutines(module, _machine(target))
        yield module


def _parse(ir: str, target: Target, context: Any) -> Any:
    # No line is added, so that the line numbers in LLVM's messages are the caller's.
    header = f'target triple = "{target.triple}" target datalayout = "{_machine(target).target_data}" '
    try:
        return llvm.parse_assembly(header + ir, context)
    except RuntimeError as error:
        raise BuildError(f"LLVM cannot parse the IR: {error}") from None


def _run_passes(module: Any, machine: Any) -> None:
    """The IR arrives vectorised and unrolled, so LLVM's full pipeline would take longer and gain nothing."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        passes.run(module, builder)
    _dispose(passes)


def _split_coroutines(module: Any, machine: Any) -> None:
    """llvmlite offers these passes only as part of a whole pipeline. The one for -O0 has little else."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=0) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        passes = builder.getModulePassManager()
        passes.run(module, builder)
    _dispose(passes)


def _dispose(passes: Any) -> None:
    # A pass manager's own `close` frees nothing: its first base class hides this method.
    NewPassManager._dispose(passes)
    passes.detach()
