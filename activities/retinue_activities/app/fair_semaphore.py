"""A semaphore that serves waiting tenants in rotation, and each tenant's agents in rotation.

This keeps the backlog of one tenant or agent from starving the others.
"""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

# A waiting request occupies one of the worker's activity slots, so queues are limited to leave room for other work.
_MAX_QUEUE_LENGTH = 50
_MAX_WAITING = 400

# Rejected requests are told to retry at about twice the rate at which slots become free, within these bounds.
_MIN_RETRY_SPACING_SECONDS = 0.02
_MAX_RETRY_DELAY_SECONDS = 60


class QueueFull(Exception):
    """Raised when too many requests of the same tenant and agent are already waiting."""

    def __init__(self, retry_after: timedelta) -> None:
        self.retry_after = retry_after


class _Queue(deque[asyncio.Future[None]]):
    last_retry_at = 0.0
    """The time, on the monotonic clock, at which the last rejected request was told to retry."""


class FairSemaphore:
    def __init__(self, value: int) -> None:
        self._slots = self._free = value
        self._rotation: dict[str, dict[str, _Queue]] = {}
        self._waiting = 0
        self._average_hold_seconds = 1.0

    @asynccontextmanager
    async def acquire(self, tenant: str, agent: str) -> AsyncIterator[None]:
        """Wait for a slot of the semaphore, and hold the slot while the block runs.

        Waiting requests are served in rotation by tenant, and then by agent. Raises `QueueFull` if too many are
        waiting.
        """
        if self._free:
            self._free -= 1
        else:
            await self._wait(self._rotation.setdefault(tenant, {}).setdefault(agent, _Queue()))
        taken_at = time.monotonic()
        try:
            yield
        finally:
            self._average_hold_seconds += (time.monotonic() - taken_at - self._average_hold_seconds) / 10
            self._release()

    async def _wait(self, queue: _Queue) -> None:
        if len(queue) >= (_MAX_QUEUE_LENGTH if self._waiting < _MAX_WAITING else 1):
            raise QueueFull(timedelta(seconds=self._retry_delay_seconds(queue)))
        queue.append(granted := asyncio.get_running_loop().create_future())
        self._waiting += 1
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release()
            raise

    def _retry_delay_seconds(self, queue: _Queue) -> float:
        """Return how many seconds a rejected request should wait before it tries again.

        Retries are spread out, because a whole backlog that retried every few seconds would keep the worker busy.
        """
        spacing, now = max(self._average_hold_seconds / self._slots / 2, _MIN_RETRY_SPACING_SECONDS), time.monotonic()
        retry_at = max(queue.last_retry_at + spacing, now + 1)
        if retry_at > now + _MAX_RETRY_DELAY_SECONDS:
            return random.uniform(_MAX_RETRY_DELAY_SECONDS / 2, _MAX_RETRY_DELAY_SECONDS)
        queue.last_retry_at = retry_at
        return retry_at - now

    def _release(self) -> None:
        """Give a freed slot to the next waiting request in the rotation, or mark the slot as free if none waits."""
        while self._rotation:
            # The tenant and the agent that are served move to the back of the rotation.
            queues = self._rotation.pop(tenant := next(iter(self._rotation)))
            queue = queues.pop(agent := next(iter(queues)))
            granted = queue.popleft()
            self._waiting -= 1
            if queue:
                queues[agent] = queue
            if queues:
                self._rotation[tenant] = queues
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._free += 1
