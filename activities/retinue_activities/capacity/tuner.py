"""Connects a worker's `Intake` to Temporal's SDK, which asks for a permit before each poll."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from weakref import WeakSet

from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    WorkerTuner,
)

from retinue_activities import wire
from retinue_activities.capacity.intake import Intake, TaskPermits

SDK_DEFAULT_SLOTS = 100
_FULL_RECHECK_SECONDS = 0.05


def tuner_for(
    intake: Intake,
    activities: int,
    local_activities: int,
    workflow_tasks: int = SDK_DEFAULT_SLOTS,
    nexus_tasks: int = SDK_DEFAULT_SLOTS,
) -> WorkerTuner:
    """Return a tuner that allows this many tasks of each kind at once, and takes a task only when `intake` allows."""
    return WorkerTuner.create_composite(
        workflow_supplier=_Permits(intake, intake.workflow_tasks, workflow_tasks),
        activity_supplier=_Permits(intake, intake.activities, activities),
        # A local activity is part of a workflow task that has been taken already, and whose timeout is running.
        local_activity_supplier=FixedSizeSlotSupplier(local_activities),
        nexus_supplier=FixedSizeSlotSupplier(nexus_tasks),
    )


class _Permits(CustomSlotSupplier):
    """Gives out the permits for one kind of task. The SDK calls every method but `reserve_slot` in its own threads."""

    def __init__(self, intake: Intake, tasks: TaskPermits, limit: int) -> None:
        self._intake = intake
        self._tasks = tasks
        self._limit = limit
        # The SDK may forget a permit without releasing it, so no permit is kept alive here.
        self._given: WeakSet[SlotPermit] = WeakSet()
        self._sticky: WeakSet[SlotPermit] = WeakSet()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        await self._wait_for(ctx)()
        while (permit := self._give(ctx)) is None:
            await asyncio.sleep(_FULL_RECHECK_SECONDS)
        return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """Give a permit for an eager task, unless the worker is busy: such a task skips the queue and its fairness."""
        return None if self._intake.is_busy or self._intake.is_paused else self._give(ctx)

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self._tasks.not_begun.discard(ctx.permit)
        self._tasks.running.add(ctx.permit)
        if getattr(ctx.slot_info, "workflow_type", None) in wire.WORKFLOW_OF.values():
            self._tasks.task_began_at[id(ctx.permit)] = time.monotonic()

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        for permits in (self._given, self._sticky, self._tasks.not_begun, self._tasks.running):
            permits.discard(ctx.permit)
        self._tasks.task_began_at.pop(id(ctx.permit), None)

    def _wait_for(self, ctx: SlotReserveContext) -> Callable[[], Awaitable[None]]:
        if ctx.slot_type == "activity":
            return self._intake.before_activity
        return self._intake.before_cached_workflow if ctx.is_sticky else self._intake.before_new_workflow

    def _give(self, ctx: SlotReserveContext) -> SlotPermit | None:
        if len(self._given) >= self._limit or self._would_starve_other_queue(ctx):
            return None
        self._given.add(permit := SlotPermit())
        self._tasks.not_begun.add(permit)
        if ctx.is_sticky:
            self._sticky.add(permit)
        return permit

    def _would_starve_other_queue(self, ctx: SlotReserveContext) -> bool:
        """An idle poll holds its permit for a minute, so neither of the two workflow queues may have every permit."""
        held = len(self._sticky) if ctx.is_sticky else len(self._given) - len(self._sticky)
        return ctx.slot_type == "workflow" and held >= max(self._limit - 1, 1)
