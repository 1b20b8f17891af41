"""Opens a run that a Temporal schedule has started."""

from datetime import datetime

from temporalio import activity

from retinue_activities import wire
from retinue_activities.app.installation import Installation
from retinue_activities.runtime import current_run
from retinue_registry.common.errors import DatabaseUnavailable, RetinueError
from retinue_registry.records.schedules import Firing
from retinue_registry.sources import AgentVersion, kind_in_words
from retinue_registry.store import schedules

_TIME_LENGTH = len("2026-03-31T14:00:00Z")


async def start_scheduled(installation: Installation, name: str, started_at: datetime) -> None:
    """Insert the row for the current activity's run, whose workflow the schedule `name` has started.

    If the run cannot start, record the firing as skipped, with the reason, and raise. If this worker only lacks a tool
    or a provider, first leave the activity to another worker.
    """
    run_id, database = current_run.run_id(), installation.database
    try:
        due_at = datetime.fromisoformat(run_id[-_TIME_LENGTH:])  # Temporal appends the scheduled time to the id.
    except ValueError:
        due_at = started_at
    try:
        root = await installation.plan_scheduled(run_id, await database.read(schedules.require, name), "schedule")
        require_workflow_type(root.agent)
        await database.write(schedules.fire, name, root, due_at)
    except DatabaseUnavailable:
        raise
    except RetinueError as error:
        installation.other_workers.try_others(error)
        await database.write(schedules.note_skipped, name, Firing(time=due_at, run_id=run_id, skipped=error.message))
        raise


def require_workflow_type(agent: AgentVersion) -> None:
    """Raise `RetinueError` if an agent was started with the flows' workflow type, or a flow with the agents' type."""
    if (expected := wire.WORKFLOW_OF[agent.definition.kind]) != activity.info().workflow_type:
        raise RetinueError(
            "wrong_kind", f"'{agent.name}' is {kind_in_words(agent)}, so start it with the workflow type {expected}."
        )
