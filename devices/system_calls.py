"""A seccomp filter against changing a file's mode, owner, times, attributes or length by its name.

Landlock governs opening a file, and these calls open none. Without the filter, a kernel could make the
agent's credentials readable to every user.
"""

import ctypes
import errno
import platform
import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class _Architecture:
    #: Its AUDIT_ARCH constant, from linux/audit.h.
    audit: int
    seccomp: int
    refused: tuple[int, ...]


# io_uring_setup, since a ring can set attributes too; fchmodat2, setxattrat, removexattrat and file_setattr.
_EVERYWHERE = (425, 452, 463, 466, 469)
_X86_64 = (
    76,  # truncate
    *(90, 91, 268),  # chmod, fchmod, fchmodat
    *(92, 93, 94, 260),  # chown, fchown, lchown, fchownat
    *(132, 235, 261, 280),  # utime, utimes, futimesat, utimensat
    *(188, 189, 190, 197, 198, 199),  # setxattr and removexattr, each with its l and f forms
)
# The table that newer architectures share, from asm-generic/unistd.h.
_GENERIC = (
    45,  # truncate
    *(52, 53),  # fchmod, fchmodat
    *(54, 55),  # fchownat, fchown
    88,  # utimensat
    *(5, 6, 7, 14, 15, 16),  # setxattr and removexattr, each with its l and f forms
)
_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 317, _X86_64 + _EVERYWHERE),
    "aarch64": _Architecture(0xC00000B7, 277, _GENERIC + _EVERYWHERE),
    "riscv64": _Architecture(0xC00000F3, 277, _GENERIC + _EVERYWHERE),
}

# Classic BPF's opcodes, and where struct seccomp_data keeps a call's number and architecture.
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE = 0, 4
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_FIRST_X32_CALL = 0x40000000
_SET_MODE_FILTER, _KEEP_SPECULATION = 1, 4
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2


def refuse_changes_to_files(libc: ctypes.CDLL) -> None:
    """Filter this thread and all that it starts, where the system can. It must have no_new_privs set."""
    architecture = _ARCHITECTURES.get(platform.machine())
    if architecture is None or struct.calcsize("P") != 8:
        return
    instructions = _program(architecture)
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    # Before Linux 5.16, a filter also turns speculative store bypass off unless told not to, which would
    # slow the code that is being timed. prctl cannot tell it, but is allowed where seccomp(2) may not be.
    if libc.syscall(architecture.seccomp, _SET_MODE_FILTER, _KEEP_SPECULATION, program) < 0:
        libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0)


def _program(architecture: _Architecture) -> list[tuple[int, int, int, int]]:
    """Each instruction is an opcode, how many to skip if its test holds and if not, and an operand."""
    refuse = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    # A process can also make the calls of a 32-bit ABI, which are numbered otherwise. All those are refused.
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_JUMP_IF_EQUAL, 1, 0, architecture.audit), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), refuse]
    for number in architecture.refused:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), refuse]
    return [*program, (_RETURN, 0, 0, _ALLOW)]
