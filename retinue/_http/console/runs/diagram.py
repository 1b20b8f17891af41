"""A flow's definition as nested boxes, each with the states of its step in one run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from retinue_registry.definitions.flows import FlowDefinition, FlowStep
from retinue_registry.definitions.steps import branches_of


@dataclass(frozen=True)
class Box:
    name: str
    kind: str
    subject: str
    """What it calls, asks, waits for or chooses by."""
    states: Counter[str]
    """A step in a loop has one for each item or round that has reached it."""
    branches: list[tuple[str, list["Box"]]]

    @property
    def state(self) -> str:
        """The one that most needs a look."""
        return next((one for one in ("failed", "running", "cancelled", "completed") if self.states[one]), "")


def diagram_of(flow: FlowDefinition, step_counts: Iterable[tuple[str, str, int]]) -> list[Box]:
    """Return the flow's boxes. Each of `step_counts` is a step's name, a status, and how often the step has it."""
    states = defaultdict[str, Counter[str]](Counter)
    for name, status, count in step_counts:
        states[name][status] += count
    return _boxes(flow.steps, states)


def _boxes(steps: Sequence[FlowStep], states: Mapping[str, Counter[str]]) -> list[Box]:
    return [Box(step.name, step.kind, _subject(step), states[step.name], _branches(step, states)) for step in steps]


def _branches(step: FlowStep, states: Mapping[str, Counter[str]]) -> list[tuple[str, list[Box]]]:
    if step.parallel:
        return [("", _boxes([branch], states)) for branch in step.parallel]
    return [
        (path.removeprefix("cases.") if step.switch else "", _boxes(inner, states))
        for path, inner in branches_of(step).items()
    ]


def _subject(step: FlowStep) -> str:
    if step.repeat:
        return f"until {step.until}, at most {step.max}" if step.until else f"{step.max} rounds"
    return "" if step.kind in ("group", "parallel") else str(getattr(step, step.kind))
