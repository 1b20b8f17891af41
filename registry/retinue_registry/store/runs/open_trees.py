"""Queries over all trees that have an open run."""

from sqlmodel import Session, col, select

from retinue_registry.store.sql.tables import RunRow
from retinue_registry.store.tree import sent_events


def are_all_at_rest(session: Session) -> bool:
    """Return whether every unfinished tree of runs is only waiting, with no work in progress.

    The test kit uses this to know when to stop expecting progress.
    """
    roots = session.exec(select(RunRow.root_id).where(col(RunRow.ended_at).is_(None)).distinct()).all()
    return all(sent_events.is_only_waiting(session, root_id) for root_id in roots)
