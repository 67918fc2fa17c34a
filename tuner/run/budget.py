"""How several workloads share one budget of trials."""

from collections.abc import Sequence

# Trials that every workload gets before any is favoured, and the stretch over which progress is judged.
WINDOW = 8


def expected_gain(weight: float, best_so_far: Sequence[float], in_flight: int) -> float:
    """The weighted seconds that one more trial is likely to save.

    `best_so_far` is the best time after each trial, infinite until one has passed. The estimate adds the rate
    of recent progress to a hope that fades as trials go by, so a workload that has stalled is still
    revisited, and more often the more time it accounts for.
    """
    trials = len(best_so_far) + in_flight
    if trials < WINDOW or not best_so_far:
        return _URGENT / (1 + trials)
    best = best_so_far[-1]
    if best == float("inf"):
        return 0.0
    earlier = best_so_far[max(0, len(best_so_far) - 1 - WINDOW)]
    recent_rate = (1 - best / earlier) / (WINDOW + in_flight)
    hope = 1 / trials**2
    return weight * best * (recent_rate + hope)


# Above any real gain, so that workloads with too few trials to judge go first, in turn.
_URGENT = 1e30
