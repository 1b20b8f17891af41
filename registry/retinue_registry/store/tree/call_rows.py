"""Loads the row of a tool call, at most once in a transaction that holds the tree's lock."""

from sqlmodel import Session

from retinue_registry.store.sql import lookups
from retinue_registry.store.sql.tables import RunRow, ToolCallRow


def find(session: Session, key: str) -> ToolCallRow | None:
    """Return the row of the call with this key, or `None` if no attempt at the call has written yet."""
    held: ToolCallRow | None = session.info.get("calls", {}).get(key)
    return held if held is not None and held in session else lookups.find(session, ToolCallRow, key)


def get_or_add(session: Session, run: RunRow, key: str) -> ToolCallRow:
    """Return the row of one of the run's calls, and add the row if it is missing. The caller holds the tree's lock."""
    if (row := find(session, key)) is None:
        session.add(row := ToolCallRow(key=key, root_id=run.root_id))
    session.info.setdefault("calls", {})[key] = row  # The session itself forgets a row that nobody refers to.
    return row
