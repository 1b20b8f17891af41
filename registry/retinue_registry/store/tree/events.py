"""Each run's event log. An event is written in the same transaction as the change that it reports, so exactly once."""

from collections.abc import Sequence
from typing import Any

from sqlmodel import Session, col, select

from retinue_registry.records.runs import Event
from retinue_registry.store.sql import inserts
from retinue_registry.store.sql.tables import EventRow, RunRow


def add(session: Session, run: RunRow, kind: str, **details: Any) -> None:
    inserts.append(session, EventRow, root_id=run.root_id, run_id=run.id, kind=kind, details=details)


def after(session: Session, run_id: str, event_id: int, limit: int) -> list[Event]:
    """Return up to `limit` of a run's events that follow the event `event_id`, oldest first."""
    query = select(EventRow).where(EventRow.run_id == run_id, col(EventRow.id) > event_id)
    return list(map(_as_event, session.exec(query.order_by(col(EventRow.id)).limit(limit))))


def newest_of(session: Session, run_ids: Sequence[str], kinds: Sequence[str], limit: int) -> list[Event]:
    """Return up to `limit` events of the given kinds from these runs, newest first."""
    query = select(EventRow).where(col(EventRow.run_id).in_(run_ids), col(EventRow.kind).in_(kinds))
    return list(map(_as_event, session.exec(query.order_by(col(EventRow.id).desc()).limit(limit))))


def of_tree(session: Session, root_id: str, kind: str) -> list[Event]:
    """Return all events of one kind from all runs in a tree."""
    return list(
        map(_as_event, session.exec(select(EventRow).where(EventRow.root_id == root_id, EventRow.kind == kind)))
    )


def latest(session: Session, run_id: str, kind: str) -> Event | None:
    """Return a run's newest event of one kind, or `None`."""
    return next(iter(newest_of(session, [run_id], [kind], 1)), None)


def _as_event(row: EventRow) -> Event:
    return Event(id=row.id or 0, kind=row.kind, time=row.time, run_id=row.run_id, **row.details)
