"""The agent's cache of blobs, the modules and arrays that clients upload. Kernels cannot reach it."""

from collections.abc import Iterable
from dataclasses import dataclass

# What an entry costs beyond its content, so that tiny blobs are bounded in number too.
_ENTRY_BYTES = 1024


@dataclass(frozen=True)
class CachedBlob:
    size: int
    chunks: tuple[bytes, ...]


def cost(sizes: Iterable[int]) -> int:
    return sum(size + _ENTRY_BYTES for size in sizes)


class BlobCache:
    """Drops the least recently used blobs first. Each client has a scope, and cannot detect another's."""

    def __init__(self, capacity: int):
        self.capacity = capacity
        self._blobs: dict[tuple[bytes, bytes], CachedBlob] = {}
        self._used = 0

    def get(self, scope: bytes, digest: bytes) -> CachedBlob | None:
        blob = self._blobs.pop((scope, digest), None)
        if blob is not None:
            self._blobs[scope, digest] = blob
        return blob

    def make_room(self, size: int) -> None:
        while self._blobs and self._used + cost([size]) > self.capacity:
            self._used -= cost([self._blobs.pop(next(iter(self._blobs))).size])

    def put(self, scope: bytes, digest: bytes, blob: CachedBlob) -> None:
        if self.get(scope, digest) is None:
            self.make_room(blob.size)
            self._blobs[scope, digest] = blob
            self._used += cost([blob.size])
