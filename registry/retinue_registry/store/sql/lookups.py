"""Quick lookups by primary key, for the code that every run executes. `Session.get` rebuilds its query on each call."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from sqlalchemy import bindparam
from sqlalchemy.orm import class_mapper
from sqlalchemy.orm.attributes import instance_state
from sqlmodel import Session, select
from sqlmodel.sql.expression import SelectOfScalar

from retinue_registry.store.sql.tables import Table

Row = TypeVar("Row", bound=Table)


def find(session: Session, table: type[Row], key: str) -> Row | None:
    """Return the row with this primary key, or `None`. A row that the session has loaded already needs no query."""
    if (held := _held(session, table, key)) is not None:
        return held
    found: Row | None = session.exec(_by_key(table), params={"key": key}).first()
    return found


def find_all(session: Session, table: type[Row], keys: Sequence[str]) -> list[Row]:
    """Return the rows with these primary keys, in the same order, with at most one query. Skip missing rows."""
    found = {key: _held(session, table, key) for key in keys}
    if len(missing := [key for key, row in found.items() if row is None]) == 1:
        found[missing[0]] = find(session, table, missing[0])
    elif missing:
        [column] = class_mapper(table).primary_key
        found |= {getattr(row, column.name): row for row in session.exec(select(table).where(column.in_(missing)))}
    return [row for row in found.values() if row is not None]


def _held(session: Session, table: type[Row], key: str) -> Row | None:
    held: Row | None = session.identity_map.get(session.identity_key(table, key))
    return None if held is None or instance_state(held).expired else held


@functools.cache
def _by_key(table: type[Table]) -> SelectOfScalar[Any]:
    [key] = class_mapper(table).primary_key
    return select(table).where(key == bindparam("key"))
