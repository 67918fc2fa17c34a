"""The symbols that an object file needs from elsewhere. It reads LLVM's little-endian ELF and Mach-O."""

import struct

_ELF_SYMBOL_TABLE = 2
_MACH_SYMBOL_TABLE = 2
_MACH_UNDEFINED_EXTERNAL = 1


def undefined_symbols(code: bytes) -> set[str]:
    return _from_elf(code) if code.startswith(b"\x7fELF") else _from_mach(code)


def _from_elf(code: bytes) -> set[str]:
    # The formats pick out: where the sections are listed and their count; a section's type, offset, size
    # and linked section; a symbol's name and section.
    header, section, symbol = (
        ("<40xQ12xH", "<4xI16xQQI20x", "<I2xH16x")
        if code[4] == 2
        else ("<32xI12xH", "<4xI8xIII12x", "<I10xH")
    )
    start, count = struct.unpack_from(header, code)
    sections = list(struct.iter_unpack(section, code[start : start + count * struct.calcsize(section)]))
    return {
        _string(code, sections[names][1] + name)
        for kind, offset, size, names in sections
        if kind == _ELF_SYMBOL_TABLE
        for name, home in struct.iter_unpack(symbol, code[offset : offset + size])
        if name and not home
    }


def _from_mach(code: bytes) -> set[str]:
    position = 32
    for _ in range(struct.unpack_from("<I", code, 16)[0]):
        command, size = struct.unpack_from("<II", code, position)
        if command == _MACH_SYMBOL_TABLE:
            offset, count, names = struct.unpack_from("<III", code, position + 8)
            return {
                _string(code, names + name).removeprefix("_")
                for name, kind in struct.iter_unpack("<IB11x", code[offset : offset + 16 * count])
                if kind == _MACH_UNDEFINED_EXTERNAL
            }
        position += size
    return set()


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(b"\0", start)].decode()
