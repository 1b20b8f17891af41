"""Re-encrypting the whole database with the first encryption key, so that older keys can be retired."""

from typing import Any

from sqlalchemy import Column, Table, Text, select, tuple_, type_coerce, update
from sqlmodel import Session

from retinue_registry.common.errors import RetinueError
from retinue_registry.store.sql import encryption, tables
from retinue_registry.store.sql.columns import Content
from retinue_registry.store.sql.database import Database

_BATCH = 100


async def encrypt_all(database: Database) -> int:
    """Re-encrypt all stored user content with the first configured key, and return the number of values processed."""
    if database.cipher is None:
        raise RetinueError("invalid_setting", "Set RETINUE_ENCRYPTION_KEYS first. `retinue db new-key` makes a key.")
    count = 0
    for table in tables.Table.metadata.sorted_tables:
        for column in (column for column in table.columns if isinstance(column.type, Content)):
            done: list[tuple[Any, ...]] = []
            while done := await database.write(_encrypt_batch, table, column, done[-1] if done else None):
                count += len(done)
    return count


def _encrypt_batch(
    session: Session, table: Table, column: Column[Any], after: tuple[Any, ...] | None
) -> list[tuple[Any, ...]]:
    """Re-encrypt one column in the next batch of rows after the key `after`, and return those rows' primary keys."""
    key, stored, connection = tuple_(*table.primary_key), type_coerce(column, Text), session.connection()
    query = select(*table.primary_key, stored.label("stored")).where(column.is_not(None)).order_by(*table.primary_key)
    rows = connection.execute((query.where(key > after) if after else query).limit(_BATCH)).all()
    for *row_key, old in rows:
        new = encryption.seal(encryption.unseal(old, connection.dialect), connection.dialect)
        # Skip a value that a worker has changed since it was read, because the worker has encrypted the new value.
        connection.execute(
            update(table).where(key == tuple(row_key), stored == old).values({column: type_coerce(new, Text)})
        )
    return [tuple(row[:-1]) for row in rows]
