"""Stores the claims and results of tool calls. Temporal may deliver an activity twice; a claim starts the body once."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlmodel import Session

from retinue_registry.common import unicode
from retinue_registry.common.system import now
from retinue_registry.records.files import FileInfo
from retinue_registry.records.runs import ALREADY_ENDED, Outcome, RunError, ToolFailure
from retinue_registry.store.approvals import approvals
from retinue_registry.store.content import files, texts
from retinue_registry.store.sql import observations
from retinue_registry.store.sql.tables import RunRow, ToolCallRow
from retinue_registry.store.tree import call_rows, events, run_state

_LONGEST_DETAIL = 20_000
_LONGEST_CAUSE = 2000


@dataclass(frozen=True)
class ToolOutcome:
    """How a tool call ended."""

    text: str
    """The text that the model reads as the call's result."""
    failure: ToolFailure | None = None
    detail: str | None = None
    """The cause of a failure, which only the operator reads."""
    is_json: bool = False
    files: Sequence[FileInfo] = ()
    """The uploaded files whose handles appear in `text`."""


def find(session: Session, key: str) -> ToolCallRow | None:
    """Return the row of a call whose body has started or that has a result, and `None` for any other call."""
    row = call_rows.find(session, key)
    return row if row and (row.starts or row.result is not None) else None


def claim(session: Session, run_id: str, key: str, tool: str, retries: int) -> int | Outcome | None:
    """Claim the right to start a tool's body once, and return the number of that start, counting from 1.

    Return `None` if the call already has a result or has no retries left. Return the run's stop reason if the run has
    to stop.
    """
    state = run_state.lock(session, run_id)
    if reason := state.stop_reason:
        return reason
    row = call_rows.get_or_add(session, state.run, key)
    if row.starts > retries or row.result is not None:
        return None
    row.starts, row.started_at = row.starts + 1, row.started_at or now()
    events.add(session, state.run, "tool.started", tool=tool, attempt=row.starts)
    return row.starts


def claim_for_workflow(session: Session, run_id: str, key: str, request: str) -> None:
    """Store `request`, the id of the workflow's request for which the tool call's latest start was counted.

    If the same request arrives again, the workflow never got our reply, so no further start is counted.
    """
    call_rows.get_or_add(session, session.get_one(RunRow, run_id), key).claimed_by = request


def finish(
    session: Session, run_id: str, key: str, tool: str, outcome: ToolOutcome, asked: bool
) -> ToolCallRow | Outcome:
    """Store a tool call's result, unless the call already has one, and return the call's row.

    If the run has ended, drop the result and return the run's stop reason. `asked` says that the call needed an
    approval, which telemetry then reports.
    """
    state = run_state.lock(session, run_id)
    if state.has_ended:
        return state.stop_reason or ALREADY_ENDED
    row = call_rows.get_or_add(session, state.run, key)
    if row.result is None:
        if asked:
            approvals.acknowledge(session, state.run, key)
        row.result, row.is_json = texts.put(session, row.root_id, outcome.text), outcome.is_json
        files.link(session, state.tree, outcome.files)
        observations.add(session, observations.ToolCalled(state.run, tool, row))
        if outcome.failure:
            cause = " ".join([outcome.text, *(outcome.detail or "").splitlines()[-1:]])
            row.failure = RunError(code=outcome.failure, message=unicode.well_formed(cause)[:_LONGEST_CAUSE])
            events.add(session, state.run, "tool.failed", tool=tool, **_failure_details(outcome))
        else:
            events.add(session, state.run, "tool.completed", tool=tool)
    return row


def note_retry(session: Session, run_id: str, tool: str, attempt: int, outcome: ToolOutcome) -> None:
    """Log a `tool.retrying` event for a failed attempt, unless the run has ended."""
    if not (state := run_state.lock(session, run_id)).has_ended:
        events.add(session, state.run, "tool.retrying", tool=tool, attempt=attempt, **_failure_details(outcome))


def _failure_details(failure: ToolOutcome) -> dict[str, str | None]:
    return {"reason": failure.failure, "error": unicode.well_formed(failure.detail or failure.text)[-_LONGEST_DETAIL:]}
