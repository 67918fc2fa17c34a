"""What `kernelfarm tune` prints about a model, while it runs and at its end."""

from collections import Counter
from collections.abc import Iterator

from ...runtime.text import table
from ...tuner.models.kernels import KernelTask
from ...tuner.models.state import ModelState
from ...tuner.records.rows import is_disturbed
from ...tuner.units import count, duration, figure
from ..summary import failure_lines, task_json

_KERNELS_LISTED = 8
_EMULATED = " (emulated: not a real device's time)"


def model_progress(state: ModelState) -> str:
    so_far = f"about {duration(state.estimate)}, " if state.estimate else ""
    emulated = "emulated, " if state.estimate and state.mode == "emulated" else ""
    return f"{so_far}{emulated}{count(state.trials, 'trial')}, {state.activity}"


def model_lines(state: ModelState) -> Iterator[str]:
    steps = len(state.partition.calls)
    yield f"{state.name}: {count(steps, 'step')}, {count(len(state.tasks), 'distinct kernel')}"
    yield f"  target    {state.key}: {state.target}, {count(state.threads, 'thread')}, {state.mode}"
    note = _EMULATED if state.mode == "emulated" else ""
    if state.final and state.untuned:
        timing, before = state.final.timing, state.untuned.timing.seconds
        spread = "" if timing.spread is None else f", spread {timing.spread:.1%}"
        yield f"  best      {duration(timing.seconds)}{note}{spread}"
        yield from (
            f"            {duration(seconds)} at {sizes}" for sizes, seconds in timing.seconds_at.items()
        )
        if state.final is state.untuned:
            yield f"  speed-up  none, so the untuned model is kept: {state.rejection or 'no kernel improved'}"
        else:
            yield f"  speed-up  {figure(before / timing.seconds)}x the untuned model ({duration(before)})"
        error = (
            "" if timing.verdict.error is None else f", to {timing.verdict.error:.1e} of the largest value"
        )
        yield f"  checked   the whole model against the reference{error}"
    elif state.estimate:
        yield f"  best      about {duration(state.estimate)}{note}, estimated from its kernels"
    if state.final and is_disturbed(state.final.timing.spread):
        yield "  disturbed other work on the device makes these figures unreliable"
    if state.unchecked:
        yield f"  unchecked {state.unchecked}"
    tuned = f"{state.trials:,}, on {count(sum(task.trials > 0 for task in state.tasks), 'kernel')}"
    unmeasured = f"; {count(state.unmeasured, 'kernel')} unmeasured" if state.unmeasured else ""
    if state.host_schedules:
        time = f", {duration(state.host_seconds)} with the copies" if state.host_seconds else ""
        yield f"  on CPU    {count(len(state.host_schedules), 'kernel')}, not tuned here{time}"
    yield f"  trials    {tuned}{unmeasured}"
    yield from failure_lines(
        sum((task.failures for task in state.tasks), Counter()),
        {
            cause: f"{task.stored.workload.name}: {text}"
            for task in state.tasks
            for cause, text in task.examples.items()
        },
    )
    if state.untuned:
        yield from (f"  {line}" for line in _kernel_table(state))


def model_json(state: ModelState) -> dict[str, object]:
    timing = state.final.timing if state.final else None
    return {
        "model": state.name,
        "key": state.key,
        "target": state.target.identity,
        "threads": state.threads,
        "mode": state.mode,
        "best_seconds": timing and timing.seconds,
        "seconds_at": timing and timing.seconds_at,
        "untuned_seconds": state.untuned and state.untuned.timing.seconds,
        "estimated_seconds": state.estimate,
        "spread": timing and timing.spread,
        "error": timing and timing.verdict.error,
        "unchecked": state.unchecked,
        "trials": state.trials,
        "unmeasured": state.unmeasured,
        "kernels": [{**task_json(task), "uses": task.weight} for task in state.tasks],
    }


def _kernel_table(state: ModelState) -> list[str]:
    def seconds(task: KernelTask) -> float:
        return (task.weight * state.final.seconds_of(task) if state.final else 0.0) or task.seconds_in_model

    total = sum(map(seconds, state.tasks)) or 1.0
    rows = [
        (
            task.stored.workload.name,
            str(task.weight),
            duration(seconds(task)),
            f"{seconds(task) / total:.0%}",
            str(task.trials),
        )
        for task in sorted(state.tasks, key=seconds, reverse=True)[:_KERNELS_LISTED]
    ]
    others = [f"and {len(state.tasks) - len(rows)} more"] if len(state.tasks) > len(rows) else []
    return [*table([("kernel", "uses", "time", "share", "trials"), *rows], "<>>>>"), *others]
