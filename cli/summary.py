"""What `kernelfarm tune` prints at its end."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ..rpc.transport.text import printable
from ..tuner.run.run import Outcome
from ..tuner.run.task import Task
from ..tuner.units import count, duration, figure, rate

_EXAMPLE_CHARACTERS = 200


def describe(outcome: Outcome, db: object, results: Iterable[str]) -> str:
    lines = list(results)
    ending = "interrupted after " if outcome.interrupted else ""
    lines.append(
        f"{ending}{count(outcome.trials, 'trial')} in {duration(outcome.wall_seconds)}, stored in {db}"
    )
    return "\n".join(map(printable, lines))


def to_json(outcome: Outcome, results: list[dict[str, object]]) -> dict[str, object]:
    return {
        "trials": outcome.trials,
        "failures": outcome.failures,
        "wall_seconds": outcome.wall_seconds,
        "first_result_seconds": outcome.first_result_seconds,
        "spent_seconds": outcome.spent,
        "devices": outcome.devices,
        "interrupted": outcome.interrupted,
        "error": outcome.error and str(outcome.error),
        "results": results,
    }


def speed(task: Task) -> str:
    assert task.best
    seconds, workload = task.best.seconds, task.stored.workload
    if task.stored.mode == "emulated":
        return f"{duration(seconds)} (emulated: not a real device's time)"
    return duration(seconds) + (f", {rate(workload, seconds)}" if workload.operations else "")


def task_lines(task: Task) -> Iterator[str]:
    stored, best, baseline = task.stored, task.best, task.baseline
    yield str(stored.workload)
    yield f"  target    {task.key}: {stored.target}, {count(stored.threads, 'thread')}, {stored.mode}"
    if best:
        yield f"  best      {speed(task)}" + ("" if best.spread is None else f", spread {best.spread:.1%}")
    for sizes, seconds in task.seconds_at.items():
        yield f"            {duration(seconds)} at {sizes}"
    if best and baseline:
        bound = "at least " if baseline.at_least else ""
        yield f"  speed-up  {bound}{figure(baseline.speed_up(task.leaders))}x the plain schedule"
    if task.is_disturbed:
        yield "  disturbed other work on the device makes these figures unreliable"
    if task.unchecked:
        yield f"  unchecked {task.unchecked}"
    notes = [
        f"{task.trials:,}" + (f" ({_counts(task.devices)})" if len(task.devices) > 1 else ""),
        f"resumed from {task.resumed:,}" if task.resumed else "",
        f"{count(task.duplicates, 'duplicate')} skipped" if task.duplicates else "",
        "the space is used up" if task.exhausted else "",
    ]
    yield f"  trials    {'; '.join(filter(None, notes))}"
    yield from failure_lines(task.failures, task.examples)


def failure_lines(failures: Counter[str], examples: Mapping[str, str]) -> Iterator[str]:
    yield f"  failures  {_counts(failures) or 'none'}"
    for cause, example in examples.items():
        yield f"            {cause}: {_shortened(example)}"


def _shortened(text: str) -> str:
    """One line that keeps both ends, since a message ends with its device."""
    line, half = " ".join(text.split()), _EXAMPLE_CHARACTERS // 2
    return line if len(line) <= _EXAMPLE_CHARACTERS else f"{line[:half]} ... {line[-half:]}"


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {number:,}" for name, number in counts.most_common())


def task_json(task: Task) -> dict[str, object]:
    stored, best, baseline = task.stored, task.best, task.baseline
    is_real = best and stored.mode != "emulated"
    return {
        "workload": stored.workload.name,
        "key": task.key,
        "target": stored.target.identity,
        "threads": stored.threads,
        "mode": stored.mode,
        "record": best and best.record,
        "best_seconds": best and best.seconds,
        "seconds_at": task.seconds_at,
        "spread": best and best.spread,
        "gflops": stored.workload.operations / best.seconds / 1e9 if best and is_real else None,
        "speedup": baseline.speed_up(task.leaders) if best and baseline else None,
        "speedup_is_lower_bound": baseline and baseline.at_least,
        "disturbed": task.is_disturbed,
        "unchecked": task.unchecked,
        "failure_examples": task.examples,
        "trials": task.trials,
        "resumed": task.resumed,
        "duplicates": task.duplicates,
    }
