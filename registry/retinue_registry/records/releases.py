"""Labels, and the rollouts that give them a share of the traffic."""

from datetime import datetime, timedelta
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from retinue_registry.common.durations import Duration
from retinue_registry.common.errors import Finding
from retinue_registry.common.limits import LONGEST_EXPIRY
from retinue_registry.definitions.base import Number, PositiveCount
from retinue_registry.records.base import Record, Request

LabelStatus = Literal["open", "released", "rolled_back"]
RolloutStatus = Literal["running", "stopped", "released"]
Unit = Literal["conversation", "user"]
Percent = Number[Annotated[float, Field(gt=0, le=100)]]

STOPPING_EVIDENCE = 20
"""A label that is no worse reaches this in at most one rollout of 20."""


class Label(Record):
    """A set of versions that is saved, and is tried, released and taken back as a whole."""

    name: str
    status: LabelStatus
    versions: dict[str, int]
    based_on: dict[str, int]
    """For each of those names, the version that the label's would replace, or has. 0 stands for none."""

    author: str
    updated_at: datetime


class RolledBackLabel(Label):
    warnings: tuple[Finding, ...]
    """`pinned_callers`, for each agent that some callers still reach at another version."""

    @field_serializer("warnings")
    def _as_json(self, warnings: tuple[Finding, ...]) -> list[dict[str, str]]:
        return [warning.as_json() for warning in warnings]


class RolloutPlan(Request):
    percent: Percent | None = Field(None, description="The share of new trees, until it is stopped or released.")
    steps: tuple[Percent, ...] = Field((), max_length=20, description="Shares to ramp through, before a release.")
    by: Unit = Field("conversation", description="What stays on one side. A tree that has none is its own unit.")
    min_runs: PositiveCount = Field(50, description="How many units have to end on the label in each step.")
    hold: Duration = Field(timedelta(hours=1), description="How long each step lasts at least.")

    @field_validator("steps", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return given.replace("%", "").replace(",", " ").split() if isinstance(given, str) else given

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (self.percent is None) == (not self.steps):
            raise ValueError("Give either a percent, such as 10, or steps, such as 5,25,50.")
        if any(later <= earlier for earlier, later in pairwise(self.steps)):
            raise ValueError("Each step must be larger than the one before, as in 5,25,50.")
        if not timedelta() <= self.hold <= LONGEST_EXPIRY:
            raise ValueError("hold must be from 0 to 10 years.")
        return self


class Arm(Record):
    """The units on one side that have ended, and that ran an agent which the label covers."""

    units: int
    bad: int
    cost_per_unit: float | None
    median_seconds: float | None
    """Of the latest 1,000 trees."""


class Arms(Record):
    current: Arm
    label: Arm


class Checkpoint(Record):
    """Each side's counts at one moment, as units and bad units."""

    time: datetime
    current: tuple[int, int]
    label: tuple[int, int]


class Rollout(Record):
    """A label's share of the new trees, and how both sides have done."""

    label: str
    status: RolloutStatus
    percent: float
    reason: str | None
    """Why it has this status or this percent."""

    arms: Arms
    evidence: float
    """That the label is worse. It starts at 1, and the rollout stops at 20."""

    plan: RolloutPlan
    started_at: datetime
    ended_at: datetime | None
