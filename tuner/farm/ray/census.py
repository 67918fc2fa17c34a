"""A cluster's CPUs, and how the tunes that build on it divide them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Census:
    cpus: int
    free_cpus: int
    # The other tunes that have builders, or wait for some: those that began before this one, and after it.
    earlier_tunes: int = 0
    later_tunes: int = 0

    @property
    def other_tunes(self) -> int:
        return self.earlier_tunes + self.later_tunes

    @property
    def share(self) -> int:
        """This tune's CPUs. Every tune works out its own, and they add up to the cluster's."""
        each, left_over = divmod(self.cpus, self.other_tunes + 1)
        return each + (self.earlier_tunes < left_over)
