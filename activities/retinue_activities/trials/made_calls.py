"""Collecting the tool calls and the answers that led to a stored run's result.

If a resume did some work again, only the last time that the work was done is included.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast, get_args

from pydantic_ai.messages import ModelResponse
from sqlmodel import Session, col, select

from retinue_activities.flows.waits import EVENT_TIMED_OUT
from retinue_activities.model.callee_tools import BACKGROUND_TOOLS
from retinue_activities.tool_calls import outcomes
from retinue_activities.tool_calls.replay import caller_of
from retinue_activities.tools.arguments import raw_arguments
from retinue_activities.transcripts import transcript
from retinue_registry.common import json_values
from retinue_registry.records.approvals import ApprovalStatus
from retinue_registry.records.runs import Outcome, StepStatus, ToolFailure
from retinue_registry.records.trials import RecordedAnswer, RecordedCall, RecordedEvent
from retinue_registry.store.approvals import approvals
from retinue_registry.store.content import messages, texts
from retinue_registry.store.runs import runs, tool_calls
from retinue_registry.store.runs.steps import StepRows, call_key
from retinue_registry.store.sql.tables import RunRow, StepRow
from retinue_registry.store.tree import carry_over, run_state

# A trial checks its own budget and validates its own arguments, so those two failures are not replayed.
# Nor are refused calls to agents, whose codes are not in `ToolFailure`.
_REPLAYED_FAILURES = set(get_args(ToolFailure)) - {"run_budget_exceeded", "invalid_arguments"}
_CODES_THAT_INTERRUPT_A_CALL = (
    "sub_agent_approval_refused",
    "child_deadline_exceeded",
    "wait_timeout_exceeded",
    "run_cancelled",
)


@dataclass(frozen=True)
class MadeCall:
    """One tool call that a run made, or one answer that a flow's `ask` or `wait_for` step received."""

    run_id: str
    time: datetime
    call: RecordedCall | None = None
    answer: RecordedAnswer | None = None


def calls_under_run(session: Session, run: RunRow, from_turn: int | None = None) -> Iterator[MadeCall]:
    """Yield the tool calls made by this run, by the earlier runs that it resumes, and by all their descendants.

    What flows' `ask` and `wait_for` steps received is yielded too. For an agent's run, `from_turn` keeps only the calls
    that a fork (a copy of the run that continues from that turn) would have to make again.
    """
    chain = _resume_chain(session, run)
    if run.kind == "flow":
        for row in StepRows(session, run.id).own_or_resumed().all():
            yield from calls_of_step(session, run, row)
        return
    for link in chain if from_turn is None else [run]:
        yield from _calls_of_turns(session, link, from_turn or 1, run.outcome if link is run else None)
    for key, child in latest_callees(session, run).items():
        restarts = child.task and (child.outcome is None or child.interrupted)
        if from_turn is None or restarts or messages.is_from_turn_on(key, run.id, from_turn):
            yield from calls_under_run(session, child)


def calls_of_step(session: Session, run: RunRow, row: StepRow) -> Iterator[MadeCall]:
    """Yield the tool calls made by one step of a flow and by its child runs, and what `ask` or `wait_for` steps got.

    If the flow was resumed and ran the step again, only the attempts of the last resume that ran it are included.
    """
    if row.status == StepStatus.SKIPPED or not row.attempts:
        return
    if row.child_id and (child := runs.find(session, row.child_id)):
        of_step = select(RunRow).where(col(RunRow.call_key).in_(_attempt_keys(row, str(child.parent_id))))
        for attempt in [child] if child.kind == "flow" else session.exec(of_step).all():
            yield from calls_under_run(session, attempt)
    elif row.kind == "tool":
        chain = _resume_chain(session, run)
        tried = [one for one in chain if tool_calls.find(session, _attempt_keys(row, one.id)[-1])]
        for maker in (one for one in chain if tried and one.root_id == tried[-1].root_id):
            yield from _calls_of_tool_step(session, maker, row)
    elif row.kind in ("ask", "wait_for") and (answer := _recorded_answer(session, run, row)):
        yield MadeCall(run.id, run.created_at, answer=answer)


def _resume_chain(session: Session, run: RunRow) -> list[RunRow]:
    """Return the runs that this run resumes, oldest first, followed by the run itself."""
    return [one for run_id in carry_over.resume_chain(session, run.id) if (one := runs.find(session, run_id))]


def latest_callees(session: Session, run: RunRow) -> dict[str, RunRow]:
    """Map the key of each call to an agent or flow to the child run that was most recently started for that call.

    This covers the children of this run and of the earlier runs that it resumes.
    """
    query = select(RunRow).where(col(RunRow.parent_id).in_(carry_over.resume_chain(session, run.id)))
    oldest_first = session.exec(query.order_by(col(RunRow.created_at), col(RunRow.number)))
    return {str(child.call_key): child for child in oldest_first}


