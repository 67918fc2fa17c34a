"""Noticing that weights have changed since they were packed, without reading them all in each call.

Three signs are watched, since each misses some writes:

- A tensor's version counts writes in place, but not those through `.data`.
- Memory that is marked copy-on-write loses the mark when PyTorch hands it to any writer. With no second owner
  nothing is copied. Only memory that PyTorch allocated itself can be marked, so not a mapped file.
- A few words of each weight are compared, which shows any write that covers the whole of it. This is left out
  on a GPU, where reading them would make each call wait.

An operator may take memory for writing and then only read it, so a sign is confirmed by the weight's digest.
"""

import ctypes
import hashlib
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter
from typing import ClassVar

import numpy as np
import torch

from ...runtime.module.arguments import Array
from ...runtime.module.weights import in_parallel
from ...runtime.pytorch.memory import address_of

_SAMPLES = 16
_WORD = 8
_is_marked = torch._C._is_cow_tensor
_version = attrgetter("_version")


class _Markings:
    """Several graphs may share a weight. One that marks it again must not hide a write from the others."""

    total = 0
    #: For each storage, what the total was when it was last marked.
    latest: ClassVar = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()


def addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(address_of, weights))


def digests(weights: Sequence[torch.Tensor]) -> list[bytes]:
    return in_parallel(_digest, [each.detach().cpu() if each.is_cuda else each for each in weights])


def _digest(weight: torch.Tensor) -> bytes:
    return hashlib.sha256(_memory(weight).data).digest()


class WeightWatch:
    """Its methods take weights at the same `addresses` as the first ones. It keeps none of them alive."""

    def __init__(self, weights: Sequence[torch.Tensor], first_digests: Sequence[bytes]) -> None:
        """No weight may be empty."""
        self._digests = first_digests
        self._has_version = [not each.is_inference() for each in weights]
        self._is_sampled = np.array([not each.is_cuda for each in weights], bool)
        sampled = list(compress(weights, self._is_sampled))
        starts = np.array(addresses(sampled), np.int64).reshape(-1, 1)
        lengths = np.array([len(_memory(each)) for each in sampled], np.int64).reshape(-1, 1)
        # One array spans all the weights, so that one call reads every sample.
        words = (starts + (lengths - 1) * np.arange(_SAMPLES) // (_SAMPLES - 1)) // _WORD
        first, last = (int(words.min()), int(words.max())) if sampled else (0, -1)
        self._span = _bytes_at(first * _WORD, (last + 1 - first) * _WORD).view(np.uint64)
        self._sampled = words - first
        self._note(weights)

    @property
    def is_orphaned(self) -> bool:
        """Whether one of the weights has been freed."""
        return any(storage() is None for storage in self._storages)

    def is_quiet(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether there is no sign of a write."""
        return (
            self._markings == _Markings.total
            and all(map(_is_marked, compress(weights, self._is_markable)))
            and list(map(_version, compress(weights, self._has_version))) == self._versions
            and self._span.take(self._sampled).tobytes() == self._samples.tobytes()
        )

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The positions of the weights that have other values now. If there are none, the signs are reset."""
        versions, resampled = iter(self._versions), np.zeros(len(weights), bool)
        resampled[self._is_sampled] = (self._span.take(self._sampled) != self._samples).any(axis=1)
        suspects = [
            position
            for position, each in enumerate(weights)
            if (self._has_version[position] and next(versions) != each._version)
            or (self._is_markable[position] and not _is_marked(each))
            or _Markings.latest.get(each.untyped_storage(), 0) > self._markings
            or resampled[position]
        ]
        found = digests([weights[position] for position in suspects])
        changed = [at for at, digest in zip(suspects, found, strict=True) if digest != self._digests[at]]
        if not changed:
            self._note(weights)
        return changed

    def _note(self, weights: Sequence[torch.Tensor]) -> None:
        self._storages = [weakref.ref(each.untyped_storage()) for each in weights]
        self._is_markable = list(map(_mark, weights))
        self._markings = _Markings.total
        self._versions = list(map(_version, compress(weights, self._has_version)))
        self._samples = self._span.take(self._sampled)


def _mark(weight: torch.Tensor) -> bool:
    if not _is_marked(weight):
        with suppress(RuntimeError):
            torch._lazy_clone(weight)  # The clone is dropped at once, and the mark stays.
            _Markings.total += 1
            _Markings.latest[weight.untyped_storage()] = _Markings.total
    return bool(_is_marked(weight))


def _memory(weight: torch.Tensor) -> Array:
    """From its first element to its last. Asking PyTorch for an array would count as a write."""
    elements = 1 + sum(
        (extent - 1) * stride for extent, stride in zip(weight.shape, weight.stride(), strict=True)
    )
    return _bytes_at(address_of(weight), elements * weight.element_size())


def _bytes_at(address: int, count: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)
