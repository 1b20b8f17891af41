"""Configures Temporal's workflow sandbox to pass Retinue's modules through."""

from dataclasses import replace

from temporalio.worker import WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

# Importing these modules again for every run would cost more than the run. Replay tests guard their determinism.
_PASSED_THROUGH = (
    "retinue",
    "retinue_workflows",
    "retinue_activities",
    "retinue_registry",
    "pydantic",
    "pydantic_core",
)


def passing_retinue_through(runner: WorkflowRunner) -> WorkflowRunner:
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*_PASSED_THROUGH))


WORKFLOW_RUNNER = passing_retinue_through(SandboxedWorkflowRunner())
