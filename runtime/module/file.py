"""The stored form of a module: a .kfm file, and what travels to a device.

    header    the magic bytes; then, little-endian, a 32-bit version and the 32-bit size of each section
    sections  the manifest as JSON; the object code; the IR, compressed with zlib, which may be empty
    checksum  SHA-256 of all that comes before it
    weights   from version 2: zeros up to a multiple of 4096 bytes, and then a model's weights

The manifest has a CRC-32 for each run of the weights, which is several times quicker to check than SHA-256.
On their way to a device the weights are detached, and it has the digests of their pieces instead.

A reader ignores manifest fields that it does not know. The version changes only if that would be wrong, and a
module is written in the oldest version that can hold it.
"""

import dataclasses
import hashlib
import io
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from ..errors import ArgumentError
from ..targets.target import Target
from .decoding import STORED_NAMES, read_count, read_kernel
from .manifest import Kernel
from .weights import Weights, in_parallel

VERSION = 2
#: The limit for all but the weights.
MAX_BYTES = 256 << 20

# As in PNG, the high bit and the line ends show whether a transfer treated the file as text.
_MAGIC = b"\x89KFM\r\n\x1a\n"
_HEADER = struct.Struct("<8sIIII")
_CHECKSUM_BYTES = 32
_WEIGHTS_ALIGNMENT = 4096
_RUN_BYTES = 16 << 20
# Small enough that what was read is still in the cache when it is checked.
_READ_BYTES = 256 << 10
# The fields of a Kernel that are stored only for a model.
_MODEL_FIELDS = ("plan", "assertions")
# The fields, at any depth, that are stored only if they hold something.
_OPTIONAL_FIELDS = (
    "sizes",
    "requirements",
    "updates",
    "work",
    "size_values",
    "extents",
    "grid_factors",
    "pitched",
    "calls",
    "host_code",
    "is_profiler",
)


@dataclass(frozen=True)
class Contents:
    target: Target
    kernels: tuple[Kernel, ...]
    code: bytes
    ir: str
    weights: Weights | None = None
    #: Where the weights were detached, the digest of each of their pieces.
    detached: tuple[bytes, ...] = ()

    def require_ir(self) -> str:
        if not self.ir:
            raise ArgumentError("the module was stored without its source.")
        return self.ir

    def require_weights(self) -> Weights:
        if self.weights is None or len(self.weights.block) != self.kernels[0].weight_bytes:
            raise ArgumentError("the module lacks its model's weights. Get it from kf.compile or kf.load.")
        return self.weights


def encode(contents: Contents, *, detach: bool = False) -> list[bytes | memoryview]:
    """The parts of the file, in order. With `detach`, it names its weights and leaves them out."""
    kernels = contents.kernels
    manifest = {"target": json.loads(contents.target.to_json()), "kernels": list(map(_fields, kernels))}
    weights = contents.require_weights() if kernels[0].weight_bytes else None
    if weights and detach:
        manifest["weights"] = {"digests": [digest.hex() for digest in weights.digests]}
    elif weights:
        manifest["weights"] = {"run_bytes": _RUN_BYTES, "crc32": weights.checksums(_RUN_BYTES)}
    # A reader of version 1 would not stop at a false assertion, pass sizes, share an input's memory, or
    # follow a GPU model's calls.
    is_later = any(each.assertions or each.sizes or each.updates or each.calls for each in kernels)
    version = 2 if weights or is_later else 1
    ir = contents.ir.encode()
    sections = (json.dumps(manifest).encode(), contents.code, zlib.compress(ir, 1) if ir else b"")
    if max(len(ir), _HEADER.size + sum(map(len, sections)) + _CHECKSUM_BYTES) > MAX_BYTES:
        raise ArgumentError(f"the module is larger than the limit of {MAX_BYTES >> 20} MiB.")
    body = _HEADER.pack(_MAGIC, version, *map(len, sections)) + b"".join(sections)
    head = body + hashlib.sha256(body).digest()
    if weights is None or detach:
        return [head]
    return [head, bytes(-len(head) % _WEIGHTS_ALIGNMENT), weights.block.data]


def decode(data: bytes, origin: str) -> Contents:
    """`origin` names the data in messages."""
    return read(io.BytesIO(data), origin)


