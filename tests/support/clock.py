from datetime import datetime, timedelta


class Clock:
    """Stands in for `datetime` in `system.now`, so that a test can skip ahead. Temporal's timers do not follow."""

    def __init__(self):
        self._ahead = timedelta()

    def now(self, zone):
        return datetime.now(zone) + self._ahead

    def advance(self, **duration):
        """Move the clock forward by these arguments of `timedelta`. The clock keeps running from there."""
        self._ahead += timedelta(**duration)