def _attempt_keys(row: StepRow, run_id: str) -> list[str]:
    """Return the call key that each attempt of the step has in the run `run_id`, in order."""
    return [call_key(row, attempt, run_id) for attempt in range(1, row.attempts + 1)]


def _calls_of_turns(session: Session, run: RunRow, first: int, ending: Outcome | None) -> Iterator[MadeCall]:
    """Yield the tool calls that an agent's run made from the turn `first` on.

    All calls of a turn get the time of the earliest, so that sorting by time keeps the model's order. `ending` is the
    run's outcome, which is recorded with any call that it interrupted.
    """
    started_at, caller = run.created_at, caller_of(run_state.read(session, run.id))
    for turn in range(first, run.turn + 1):
        response = transcript.find(session, response_id := transcript.response_id(run.id, turn))
        ends = ending if ending and turn == run.turn and ending.code in _CODES_THAT_INTERRUPT_A_CALL else None
        found = []
        for at, part in enumerate(response.tool_calls if isinstance(response, ModelResponse) else []):
            key, args = messages.call_key(response_id, at), raw_arguments(part)
            is_tool = ends and not (part.tool_name in BACKGROUND_TOOLS or runs.latest_for_call(session, key))
            if made := _recorded_call(session, run, key, part.tool_name, args, caller, ends if is_tool else None):
                found.append(made)
        started_at = min((time for time, _ in found if time), default=started_at)
        yield from (MadeCall(run.id, started_at, call) for _, call in found)


def _calls_of_tool_step(session: Session, run: RunRow, row: StepRow) -> Iterator[MadeCall]:
    """Yield the tool call of each attempt that this run made at a flow's `tool` step."""
    tool = next((one.step.tool for one in runs.flow_of(session, run).walk() if one.step.name == row.name), None)
    caller = run_state.read(session, run.id).path_of(row.key) if run.parent_id else row.key
    for key in _attempt_keys(row, run.id):
        if tool and (
            made := _recorded_call(session, run, key, tool, texts.get(session, row.input or ""), caller, None)
        ):
            yield MadeCall(run.id, made[0] or run.created_at, made[1])


def _recorded_answer(session: Session, run: RunRow, row: StepRow) -> RecordedAnswer | None:
    """Return the decision, event or timeout that ended an `ask` or a `wait_for` step, or `None` if there was none."""
    where: dict[str, Any] = {"flow": run.name, "step": run_state.read(session, run.id).path_of(row.key)}
    if row.kind == "wait_for":
        if row.extra_fields.get("timed_out") or (row.error and row.error.code == EVENT_TIMED_OUT):
            return RecordedAnswer(**where)
        return (
            RecordedAnswer(**where, event=RecordedEvent(data=texts.value(session, row.output))) if row.output else None
        )
    for one in reversed(_resume_chain(session, run)):
        asked = approvals.find(session, one.id, _attempt_keys(row, one.id)[-1])
        if asked and (asked.decision or asked.status == ApprovalStatus.EXPIRED):
            return RecordedAnswer(**where, decision=asked.decision, by=asked.decided_by)
    return None


def _recorded_call(
    session: Session, run: RunRow, key: str, tool: str, args: str, caller: str, ending: Outcome | None
) -> tuple[datetime | None, RecordedCall] | None:
    """Return the start time of the tool call `key`, and the call with its result in the form that an eval replays.

    Return `None` if there is nothing to replay, as for invalid arguments or a spent budget. `caller` identifies where
    in the tree the call was made. `ending` is the run's outcome, if the run ended during this call's turn. In that case
    a call that never started is returned too, as interrupted and with no time.
    """
    row, failure = tool_calls.find(session, key), "interrupted"
    if (row is None and ending is None) or (row and row.failure and row.failure.code not in _REPLAYED_FAILURES):
        return None
    if row is None or row.result is None:
        result = outcomes.interrupted(tool).text
    else:
        result, failure, ending = texts.get(session, row.result), row.failure.code if row.failure else "", None
    asked = approvals.find(session, run.id, key)
    with suppress(ValueError):  # A call can be denied before its arguments are found to be invalid.
        return row.started_at if row else None, RecordedCall(
            agent=run.name,
            tool=tool,
            args=json_values.loads(args),
            result=result,
            is_json=bool(row and row.is_json),
            failure=cast(ToolFailure, failure) or None,
            asked=bool(asked and not asked.rule_id),
            caller=caller,
            ends_run=ending,
        )
    return None
