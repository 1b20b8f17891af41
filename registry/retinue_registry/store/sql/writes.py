"""Collects a transaction's new rows and changed rows, and writes each table's share with one statement.

So the number of statements does not grow with the number of rows. The collected rows are written before the
transaction's next query, which therefore sees them.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm.attributes import instance_state, set_committed_value
from sqlmodel import Session

from retinue_registry.store.sql.pipeline import NO_RESULT
from retinue_registry.store.sql.tables import RunRow, Table, TreeRow

_NEW_ROWS = "new_rows"
_HOLDS_TREE_LOCK = "holds_tree_lock"


class StoreSession(Session):
    """The session of each of the store's transactions."""


def collect_on(engine: sa.Engine) -> None:
    """Make the engine's connections insert the rows that `add_row` has queued before they run any other statement."""
    sa.event.listen(engine, "before_execute", lambda connection, *_: write_new_rows(connection))
    sa.event.listen(engine, "begin", lambda connection: connection.info.pop(_NEW_ROWS, None))


def add_row(session: Session, table: type[Table], values: dict[str, Any]) -> None:
    """Queue a row, to be inserted before the next statement or the commit. Missing columns get their defaults now."""
    sql_table = Table.metadata.tables[str(table.__tablename__)]
    row = {
        column.name: values[column.name] if column.name in values else _default_of(column)
        for column in _inserted_columns(sql_table)
    }
    session.connection().info.setdefault(_NEW_ROWS, defaultdict(list))[sql_table].append(row)


def write_new_rows(connection: sa.Connection) -> None:
    """Insert the rows that the connection's transaction has collected, in the order in which they were added."""
    for table, rows in connection.info.pop(_NEW_ROWS, {}).items():
        _execute(connection, _insert(table, _uses_arrays(connection, rows)), rows)


def note_tree_lock(session: Session) -> None:
    """Note that the transaction holds a tree's lock, so that nobody else can delete the rows that it changes.

    The ORM waits for each UPDATE, to check that the row was still there. From now on that check is left out.
    """
    session.info[_HOLDS_TREE_LOCK] = True


def start_next_write(session: Session) -> None:
    """Prepare the session for another write that shares its transaction.

    Only the locked rows of runs and trees stay loaded. The earlier write may have changed any other row with a plain
    statement, so the next write has to read such rows again.
    """
    session.flush()
    for row in list(session):
        if not isinstance(row, RunRow | TreeRow):
            session.expunge(row)


@sa.event.listens_for(StoreSession, "before_flush")
def _write_changed_rows(session: Session, *_: object) -> None:
    if not session.info.get(_HOLDS_TREE_LOCK):
        return
    changes = defaultdict(list)
    for row in session.dirty:
        state = instance_state(row)
        if names := tuple(sorted(state.committed_state)):
            table: Any = state.mapper.local_table
            values = {name: state.dict[name] for name in names}
            key = zip(table.primary_key, state.identity or (), strict=True)
            changes[table, names].append(values | {_key_name(column): value for column, value in key})
            for name, value in values.items():
                set_committed_value(row, name, value)
    connection = session.connection()
    for (table, names), rows in changes.items():
        _execute(connection, _update(table, names, _uses_arrays(connection, rows)), rows)


def _uses_arrays(connection: sa.Connection, rows: Sequence[object]) -> bool:
    """Return whether to pass the rows as one array for each column. SQLite has no arrays, and no round trips."""
    return len(rows) > 1 and connection.dialect.name == "postgresql"


def _execute(connection: sa.Connection, statement: sa.Executable, rows: list[dict[str, Any]]) -> None:
    if _uses_arrays(connection, rows):
        connection.execute(statement, {f"all_{name}": [row[name] for row in rows] for name in rows[0]})
    else:
        connection.execute(statement, rows)


@functools.cache
def _insert(table: sa.Table, uses_arrays: bool) -> sa.Executable:
    if not uses_arrays:
        return sa.insert(table).inline()
    columns = _inserted_columns(table)
    return sa.insert(table).from_select(columns, _unnested((one.name, one) for one in columns).select()).inline()


@functools.cache
def _update(table: sa.Table, names: tuple[str, ...], uses_arrays: bool) -> sa.Executable:
    columns = {name: table.c[name] for name in names} | {_key_name(column): column for column in table.primary_key}
    given: Any = _unnested(columns.items()).c if uses_arrays else {name: sa.bindparam(name) for name in columns}
    statement = sa.update(table).where(*(column == given[_key_name(column)] for column in table.primary_key))
    return statement.values({name: given[name] for name in names}).execution_options(**NO_RESULT)


def _unnested(columns: Iterable[tuple[str, sa.Column[Any]]]) -> sa.TableValuedAlias:
    """Return a table whose columns come from array parameters, each named `all_` and the column's name."""
    arrays = {name: sa.bindparam(f"all_{name}", type_=ARRAY(column.type, dimensions=1)) for name, column in columns}
    return sa.func.unnest(*arrays.values()).table_valued(*arrays).render_derived()


def _key_name(column: sa.Column[Any]) -> str:
    return f"key_{column.name}"


@functools.cache
def _inserted_columns(table: sa.Table) -> list[sa.Column[Any]]:
    return [column for column in table.columns if column is not table.autoincrement_column]


def _default_of(column: sa.Column[Any]) -> Any:
    default: Any = column.default
    return default and (default.arg(None) if default.is_callable else default.arg)
