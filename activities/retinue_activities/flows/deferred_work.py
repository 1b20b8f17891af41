"""Slow work for a step is deferred until an advance has committed, so that the work does not hold the tree's lock."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlmodel import Session

from retinue_activities.runtime import current_run, fence
from retinue_activities.runtime.failures import stop_run_failure
from retinue_registry.store.runs.steps import StepRows
from retinue_registry.store.sql.database import Database
from retinue_registry.store.sql.tables import StepRow


@dataclass(frozen=True)
class DeferredWork:
    """Slow work for one step. The work writes its result to the step's row, where the flow's next advance reads it."""

    row: StepRow

    async def run(self, database: Database) -> None:
        raise NotImplementedError

    async def _update_row(self, database: Database, update: Callable[[StepRows, StepRow], object]) -> object:
        """Call `update` on the step's row under the tree's lock, and return its result.

        Return `None` if the advance that deferred the work has also removed the row.
        """

        def update_row(session: Session) -> object:
            if outcome := current_run.lock(session).stop_reason:
                raise stop_run_failure(outcome)
            steps = StepRows(session, self.row.run_id)
            row = steps.get(self.row.key)
            return update(steps, row) if row else None

        return await fence.write(database, update_row)
