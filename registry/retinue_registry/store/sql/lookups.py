"""Quick lookups by primary key, for the code that every run executes. `Session.get` rebuilds its query on each call."""

import functools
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
    held: Row | None = session.identity_map.get(session.identity_key(table, key))
    if held is not None and not instance_state(held).expired:
        return held
    found: Row | None = session.exec(_by_key(table), params={"key": key}).first()
    return found


@functools.cache
def _by_key(table: type[Table]) -> SelectOfScalar[Any]:
    [key] = class_mapper(table).primary_key
    return select(table).where(key == bindparam("key"))
