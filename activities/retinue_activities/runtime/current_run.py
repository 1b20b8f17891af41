"""Finds the run that the current activity works for."""

from sqlmodel import Session
from temporalio import activity

from retinue_activities.runtime.failures import stop_run_failure
from retinue_registry.records.runs import ALREADY_ENDED
from retinue_registry.store.sql.tables import RunRow
from retinue_registry.store.tree import run_state


def run_id() -> str:
    """Return the id of the current activity's run, which is also its workflow id."""
    workflow_id = activity.info().workflow_id
    assert workflow_id is not None
    return workflow_id


def read(session: Session) -> run_state.RunState:
    """Return the current run's state. Fail the activity if another workflow execution owns the run."""
    return _require_ownership(run_state.read(session, run_id()))


def lock(session: Session) -> run_state.RunState:
    """Lock the current run's tree and return the run's state. Fail the activity if another execution owns the run."""
    return _require_ownership(run_state.lock(session, run_id()))


def is_other_execution(run: RunRow) -> bool:
    """Return whether the run belongs to a workflow execution other than the current activity's.

    That happens when a workflow is reset, reuses an old run's id, or has continued as new.
    """
    return run.execution_id not in (None, activity.info().workflow_run_id)


def _require_ownership(state: run_state.RunState) -> run_state.RunState:
    if is_other_execution(state.run):
        raise stop_run_failure(ALREADY_ENDED)
    return state
