"""The task scheduler: which of several workloads gets the next trial."""

from collections.abc import Sequence

# The warm-up trials that every workload gets, and the number of recent trials over which progress is
# measured.
WINDOW = 8


def expected_gain(weight: float, best_so_far: Sequence[float], in_flight: int) -> float:
    """The weighted seconds that one more trial is likely to save.

    `best_so_far` is the best time after each trial, infinite until one has passed. The estimate is the recent
    rate of improvement plus an exploration term that decays with the number of trials. So a workload that has
    stalled is still revisited, and more often the more of the total time it takes.
    """
    trials = len(best_so_far) + in_flight
    if trials < WINDOW or not best_so_far:
        return _WARM_UP_GAIN / (1 + trials)
    best = best_so_far[-1]
    if best == float("inf"):
        return 0.0
    earlier = best_so_far[max(0, len(best_so_far) - 1 - WINDOW)]
    recent_rate = (1 - best / earlier) / (WINDOW + in_flight)
    exploration = 1 / trials**2
    return weight * best * (recent_rate + exploration)


def share_of_gain(best_so_far: Sequence[float], other_trials: int) -> float:
    """The share of its own time that one more trial is likely to save a model's kernel.

    There is no warm-up, since a model has many kernels that take no time to speak of. While no kernel is
    improving, each gets trials in proportion to its time. `other_trials` are those stored or in flight.
    """
    recent = [best for best in best_so_far[-1 - WINDOW :] if best < float("inf")]
    trials = len(best_so_far) + other_trials
    recent_rate = (1 - recent[-1] / recent[0]) / WINDOW if recent else 0.0
    return recent_rate + _EXPLORATION / (trials + WINDOW / 2)


# The share of a stalled kernel's time that as many trials again are hoped to save.
_EXPLORATION = 0.2
# Above any real gain, so that workloads with too few trials to judge go first, round robin.
_WARM_UP_GAIN = 1e30
