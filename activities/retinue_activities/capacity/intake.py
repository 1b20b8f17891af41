"""Decides when a worker asks Temporal for its next task.

A task's timeouts start when a worker takes it. So a worker that is behind takes nothing more, and the rest waits in
Temporal's queue, where no timeout runs. New root runs wait longest, so that the runs which have begun finish first.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from weakref import WeakSet

# The worker is behind if its event loop is this late, or if this many transactions wait for a database thread.
_LATE_SECONDS = 0.02
_DATABASE_BACKLOG = 16
# The worker is also behind if this many activities have arrived but not begun, since the SDK buffers without limit.
_BUFFERED_ACTIVITIES = 4
# With this many workflow tasks running, one more would only make each of them slower. The limit is higher for the
# tasks of cached workflows, so that those go first.
_WORKFLOW_TASKS, _CACHED_WORKFLOW_TASKS = 16, 24
_WORKFLOW_TASK_TIMEOUT_SECONDS = 10  # This is Temporal's default.
# If an activity has waited this long in Temporal's queue, then begun runs are queuing, and a new root would join them.
_QUEUED_SECONDS = 0.3
_BUSY_SECONDS = 0.1  # A worker with a backlog catches up for a moment before each task, and is not idle then.
_RECHECK_SECONDS = 0.01
_PAUSED_RECHECK_SECONDS = 0.25
# A worker that stays behind still takes a task, and a root run, this often, unless workflow tasks pile up. So a tool
# that hogs the CPU cannot stop the worker, and one tenant's burst cannot shut out another tenant's run.
_TASK_GAP_SECONDS = 0.1
_ROOT_GAP_SECONDS = 0.5
_LONGEST_ROOT_WAIT_SECONDS = 1.5


@dataclass
class TaskPermits:
    """The SDK's permits for the tasks of one kind."""

    not_begun: WeakSet[object] = field(default_factory=WeakSet)
    """A permit for each open poll, and for each task that has arrived but has not begun."""
    running: WeakSet[object] = field(default_factory=WeakSet)
    task_began_at: dict[int, float] = field(default_factory=dict)
    """When each running task of an agent's or a flow's workflow began, by the `id` of its permit."""
    polled_at: float = -math.inf


class Intake:
    """Holds a worker's pollers back while the worker is behind with the tasks that it has."""

    def __init__(self, database_backlog: Callable[[], int], wants_new_roots: Callable[[], bool]) -> None:
        self.is_paused = False
        """While this is true, the worker takes no task at all."""
        self.activities, self.workflow_tasks = TaskPermits(), TaskPermits()
        self.idle_permits = 0
        """How many permits for activities this process's workers hold when they have no work. Those are no backlog."""
        self._database_backlog = database_backlog
        self._wants_new_roots = wants_new_roots
        self._behind_at = -math.inf
        self._polled_for_cached_at = -math.inf
        self._next_root_at = -math.inf
        self._found_queue_at = -math.inf

    @property
    def is_busy(self) -> bool:
        """True if the worker was behind a moment ago."""
        return time.monotonic() - self._behind_at < _BUSY_SECONDS

    def note_activity(self, queued_for: timedelta) -> None:
        """Note how long an activity that this worker has just taken had waited in Temporal's queue."""
        self._found_queue_at = time.monotonic() if queued_for.total_seconds() > _QUEUED_SECONDS else -math.inf

    def note_new_root(self) -> None:
        """Count a root run that this worker has begun. If the worker is short of room, the next root has to wait."""
        if self._is_short_of_room:
            now = time.monotonic()
            self._next_root_at = min(max(self._next_root_at, now) + _ROOT_GAP_SECONDS, now + _LONGEST_ROOT_WAIT_SECONDS)

    async def before_cached_workflow(self) -> None:
        """Wait until the worker may take a task of a workflow in its cache. Such a task continues begun work.

        This poll needs a limit too, because Temporal also answers it from the shared queue, if that has a backlog.
        """
        while time.monotonic() < self._polled_for_cached_at + self._gap_over(_CACHED_WORKFLOW_TASKS):
            await asyncio.sleep(_RECHECK_SECONDS)
        self._polled_for_cached_at = time.monotonic()
        await self._until_unpaused()

    async def before_activity(self) -> None:
        """Wait until the worker has caught up with its tasks, and so can start another at once."""
        await self._catch_up(self.activities)
        while self._has_buffered_activities:
            await asyncio.sleep(_RECHECK_SECONDS)

    async def before_new_workflow(self) -> None:
        """Wait until the worker may take a task from the shared workflow queue, which may be a new root run.

        The queue's other tasks belong to runs that have begun, so only a root makes the next task wait longer.
        """
        while self._is_short_of_room and time.monotonic() < self._next_root_at:
            await asyncio.sleep(_RECHECK_SECONDS)
        self._next_root_at = -math.inf
        await self._catch_up(self.workflow_tasks, lambda: self._gap_over(_WORKFLOW_TASKS))

    async def _catch_up(self, tasks: TaskPermits, gap: Callable[[], float] = lambda: 0) -> None:
        while await self._is_behind() and time.monotonic() < tasks.polled_at + max(gap(), _TASK_GAP_SECONDS):
            await asyncio.sleep(_RECHECK_SECONDS)
        tasks.polled_at = time.monotonic()
        await self._until_unpaused()

    async def _until_unpaused(self) -> None:
        while self.is_paused:
            await asyncio.sleep(_PAUSED_RECHECK_SECONDS)

    def _gap_over(self, limit: int) -> float:
        """Return the seconds between two polls for workflow tasks. Each running task over `limit` adds to them.

        At a fixed gap, a slow worker would take tasks faster than it ends them, until they all timed out and had to be
        done again. Tasks that only wait must not shut out other runs, though. So a task no longer counts once it is
        older than its timeout, as in an outage, and tasks of the user's workflows never count, because their local
        activities may be long.
        """
        began_at, since = self.workflow_tasks.task_began_at, time.monotonic() - _WORKFLOW_TASK_TIMEOUT_SECONDS
        for permit_id, at in began_at.copy().items():  # The SDK's threads change the original.
            if at < since:
                began_at.pop(permit_id, None)
        return _TASK_GAP_SECONDS * max(len(began_at) - limit, 0)

    @property
    def _has_buffered_activities(self) -> bool:
        return len(self.activities.not_begun) > self.idle_permits + _BUFFERED_ACTIVITIES

    @property
    def _is_short_of_room(self) -> bool:
        is_queuing = time.monotonic() - self._found_queue_at < _QUEUED_SECONDS
        return self.is_busy or is_queuing or not self._wants_new_roots()

    async def _is_behind(self) -> bool:
        yielded_at = time.monotonic()
        await asyncio.sleep(0)  # Every task that is ready runs first, so this measures the event loop's backlog.
        now = time.monotonic()
        is_behind = (
            now - yielded_at > _LATE_SECONDS
            or self._database_backlog() > _DATABASE_BACKLOG
            or self._has_buffered_activities
            or len(self.workflow_tasks.running) > _WORKFLOW_TASKS
        )
        if is_behind:
            self._behind_at = now
        return is_behind
