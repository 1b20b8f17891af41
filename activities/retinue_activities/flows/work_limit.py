"""The limit on how much work one advance of a flow may start, and so on how long the advance holds the tree's lock."""

import time

_STARTS_PER_ADVANCE = 300
_SECONDS_PER_ADVANCE = 0.2


class WorkLimit:
    """Counts the steps, items and rounds that one advance starts, and the time that the advance takes."""

    def __init__(self) -> None:
        self.was_reached = False
        """True once a start has been refused. The workflow then advances the flow again at once."""
        self._starts = 0
        self._ends_at: float | None = None

    def count_start(self) -> None:
        self._starts += 1

    def may_start(self) -> bool:
        """Return whether this transaction of the flow may start one more step, loop item or round.

        Both the number of starts and the time are limited, but the first start is always allowed. A refusal sets
        `was_reached`.
        """
        self._ends_at = self._ends_at or time.monotonic() + _SECONDS_PER_ADVANCE
        is_out_of_time = self._starts > 0 and time.monotonic() > self._ends_at
        self.was_reached |= self._starts >= _STARTS_PER_ADVANCE or is_out_of_time
        return not self.was_reached
