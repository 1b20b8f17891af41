"""A flow's workflow holds one timer, however many steps wait. This module finds the time for that timer."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from retinue_activities import wire
from retinue_registry.common.system import now

T = TypeVar("T")


class Timers:
    """Collects the times that steps wait for during one advance of a flow, and keeps the earliest.

    `last_fired` is the time of the workflow's latest timer to have fired. That time counts as past even if the worker's
    clock is behind the Temporal server's.
    """

    def __init__(self, last_fired: datetime | None) -> None:
        self.earliest: wire.Timer | None = None
        self._last_fired = last_fired

    def is_due(self, at: datetime | None, summary: str) -> bool:
        """Return whether the time `at` has come. If the time is still ahead, have the workflow wake by then.

        `None` is never due. `summary` names the timer in Temporal's Web UI.
        """
        if at is None:
            return False
        if at <= max(now(), self._last_fired or now()):
            return True
        self._keep_if_earliest(wire.Timer(at=at, summary=summary))
        return False

    def track(self, work: Callable[[], T]) -> tuple[T, datetime | None]:
        """Call `work`, and return its result with the earliest future time that it waits for, or `None` if none.

        `work` reports such times by calling `is_due`. They also still count toward the flow's one timer.
        """
        before, self.earliest = self.earliest, None
        result, own = work(), self.earliest
        if before:
            self._keep_if_earliest(before)
        return result, own.at if own else None

    def _keep_if_earliest(self, timer: wire.Timer) -> None:
        if self.earliest is None or timer.at < self.earliest.at:
            self.earliest = timer
