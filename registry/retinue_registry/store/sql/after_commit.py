"""What must happen once a transaction has committed. A transaction that is rolled back causes none of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sqlmodel import Session


@dataclass
class AfterCommit:
    """The effects that one transaction has asked for."""

    observations: list[Any] = field(default_factory=list)
    """The notes for telemetry, which are the classes in `observations.py`."""
    runs_to_wake: set[str] = field(default_factory=set)
    callbacks: list[Callable[[], None]] = field(default_factory=list)
    """Quick functions to call in the transaction's thread, such as an update of a cache."""


def of(session: Session) -> AfterCommit:
    """Return what is to happen after the session's commit: callbacks, telemetry and signals. Callers may add to it."""
    effects: AfterCommit = session.info.setdefault("after_commit", AfterCommit())
    return effects
