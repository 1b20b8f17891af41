"""A call tree as bars on one time axis."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from retinue_registry.common.system import now
from retinue_registry.records.runs import Run, RunStatus, Step

MOST_ROWS = 150
MOST_INCIDENTS = 100
INCIDENTS = ("tool.failed", "tool.retrying", "model.retrying", "step.failed", "child.refused", "child.timed_out")


@dataclass(frozen=True)
class Bar:
    run: Run
    step: str | None
    indent: int
    start: float
    """Where the bar starts, in percent of the axis, like `width` and `deadline`."""
    width: float
    deadline: float | None


@dataclass(frozen=True)
class Timeline:
    bars: list[Bar]
    hidden: int
    began_at: datetime
    length: timedelta

    def place_of(self, time: datetime) -> float:
        return _percent(time - self.began_at, self.length)


def _percent(part: timedelta, whole: timedelta) -> float:
    return round(100 * (part / whole), 2)


def timeline_of(root: Run, total: int | None) -> Timeline:
    """`total` is the number of runs in the tree, if it is known. Some may have been left out of `root`."""
    rows = list(_indented(root, 0))
    length = max(max(run.ended_at or now() for run, _ in rows) - root.created_at, timedelta(milliseconds=1))
    steps = {step.run_id: step.name for run, _ in rows for step in all_steps(run.steps)}

    def at(time: datetime) -> float:
        return _percent(time - root.created_at, length)

    def bar(run: Run, indent: int) -> Bar:
        start, deadline = at(run.created_at), at(run.deadline_at) if run.deadline_at else None
        width = max(at(run.ended_at or now()) - start, 0.5)
        return Bar(
            run, steps.get(run.id), indent, min(start, 99.5), width, deadline if deadline and deadline <= 100 else None
        )

    # Of a long tree, the runs that did not complete are the ones to see.
    shown = {
        run.id
        for run, _ in sorted(rows, key=lambda row: bool(row[1]) and row[0].status is RunStatus.COMPLETED)[:MOST_ROWS]
    }
    bars = [bar(run, indent) for run, indent in rows if run.id in shown]
    return Timeline(bars, (total or len(rows)) - len(shown), root.created_at, length)


def _indented(run: Run, indent: int) -> Iterator[tuple[Run, int]]:
    yield run, indent
    for child in run.children:
        yield from _indented(child, indent + 1)


def all_steps(steps: tuple[Step, ...]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from all_steps(step.steps)
