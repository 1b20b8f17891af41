"""The wrapper around every activity: it converts JSON, sends heartbeats, limits each tree, and translates errors."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity

from retinue_activities.runtime import current_run
from retinue_activities.runtime.failures import leave_unanswered, retryable, stop_run_failure
from retinue_activities.runtime.log import logger
from retinue_activities.runtime.other_workers import NeedsOtherWorker
from retinue_activities.wire import HEARTBEAT_INTERVAL, ActivitySpec, Argument, Result, plain
from retinue_registry.common.errors import DatabaseUnavailable, RetinueError
from retinue_registry.common.limits import CALLS_PER_TURN
from retinue_registry.common.names import CHILD_ID_SEPARATOR
from retinue_registry.records.runs import Outcome
from retinue_registry.store.sql.database import queueing_writes

Owner = TypeVar("Owner")

SLOTS_PER_TREE = CALLS_PER_TURN
_LONGEST_MESSAGE = 4000

_slots_in_use = Counter[str]()


def implements(
    spec: ActivitySpec[Argument, Result],
) -> Callable[[Callable[[Owner, Argument], Awaitable[Result]]], Callable[[Owner, Argument], Awaitable[Result]]]:
    """Return a decorator that makes a method the Temporal activity that `spec` describes.

    A `RetinueError` in the method fails the run, except that a database outage makes Temporal retry the activity.
    """

    def define(method: Callable[[Owner, Argument], Awaitable[Result]]) -> Any:
        async def run(self: Owner, argument: Any) -> Any:
            tree = current_run.run_id().partition(CHILD_ID_SEPARATOR)[0]
            with _as_activity_failures(), queueing_writes(tree), _holding_a_slot(tree):
                return plain(await method(self, spec.argument.model_validate(argument)))

        return activity.defn(name=spec.name)(run)

    return define


@contextmanager
def _as_activity_failures() -> Iterator[None]:
    """Translate the block's exceptions into the activity failures that the workflow understands."""
    try:
        yield
    except asyncio.CancelledError:
        details = activity.cancellation_details()
        if details is None or details.cancel_requested:
            raise
        if details.worker_shutdown or activity.info().is_local:
            raise retryable("worker_shutdown", "The worker stopped before the activity had finished.") from None
        leave_unanswered()  # Temporal has given the activity to another worker, or has ended its workflow.
    except NeedsOtherWorker as error:
        raise error.as_failure() from None
    except DatabaseUnavailable as error:
        logger.warning("%s Trying again.", error)
        raise retryable(error.code, error.message) from None
    except RetinueError as error:
        raise stop_run_failure(Outcome.failed(error.code, error.message[:_LONGEST_MESSAGE])) from None


@contextmanager
def _holding_a_slot(tree: str) -> Iterator[None]:
    """Count a regular activity against its tree's limit on this worker, and send heartbeats while it runs.

    If the tree already uses `SLOTS_PER_TREE` slots, the activity fails and Temporal retries it a few seconds later.
    """
    if activity.info().is_local:
        yield
        return
    if _slots_in_use[tree] >= SLOTS_PER_TREE:
        delay = timedelta(seconds=random.uniform(1, 5))
        raise retryable(
            "worker_busy", "The run's tree already uses all the slots that this worker allows one tree.", delay
        )
    heartbeats = asyncio.create_task(_keep_heartbeating())
    _slots_in_use[tree] += 1
    try:
        yield
    finally:
        heartbeats.cancel()
        _slots_in_use[tree] -= 1
        if not _slots_in_use[tree]:
            del _slots_in_use[tree]


async def _keep_heartbeating() -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_INTERVAL.total_seconds())
        # The details are kept, because they count how often the activity was left to another worker.
        activity.heartbeat(*activity.info().heartbeat_details)
