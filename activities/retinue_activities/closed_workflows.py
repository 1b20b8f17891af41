"""Decides a run's outcome when its workflow has closed without recording one.

A caller learns of such a close from its child workflow's failure, and the sweeper from the workflow's status.
"""

from temporalio import exceptions
from temporalio.client import WorkflowExecutionStatus

from retinue_activities.wire import HowClosed
from retinue_registry.records.runs import CALLER_STOPPED, CANCELLED, CUT_OFF, TERMINATED, Outcome

OUTCOME_OF: dict[HowClosed, Outcome] = {
    # A workflow that closes by itself lacks an outcome only if it was cancelled before its first activity.
    "by_itself": CANCELLED,
    "timed_out": CUT_OFF,
    "terminated": TERMINATED,
    "id_taken": Outcome.failed(
        "run_id_conflict", "Temporal still has an earlier workflow with this id. Start the root with another."
    ),
    "caller_stopped": CALLER_STOPPED,
}
OPEN_STATUSES = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

_LOST = Outcome.failed("run_lost", "Temporal has no open workflow for this run, and no result was recorded.")
_HOW_BY_STATUS: dict[WorkflowExecutionStatus | None, HowClosed] = {
    WorkflowExecutionStatus.CANCELED: "by_itself",
    WorkflowExecutionStatus.TIMED_OUT: "timed_out",
    WorkflowExecutionStatus.TERMINATED: "terminated",
}


def how_closed(cause: BaseException | None) -> HowClosed:
    """Return how a child workflow closed, given the cause of its `ChildWorkflowError`."""
    if isinstance(cause, exceptions.TimeoutError):
        return "timed_out"
    return "terminated" if isinstance(cause, exceptions.TerminatedError) else "by_itself"


def outcome_of_status(status: WorkflowExecutionStatus | None, was_opened: bool) -> Outcome:
    """Return the outcome to store for a run whose Temporal workflow has closed, or is missing, without storing one.

    `status` is the workflow's status, or `None` if Temporal has no workflow with the run's id. `was_opened` says that a
    worker had started the run.
    """
    if how := _HOW_BY_STATUS.get(status):
        return OUTCOME_OF[how]
    if was_opened:
        return _LOST
    return OUTCOME_OF["caller_stopped" if status is None else "id_taken"]
