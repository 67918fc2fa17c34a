"""Gathers what the page shows of a whole model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...units import byte_size, duration
from ..models import ModelSummary, StepSummary
from .chart import BOTTOM, LEFT, RIGHT, TOP, Chart, Marker, TrialPoint, chart, round_values


@dataclass(frozen=True)
class KernelRow:
    """A distinct kernel, with the sums over its uses."""

    name: str
    task: int
    uses: int
    # The nodes of each use.
    nodes: list[str]
    operations: int
    seconds: float | None
    share: float | None
    # The roofline's time over the kernel's, at most 1; and which roof that is.
    efficiency: float | None
    bound: str


@dataclass(frozen=True)
class MemoryBar:
    x: float
    y: float
    width: float
    label: str


@dataclass(frozen=True)
class MemoryChart:
    bars: list[MemoryBar]
    x_ticks: list[Marker]
    y_ticks: list[Marker]


@dataclass(frozen=True)
class ModelSection:
    # That of the latest run.
    summary: ModelSummary
    seconds: float
    wall: float
    chart: Chart
    kernels: list[KernelRow]
    memory: MemoryChart


def model_sections(summaries: Sequence[ModelSummary]) -> list[ModelSection]:
    """One for each model and key, the one that was tuned last first."""
    runs: dict[tuple[str, str], list[ModelSummary]] = defaultdict(list)
    for summary in reversed(summaries):
        runs[summary.identity, summary.key].insert(0, summary)
    return [_section(each) for each in runs.values()]


def _section(runs: Sequence[ModelSummary]) -> ModelSection:
    # Runs are laid end to end. A machine's speed drifts, so each time is drawn by its ratio to the untuned
    # model's time beside it, on the scale of the latest race.
    estimates, measured, wall = list[TrialPoint](), list[TrialPoint](), 0.0
    latest, scale = runs[-1], runs[-1].untuned_seconds
    for run in runs:
        # A later run starts by profiling the untuned model again, which is no step back.
        history, start = run.history[1:] if estimates else run.history, run.history[0][1]
        estimates += [TrialPoint(wall + elapsed, scale * seconds / start, "") for elapsed, seconds in history]
        wall += run.history[-1][0]
        if run.seconds:
            label = f"measured: {duration(run.seconds)}, and untuned {duration(run.untuned_seconds)}"
            measured.append(TrialPoint(wall, scale * run.seconds / run.untuned_seconds, label))
    untuned = TrialPoint(estimates[0].elapsed, scale, f"untuned: {duration(scale)}")
    return ModelSection(
        summary=latest,
        seconds=latest.seconds or latest.history[-1][1],
        wall=wall,
        chart=chart([untuned, *measured], line=estimates),
        kernels=_kernels(latest),
        memory=_memory(latest.steps),
    )


def _kernels(summary: ModelSummary) -> list[KernelRow]:
    uses: dict[str, list[StepSummary]] = defaultdict(list)
    for step in summary.steps:
        uses[step.kernel].append(step)
    total = sum(step.seconds or 0.0 for step in summary.steps)
    rows = []
    for name, steps in uses.items():
        seconds, operations = (
            sum(step.seconds or 0.0 for step in steps),
            sum(step.operations for step in steps),
        )
        efficiency, bound = None, ""
        if summary.roofline and seconds:
            computing, moving = summary.roofline.seconds(operations, sum(step.bytes_moved for step in steps))
            efficiency = min(1.0, max(computing, moving) / seconds)
            bound = "compute" if computing > moving else "memory"
        nodes = [", ".join(step.nodes) for step in steps]
        share = seconds / total if total else None
        rows.append(
            KernelRow(
                name, steps[0].task, len(steps), nodes, operations, seconds or None, share, efficiency, bound
            )
        )
    return sorted(rows, key=lambda row: (row.seconds or 0.0, row.operations), reverse=True)


def _memory(steps: Sequence[StepSummary]) -> MemoryChart:
    high = 1.06 * max([100, *(step.live_bytes for step in steps)])
    width = (RIGHT - LEFT) / max(len(steps), 1)

    def y(size: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * size / high, 1)

    def bar(number: int, step: StepSummary) -> MemoryBar:
        label = f"step {number}, {step.kernel}: {byte_size(step.live_bytes)}; {', '.join(step.nodes)}"
        return MemoryBar(round(LEFT + number * width, 2), y(step.live_bytes), round(0.88 * width, 2), label)

    numbers = [round(each) for each in round_values(0, max(len(steps), 7)) if each < len(steps)]
    return MemoryChart(
        bars=[bar(number, step) for number, step in enumerate(steps)],
        x_ticks=[Marker(round(LEFT + (number + 0.44) * width, 1), BOTTOM, str(number)) for number in numbers],
        y_ticks=[Marker(LEFT, y(size), byte_size(size)) for size in round_values(0, high)],
    )
