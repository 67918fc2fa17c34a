"""The stored form of a module: a .kfm file, and what travels to a device.

    header    the magic bytes; then, little-endian, a 32-bit version and the 32-bit size of each section
    sections  the manifest as JSON; the object code; the IR, compressed with zlib, which may be empty
    checksum  SHA-256 of all that comes before it

A reader ignores manifest fields that it does not know. The version changes only if that would be wrong.
"""

import dataclasses
import hashlib
import json
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from ..cores import MAX_THREADS
from ..dtypes import DType
from ..errors import ArgumentError
from ..targets.target import Target
from .manifest import Kernel, Launch, Parameter
from .weights import Weights

VERSION = 1
MAX_BYTES = 256 << 20

# As in PNG, the high bit and the line ends show whether a transfer treated the file as text.
_MAGIC = b"\x89KFM\r\n\x1a\n"
_HEADER = struct.Struct("<8sIIII")
_CHECKSUM_BYTES = 32
# The fields of a Kernel that the manifest knows by another name.
_STORED_NAMES = {"common_bytes": "shared_bytes"}


@dataclass(frozen=True)
class Contents:
    target: Target
    kernels: tuple[Kernel, ...]
    code: bytes
    ir: str
    weights: Weights | None = None

    def require_ir(self) -> str:
        if not self.ir:
            raise ArgumentError("the module was stored without its source.")
        return self.ir

    def require_weights(self) -> Weights:
        if self.weights is None or len(self.weights.block) != self.kernels[0].weight_bytes:
            raise ArgumentError("the module lacks its model's weights. Get it from kf.compile or kf.load.")
        return self.weights


def encode(contents: Contents) -> bytes:
    if contents.kernels[0].plan:
        raise ArgumentError("a model's module cannot be stored.")
    manifest = {
        "target": json.loads(contents.target.to_json()),
        "kernels": [
            {
                _STORED_NAMES.get(name, name): value
                for name, value in dataclasses.asdict(kernel).items()
                if name not in ("plan", "assertions")
            }
            for kernel in contents.kernels
        ],
    }
    ir = contents.ir.encode()
    sections = (json.dumps(manifest).encode(), contents.code, zlib.compress(ir, 1) if ir else b"")
    if max(len(ir), _HEADER.size + sum(map(len, sections)) + _CHECKSUM_BYTES) > MAX_BYTES:
        raise ArgumentError(f"the module is larger than the limit of {MAX_BYTES >> 20} MiB.")
    body = _HEADER.pack(_MAGIC, VERSION, *map(len, sections)) + b"".join(sections)
    return body + hashlib.sha256(body).digest()


def decode(data: bytes, origin: str) -> Contents:
    """`origin` names the data in messages."""
    if not data.startswith(_MAGIC[:4]):
        raise ArgumentError(f"{origin} is not a kernelfarm module{'' if data else ': it is empty'}.")
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{origin} is larger than the limit of {MAX_BYTES >> 20} MiB for a module.")
    try:
        return _decode(data, origin)
    except (ValueError, TypeError, KeyError, RecursionError, zlib.error) as error:
        raise ArgumentError(f"{origin} is damaged: {error}. Copy or build it again.") from None


def _decode(data: bytes, origin: str) -> Contents:
    if len(data) < _HEADER.size:
        raise ValueError("it ends inside its header")
    magic, version, manifest_size, code_size, ir_size = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        raise ValueError("its first bytes were changed, as happens when a file is copied as text")
    if version > VERSION:
        raise ArgumentError(
            f"{origin} has format version {version}; this release reads up to {VERSION}. Upgrade kernelfarm."
        )
    code_start = _HEADER.size + manifest_size
    ir_start = code_start + code_size
    end = ir_start + ir_size
    if len(data) != end + _CHECKSUM_BYTES:
        raise ValueError(f"it has {len(data)} bytes where its header promises {end + _CHECKSUM_BYTES}")
    if hashlib.sha256(data[:end]).digest() != data[end:]:
        raise ValueError("its checksum does not match")
    manifest = json.loads(data[_HEADER.size : code_start])
    inflater = zlib.decompressobj()
    ir = inflater.decompress(data[ir_start:end], MAX_BYTES)
    if inflater.unconsumed_tail:
        raise ValueError(f"its source expands to more than {MAX_BYTES >> 20} MiB")
    kernels = tuple(map(_kernel, manifest["kernels"]))
    if not kernels:
        raise ValueError("it has no kernels")
    return Contents(
        Target.from_json(json.dumps(manifest["target"])), kernels, data[code_start:ir_start], ir.decode()
    )


def _kernel(fields: dict[str, Any]) -> Kernel:
    if (threads := fields["threads"]) is not None and not 1 <= _count(threads) <= MAX_THREADS:
        raise ValueError(f"{threads} is not a number of threads")
    return Kernel(
        name=str(fields["name"]),
        symbol=str(fields["symbol"]),
        inputs=tuple(map(_parameter, fields["inputs"])),
        outputs=tuple(map(_parameter, fields["outputs"])),
        common_bytes=_count(fields[_STORED_NAMES["common_bytes"]]),
        per_thread_bytes=_count(fields["per_thread_bytes"]),
        prepare_symbol=fields["prepare_symbol"] and str(fields["prepare_symbol"]),
        prepared_bytes=_count(fields["prepared_bytes"]),
        threads=threads,
        operations=_count(fields["operations"]),
        trace=str(fields["trace"]),
        launches=tuple(map(_launch, fields.get("launches", ()))),
    )


def _launch(fields: dict[str, Any]) -> Launch:
    (x, y, z), (columns, rows, layers) = (map(_count, fields[name]) for name in ("grid", "block"))
    return Launch(
        symbol=str(fields["symbol"]),
        grid=(x, y, z),
        block=(columns, rows, layers),
        shared_bytes=_count(fields["shared_bytes"]),
        arguments=tuple((_count(slot), _count(offset)) for slot, offset in fields["arguments"]),
        prepares=bool(fields["prepares"]),
        registers=fields["registers"] and _count(fields["registers"]),
        spilled_bytes=fields["spilled_bytes"] and _count(fields["spilled_bytes"]),
    )


def _parameter(fields: dict[str, Any]) -> Parameter:
    shape = tuple(map(_count, fields["shape"]))
    return Parameter(str(fields["name"]), shape, DType(fields["dtype"]), bool(fields["constant"]))


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a size")
    return value
