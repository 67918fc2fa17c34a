"""The variants that a run chose for a model's kernels, as its database keeps them."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ...compiler import Workload
from ...compiler.graph.partition import Partition
from ...compiler.variants.choices import shortlists
from ...runtime.targets.target import Target
from .models import model_identity
from .records import Records
from .rows import VARIANTS
from .writer import RecordWriter


class Variants:
    """The definitions that each kernel of a model may have on a target."""

    def __init__(self, partition: Partition, target: Target) -> None:
        self.partition, self._target = partition, target
        self.shortlists = shortlists(partition, target)

    def of(self, kernel: Workload) -> list[Workload]:
        """Its own definition is among them: that may be scheduled by hand, or be the only right one."""
        shortlist = self.shortlists[kernel]
        return list(dict.fromkeys([*shortlist.trusted, kernel, *filter(None, [shortlist.approximate])]))

    def applied(self, chosen: Mapping[Workload, Workload]) -> Partition:
        """The model with these variants, and otherwise with the estimate's favourites."""
        return self.partition.with_variants(
            {kernel: [chosen.get(kernel, each.trusted[0])] for kernel, each in self.shortlists.items()}
        )

    def store(
        self, records: RecordWriter, run: int, threads: int, chosen: Mapping[Workload, Workload]
    ) -> None:
        hashes = {kernel.structural_hash: variant.structural_hash for kernel, variant in chosen.items()}
        records.set_document(VARIANTS, self._key(threads), run, {"weights": self._checksum, "chosen": hashes})

    def stored(self, records: Records, threads: int) -> dict[Workload, Workload]:
        """The latest run's choices. An approximate variant holds only for the weights it was tried on."""
        documents = records.documents(VARIANTS, self._key(threads), decode=_decoded)
        weights, hashes = next(reversed(documents.values()), (0, dict[str, str]()))
        return {
            kernel: variant
            for kernel, shortlist in self.shortlists.items()
            for variant in self.of(kernel)
            if hashes.get(kernel.structural_hash) == variant.structural_hash
            and (variant is not shortlist.approximate or weights == self._checksum)
        }

    def _key(self, threads: int) -> str:
        # A strict run has fewer contenders, so its choices must not settle another's.
        mode = f"strict {VARIANTS}" if self.partition.is_strict else VARIANTS
        return model_identity(self.partition.workloads, self._target, threads, mode)

    @cached_property
    def _checksum(self) -> int:
        checksum = 0
        for weight in self.partition.weights.values():
            checksum = zlib.crc32(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data, checksum)
        return checksum


def _decoded(document: Mapping[str, Any]) -> tuple[int, dict[str, str]]:
    return int(document["weights"]), dict(document["chosen"])
