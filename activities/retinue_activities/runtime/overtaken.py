"""Keeps an old attempt of a tool call from undoing the work of a newer attempt.

An attempt that Temporal has timed out keeps running when its stalled worker recovers.
"""

from sqlmodel import Session
from temporalio import activity

from retinue_activities.runtime import current_run
from retinue_activities.runtime.failures import retryable
from retinue_registry.store.runs import tool_calls
from retinue_registry.store.tree import run_state


def give_way_if_overtaken(session: Session, call_key: str) -> None:
    """Fail the current attempt if the tool call has a result, or was claimed after this attempt started.

    The failure is retryable, so if Temporal is still waiting for this attempt, the activity simply runs again.
    """
    run_state.lock(session, current_run.run_id())
    row = tool_calls.find(session, call_key)
    if row and (row.result is not None or (row.started_at and row.started_at > activity.info().started_time)):
        raise retryable("overtaken", "Another attempt has claimed the tool call.")
