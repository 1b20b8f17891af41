"""The loop in which each worker judges the running rollouts.

All state is in the database, so any worker can take any step.
"""

import asyncio

from retinue_activities.app.installation import Installation
from retinue_activities.runtime.log import logging_failure
from retinue_registry.store.releases import judging
from retinue_registry.store.tree import samples
from retinue_registry.versioning.releasing import finish_rollout

_INTERVAL_SECONDS = 1


async def judge_rollouts(installation: Installation, task_queue: str) -> None:
    """Judge the running rollouts at a fixed interval, until the task is cancelled."""
    while True:
        await judge_running_rollouts(installation, task_queue)
        await asyncio.sleep(_INTERVAL_SECONDS)


async def judge_running_rollouts(installation: Installation, task_queue: str) -> None:
    """Count the ended trees of every running rollout, and stop, advance or release the rollout if that is due."""
    with logging_failure("Reading the rollouts"):
        for rollout in await installation.database.read(samples.running_rollouts):
            await _judge(installation, rollout.label, is_own_queue=rollout.task_queue == task_queue)


async def _judge(installation: Installation, label: str, *, is_own_queue: bool) -> None:
    """Count all waiting trees of one rollout, and release its label if the last step has passed.

    `is_own_queue` says whether the rollout was started for this worker's task queue.
    """
    with logging_failure(f"Judging the rollout of {label!r}"):
        while (due := await installation.database.write(judging.judge, label)) == "judge_again":
            pass
        if due == "release":
            # A worker of another queue may just lack the label's tools, so its failed check must not stop the rollout.
            await finish_rollout(installation.registry, label, may_refuse=is_own_queue)
