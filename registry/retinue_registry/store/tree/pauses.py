"""Tracks the time that runs are paused: waiting for people, for events or in sleeps.

Paused time counts toward neither `max_duration` nor the deadline that an agent gives its callee.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from sqlmodel import Session

from retinue_registry.common.system import now
from retinue_registry.records.runs import RunStatus
from retinue_registry.store.sql.tables import ITEM_WAITING, RunRow, StepRow
from retinue_registry.store.tree import wakeups


def count_approval(session: Session, runs: Iterable[RunRow], change: int) -> None:
    """Add `change`, 1 or -1, to each run's count of pending approvals, and update the run's status.

    `runs` are the runs from the root down to the run that asked for the approval. Time with a pending approval is
    counted as paused, which can move a run's deadline. Workflows that need to know of the change are signalled.
    """
    is_stopping = False  # A run that is stopping, and every run under it, is cancelled and needs no wake-up.
    for run in runs:
        caller_is_stopping, is_stopping = is_stopping, is_stopping or run.stop is not None
        was_waiting, run.pending_approvals = bool(run.pending_approvals), run.pending_approvals + change
        if was_waiting == bool(run.pending_approvals):
            continue
        _update_clock(run)
        if run.outcome is None:
            run.status = (RunStatus.RUNNING if was_waiting else RunStatus.AWAITING_APPROVAL).value
            if was_waiting and run.child_deadline and not run.wall_clock and not is_stopping:
                wakeups.request(session, run)  # The deadline has moved, so the workflow must set a new timer.
            if run.parks and not caller_is_stopping:
                notify_caller(session, run)


def set_idle(session: Session, run: RunRow, is_idle: bool) -> None:
    """Store whether the run is idle, and notify its caller of a change. Idle time is counted as paused.

    A flow is idle while all of its open steps wait. An agent is idle while it waits for its conversation's turn again.
    """
    if run.is_idle != is_idle:
        run.is_idle = is_idle
        _update_clock(run)
        if run.parent_id:
            notify_caller(session, run)


def notify_caller(session: Session, child: RunRow) -> None:
    """Make the flow that called `child` re-check the step that started it."""
    wake_step(session, session.get_one(RunRow, child.parent_id), child.step_key or "")


def wake_step(session: Session, run: RunRow, step_key: str) -> None:
    """Signal a flow's workflow after the commit, so that it re-checks one step. Do nothing if the flow has ended."""
    if run.outcome is None:
        wakeups.request(session, run, step_key)
        set_idle(session, run, False)


def mark_due(session: Session, run_id: str, step_key: str) -> None:
    """Mark the waiting `for_each` items that contain a step as due, so that the flow's next advance visits them."""
    while "[" in step_key and (row := session.get(StepRow, (run_id, step_key))):
        if row.status == ITEM_WAITING:
            row.due_at = min(row.due_at or now(), now())
        step_key = row.parent_key


def total(run: RunRow, at: datetime) -> timedelta:
    """Return how long the run had been paused in all by the time `at`."""
    return run.paused_for + (at - run.paused_since if run.paused_since else timedelta())


def _update_clock(run: RunRow) -> None:
    """Start counting the run's time as paused if it waits for an approval or is idle. Otherwise end the pause."""
    if run.pending_approvals or run.is_idle:
        run.paused_since = run.paused_since or now()
    else:
        run.paused_for, run.paused_since = total(run, now()), None