def read(file: BinaryIO, origin: str) -> Contents:
    """Read and check a module. Its weights are mapped, if the file allows that, and are otherwise copied."""
    with _reporting_damage(origin):
        manifest, code, ir, head_bytes = _read_sections(file, origin)
        kernels = tuple(map(read_kernel, manifest["kernels"]))
        if not kernels:
            raise ValueError("it has no kernels")
        contents = Contents(Target.from_json(json.dumps(manifest["target"])), kernels, code, ir)
        stored = manifest["weights"] if kernels[0].weight_bytes else {}
        if "crc32" in stored:
            weights = _read_weights(file, head_bytes, kernels[0].weight_bytes, stored)
            return dataclasses.replace(contents, weights=weights)
        if extra := len(file.read(MAX_BYTES)):
            raise ValueError(f"it has {head_bytes + extra} bytes where its header promises {head_bytes}")
        return dataclasses.replace(contents, detached=tuple(map(bytes.fromhex, stored.get("digests", ()))))


def _fields(kernel: Kernel) -> dict[str, Any]:
    def present(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if value or name not in _OPTIONAL_FIELDS}

    return {
        STORED_NAMES.get(name, name): value
        for name, value in dataclasses.asdict(kernel, dict_factory=present).items()
        if kernel.plan or name not in _MODEL_FIELDS
    }


@contextmanager
def _reporting_damage(origin: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, zlib.error) as error:
        raise ArgumentError(f"{origin} is damaged: {error}. Copy or build it again.") from None


def _read_sections(file: BinaryIO, origin: str) -> tuple[Any, bytes, str, int]:
    """The manifest, the code, the IR, and how many bytes were read."""
    data = file.read(_HEADER.size)
    if not data.startswith(_MAGIC[:4]):
        raise ArgumentError(f"{origin} is not a kernelfarm module{'' if data else ': it is empty'}.")
    if len(data) < _HEADER.size:
        raise ValueError("it ends inside its header")
    magic, version, manifest_size, code_size, ir_size = _HEADER.unpack(data)
    if magic != _MAGIC:
        raise ValueError("its first bytes were changed, as happens when a file is copied as text")
    if version > VERSION:
        raise ArgumentError(
            f"{origin} has format version {version}; this release reads up to {VERSION}. Upgrade kernelfarm."
        )
    code_start = _HEADER.size + manifest_size
    ir_start = code_start + code_size
    end = ir_start + ir_size
    data += file.read(min(end + _CHECKSUM_BYTES, MAX_BYTES + 1) - _HEADER.size)
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{origin} is larger than the limit of {MAX_BYTES >> 20} MiB for a module.")
    if len(data) != end + _CHECKSUM_BYTES:
        raise ValueError(f"it has {len(data)} bytes where its header promises {end + _CHECKSUM_BYTES}")
    if hashlib.sha256(data[:end]).digest() != data[end:]:
        raise ValueError("its checksum does not match")
    inflater = zlib.decompressobj()
    ir = inflater.decompress(data[ir_start:end], MAX_BYTES)
    if inflater.unconsumed_tail:
        raise ValueError(f"its source expands to more than {MAX_BYTES >> 20} MiB")
    return json.loads(data[_HEADER.size : code_start]), data[code_start:ir_start], ir.decode(), len(data)


def _read_weights(file: BinaryIO, position: int, size: int, stored: dict[str, Any]) -> Weights:
    start, run_bytes = position + -position % _WEIGHTS_ALIGNMENT, read_count(stored["run_bytes"])
    if any(file.read(start - position)):
        raise ValueError("the padding before its weights was changed")
    mapping = _map(file)
    data = memoryview(file.read()) if mapping is None else memoryview(mapping)[start:]
    if len(data) != size:
        raise ValueError(f"it has {len(data)} bytes of weights where its manifest promises {size}")
    if mapping is None:
        weights = Weights.copy_of(data)
        checksums = weights.checksums(run_bytes)
    else:
        weights, end = Weights(np.frombuffer(data, np.uint8)), start + size
        runs = [(first, min(first + run_bytes, end)) for first in range(start, end, run_bytes)]
        checksums = in_parallel(lambda run: _checksum(file.fileno(), *run), runs)
    if checksums != stored["crc32"]:
        raise ValueError("the checksum of its weights does not match")
    return weights


def _map(file: BinaryIO) -> mmap.mmap | None:
    """None for bytes in memory, a pipe, or a file system that cannot map."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def _checksum(descriptor: int, start: int, end: int) -> int:
    """It reads the file and not the mapping, so that only the pages which calls touch become resident."""
    checksum = 0
    for position in range(start, end, _READ_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, min(_READ_BYTES, end - position), position), checksum)
    return checksum
