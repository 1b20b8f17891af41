"""Recordings of trees, and the evals that try a new version on them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, JsonValue, field_validator

from retinue_registry.common.limits import EVAL_CASES, EVAL_CONCURRENCY
from retinue_registry.common.names import LabelName, Name, Tenant
from retinue_registry.common.times import Moment
from retinue_registry.definitions.base import Frozen, JsonObject, Number
from retinue_registry.definitions.budget import Budget
from retinue_registry.records.approvals import Decision
from retinue_registry.records.base import Record, Request
from retinue_registry.records.files import File
from retinue_registry.records.runs import Outcome, RunStatus, ToolFailure
from retinue_registry.records.transcripts import SentMessage

CaseOutcome = Literal["passed", "failed", "diverged"]
EvalStatus = Literal["running", "completed", "cancelled"]

DIVERGED = "trial_diverged"

_CaseCount = Number[Annotated[int, Field(ge=1, le=EVAL_CASES)]]


class RecordedCall(Frozen):
    agent: Name
    tool: str = Field(min_length=1)
    args: JsonObject = Field(default_factory=dict)
    result: JsonValue = ""
    """What the model read. A value that is no text stands for its JSON."""
    is_json: bool = False
    failure: ToolFailure | None = None
    asked: bool = False
    """Whether a person was asked to approve it."""
    caller: str = ""
    """The steps that led to it, and a digest of an agent's input. It tells equal calls of parallel runs apart."""
    ends_run: Outcome | None = None
    """How its run ended, if that was during this call: at a deadline, say, or as it was not allowed to ask."""


class RecordedEvent(Frozen):
    data: JsonValue = None


class RecordedAnswer(Frozen):
    """What came of a flow's `ask` or `wait_for`."""

    flow: Name
    step: str
    """Its key. In a sub-flow, the keys of the steps that lead there come first, with slashes."""
    decision: Decision | None = None
    """`None` if nobody answered in time."""
    event: RecordedEvent | None = None
    """`None` if none came in time."""
    by: str | None = None


class RecordedTool(Frozen):
    description: str = ""
    parameters: JsonObject


class CalleeEnds(Frozen):
    completed: int = 0
    failed: int = 0
    """How many of its calls were refused, or did not complete."""


class RecordedFile(Frozen):
    model_config = ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")

    name: str
    media_type: str | None = None
    data: bytes = Field(description="In Base64.")
    is_input: bool = True
    """Whether the start gave it, and not a tool or an earlier run of the conversation."""

    @property
    def file(self) -> File:
        return File(self.data, self.name, self.media_type)


class Recording(Frozen):
    """All that a trial needs of a tree, beside its input."""

    run_id: str | None = None
    name: Name | None = None
    """The root's, where that is not what the eval names."""
    tenant: Tenant | None = None
    user: str | None = None
    metadata: JsonObject = Field(default_factory=dict)
    budget: Budget = Budget()
    """The limits that its start had changed."""
    output_schema: JsonObject | None = None
    history: tuple[SentMessage, ...] = ()
    files: tuple[RecordedFile, ...] = ()
    """Only a saved case has them. Otherwise a trial shares those of the recorded tree."""
    calls: tuple[RecordedCall, ...] = ()
    answers: tuple[RecordedAnswer, ...] = ()
    mcp_tools: dict[str, RecordedTool] = Field(default_factory=dict)
    """As its models were offered them, so that a trial need not reach their servers."""
    callees: dict[str, CalleeEnds] = Field(default_factory=dict)
    cost: float = 0.0


class CaseMetadata(Record):
    """Fields other than `recording` are the user's own."""

    model_config = ConfigDict(extra="allow")

    recording: Recording = Recording()


class Case(Frozen):
    """A case, in the shape that `pydantic-evals` gives it."""

    name: str | None = None
    inputs: JsonValue = None
    expected_output: JsonValue = None
    metadata: CaseMetadata = CaseMetadata()
    evaluators: tuple[JsonValue, ...] = ()

    @field_validator("metadata", mode="before")
    @classmethod
    def _none_is_empty(cls, given: object) -> object:
        return {} if given is None else given


class RunSelection(Request):
    """Which recorded trees become cases."""

    name: str = Field(description="`name`, `name@version` or `name@label`, of an agent or a flow.")
    from_runs: _CaseCount | None = Field(None, description="This many of its newest trees.")
    since: Moment | None = None
    before: Moment | None = None
    status: RunStatus = RunStatus.COMPLETED
    tenant: Tenant | None = None
    user: str | None = None
    callees: bool = Field(False, description="Also the trees in which it was called.")


class EvalRequest(RunSelection):
    label: LabelName | None = None
    judge: str | None = Field(None, description="An agent that compares each answer with the recorded one.")
    repeat: _CaseCount = 1
    max_cost: Number[Annotated[float, Field(ge=0)]] | None = Field(None, description="For all trials and the judge.")
    concurrency: Number[Annotated[int, Field(ge=1, le=EVAL_CONCURRENCY)]] = 5


class Check(Record):
    """What one evaluator gave. Only `False` fails a case."""

    value: bool | int | float | str
    reason: str | None = None


class EvalCase(Record):
    """What came of one case in an eval."""

    name: str
    run_id: str | None
    """Its trial, once that has started."""
    baseline_id: str | None
    outcome: CaseOutcome | None
    """`None` until the case has ended."""
    changed: bool | None
    """Whether the answer differs from the recorded one. `None` if either is missing."""
    reason: str | None
    checks: dict[str, Check]
    cost: float
    baseline_cost: float


class ComparedCase(EvalCase):
    """A case with its two answers."""

    number: int
    input: JsonValue
    baseline_output: JsonValue
    output: JsonValue
    seconds: float


class Eval(Record):
    """One try of an agent or a flow on many cases, with each case's outcome."""

    id: str
    name: str
    label: str | None
    status: EvalStatus
    total: int
    passed: int
    failed: int
    diverged: int
    cost: float
    """Of the trials and the judge, in US dollars."""
    baseline_cost: float
    started_by: str
    created_at: datetime
    ended_at: datetime | None
    cases: tuple[EvalCase, ...] = ()
    """A list of evals leaves them out."""

    @property
    def ended(self) -> int:
        """How many of its cases have ended."""
        return self.passed + self.failed + self.diverged
