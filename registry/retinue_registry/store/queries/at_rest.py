"""Tells the test kit whether runs are only waiting, so that it knows when to stop expecting progress."""

from sqlmodel import Session, col, select

from retinue_registry.store.sql.tables import RunRow
from retinue_registry.store.tree import run_state, wakeups


def are_all_at_rest(session: Session) -> bool:
    """Return whether every unfinished tree of runs is only waiting, with no work in progress."""
    roots = session.exec(select(RunRow.root_id).where(col(RunRow.ended_at).is_(None)).distinct()).all()
    return all(is_only_waiting(session, root_id) for root_id in roots)


def is_only_waiting(session: Session, run_id: str) -> bool:
    """Return whether the run is a flow whose open steps all wait, and no open run has a change still to notice.

    An idle agent does not count. It is queued in its conversation, and goes on by itself when its turn comes.
    """
    run = run_state.read(session, run_id).run
    return run.kind == "flow" and run.is_idle and not wakeups.any_pending(session)
