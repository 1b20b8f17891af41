"""Decides which errors of a step are retried, and which of several errors is reported."""

from collections.abc import Sequence

from retinue_registry.definitions.steps import TypedStep
from retinue_registry.records.runs import RunError
from retinue_registry.records.trials import DIVERGED
from retinue_registry.store.sql.tables import StepRow

OVER_BUDGET = ("run_budget_exceeded", "max_runs_exceeded", "quota_exceeded")
_TOOL_RAN = ("result_too_large", "result_unreadable")
_NOT_RETRIED = (
    *OVER_BUDGET,
    *_TOOL_RAN,
    "denied",
    "not_approved",
    "invalid_expression",
    "invalid_input",
    "limit_exceeded",
    "no_matching_case",
    "max_rounds_reached",
    "cycle",
    DIVERGED,
)


def flow_error_code(error: RunError) -> str:
    """Return the error code that a whole flow fails with, given the error of the step that failed."""
    if error.code in ("quota_exceeded", DIVERGED):
        return error.code
    return "run_budget_exceeded" if error.code in OVER_BUDGET else "step_failed"


def should_retry(step: TypedStep, row: StepRow, error: RunError) -> bool:
    """Return whether the step has a retry left, and its error is one that a retry can fix."""
    return row.retries_used < step.retries and error.code not in _NOT_RETRIED


def most_severe(errors: Sequence[RunError]) -> RunError:
    """Return the error to report. A spent budget comes first, then an error that no retry can fix, then the rest."""
    return min(errors, key=lambda error: (error.code not in OVER_BUDGET, error.code not in _NOT_RETRIED))
