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
    """The result that the model read. A value that is not a string stands for its JSON text."""
    is_json: bool = False
    failure: ToolFailure | None = None
    asked: bool = False
    """True if a person was asked to approve the call."""
    caller: str = ""
    """The steps that led to the call, and a digest of the agent's input. It tells equal calls of parallel runs apart.
    """
    ends_run: Outcome | None = None
    """The run's outcome, if the run ended during this call, such as at a deadline or because it could not ask."""


class RecordedEvent(Frozen):
    data: JsonValue = None


class RecordedAnswer(Frozen):
    """The recorded result of a flow's `ask` or `wait_for` step."""

    flow: Name
    step: str
    """The step's key. In a sub-flow, the keys of the steps that lead there come first, separated by slashes."""
    decision: Decision | None = None
    """The decision on an `ask`, or `None` if nobody answered in time."""
    event: RecordedEvent | None = None
    """The event that a `wait_for` received, or `None` if no event arrived in time."""
    by: str | None = None


class RecordedTool(Frozen):
    description: str = ""
    parameters: JsonObject


class CalleeEnds(Frozen):
    completed: int = 0
    failed: int = 0
    """The number of calls to the callee that were refused or did not complete."""


class RecordedFile(Frozen):
    model_config = ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")

    name: str
    media_type: str | None = None
    data: bytes = Field(description="The file's content, in Base64.")
    is_input: bool = True
    """True if the run was started with the file. False if it came from a tool or an earlier run of the conversation."""

    @property
    def file(self) -> File:
        return File(self.data, self.name, self.media_type)


class Recording(Frozen):
    """Everything that a trial needs from a recorded tree, apart from the input."""

    run_id: str | None = None
    name: Name | None = None
    """The name of the root run's agent or flow, if it differs from the name that the eval was given."""
    tenant: Tenant | None = None
    user: str | None = None
    metadata: JsonObject = Field(default_factory=dict)
    budget: Budget = Budget()
    """The budget limits that were overridden when the tree was started."""
    output_schema: JsonObject | None = None
    history: tuple[SentMessage, ...] = ()
    files: tuple[RecordedFile, ...] = ()
    """The tree's files. Only a case saved to a file has them; other trials share the recorded tree's stored files."""
    calls: tuple[RecordedCall, ...] = ()
    answers: tuple[RecordedAnswer, ...] = ()
    mcp_tools: dict[str, RecordedTool] = Field(default_factory=dict)
    """The MCP tools as they were sent to the models, so that a trial need not connect to their servers."""
    callees: dict[str, CalleeEnds] = Field(default_factory=dict)
    cost: float = 0.0


class CaseMetadata(Record):
    """The metadata of an eval case. Fields other than `recording` are the user's own."""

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
    """The filter that selects the recorded trees to use as cases."""

    name: str = Field(description="`name`, `name@version` or `name@label`, of an agent or a flow.")
    from_runs: _CaseCount | None = Field(None, description="How many of the newest trees to use.")
    since: Moment | None = None
    before: Moment | None = None
    status: RunStatus = RunStatus.COMPLETED
    tenant: Tenant | None = None
    user: str | None = None
    callees: bool = Field(False, description="Include trees in which the agent or flow was called.")


class EvalRequest(RunSelection):
    label: LabelName | None = None
    judge: str | None = Field(None, description="An agent that compares each answer with the recorded one.")
    repeat: _CaseCount = 1
    max_cost: Number[Annotated[float, Field(ge=0)]] | None = Field(
        None, description="The most that all trials and the judge may spend, in US dollars."
    )
    concurrency: Number[Annotated[int, Field(ge=1, le=EVAL_CONCURRENCY)]] = 5


class Check(Record):
    """The result of one evaluator for one case. Only the value `False` fails the case."""

    value: bool | int | float | str
    reason: str | None = None


class EvalCase(Record):
    """The result of one case in an eval."""

    name: str
    run_id: str | None
    """The id of the case's trial run, once the trial has started."""
    baseline_id: str | None
    outcome: CaseOutcome | None
    """The case's outcome, or `None` until the case has ended."""
    changed: bool | None
    """True if the answer differs from the recorded answer. `None` if either answer is missing."""
    reason: str | None
    checks: dict[str, Check]
    cost: float
    baseline_cost: float


class ComparedCase(EvalCase):
    """An eval case with both its recorded answer and the trial's answer."""

    number: int
    input: JsonValue
    baseline_output: JsonValue
    output: JsonValue
    seconds: float


class Eval(Record):
    """An evaluation of an agent or a flow on many cases, with each case's outcome."""

    id: str
    name: str
    label: str | None
    status: EvalStatus
    total: int
    passed: int
    failed: int
    diverged: int
    cost: float
    """The cost of the trials and the judge, in US dollars."""
    baseline_cost: float
    started_by: str
    created_at: datetime
    ended_at: datetime | None
    cases: tuple[EvalCase, ...] = ()
    """The eval's cases. This is empty when the eval is returned in a list."""

    @property
    def ended(self) -> int:
        """The number of cases that have ended."""
        return self.passed + self.failed + self.diverged
