"""Checking and upgrading the schema. Alembic is slow to import, so it is imported only for an upgrade."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from retinue_registry.common.errors import RetinueError
from retinue_registry.store.sql import named_locks
from retinue_registry.store.sql.tables import Table, TreeRow

VERSION_TABLE = "retinue_schema"
MIGRATIONS = Path(__file__).parents[1] / "migrations"

_AUTOVACUUM_EXIT_MS = 5000
_WORKER_WAIT_MS = 200

_alembic_lock = threading.Lock()  # Alembic keeps the running migration in module globals.


def exists(connection: Connection) -> bool:
    """Return True if the database has Retinue's tables, of any release."""
    return inspect(connection).has_table(VERSION_TABLE)


def is_current(connection: Connection) -> bool:
    """Return True if the database has the schema that this code needs. Raise an error if its schema is newer."""
    if not exists(connection):
        return False
    found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    # A migration's file name starts with its revision, and revisions sort in the order in which they are applied.
    known = sorted(file.name.partition("_")[0] for file in MIGRATIONS.glob("versions/[0-9]*.py"))
    if found is not None and found not in known:
        message = f"The database has schema {found}, from a newer Retinue. Upgrade the retinue package."
        raise RetinueError("database_too_new", message)
    return bool(found == known[-1])


def upgrade(connection: Connection) -> bool:
    """Run the pending migrations inside the caller's write transaction. Return True if any migration ran."""
    from alembic import command
    from alembic.config import Config

    named_locks.take(connection, "upgrade")
    if is_current(connection):
        return False
    if connection.dialect.name == "postgresql":
        _lock_tables(connection)
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with _alembic_lock:
        command.upgrade(config, "head")
    return True


def _lock_tables(connection: Connection) -> None:
    """Lock all of Retinue's tables before a migration changes any of them."""
    names = [name for name in inspect(connection).get_table_names() if name in Table.metadata.tables]
    if not names:
        return
    tables = ", ".join(sorted(names, key=lambda name: name != TreeRow.__tablename__))
    # PostgreSQL cancels an autovacuum only for a transaction that has waited `deadlock_timeout` for its lock.
    deadlock_ms = int(connection.scalar(text("SELECT setting FROM pg_settings WHERE name = 'deadlock_timeout'")))
    outwait_autovacuum = text(f"SET LOCAL lock_timeout = {deadlock_ms + _AUTOVACUUM_EXIT_MS}")

    # This mode conflicts with a vacuum, but with no read or write. So workers go on while the upgrade waits for it.
    connection.execute(outwait_autovacuum)
    connection.execute(text(f"LOCK TABLE {tables} IN SHARE UPDATE EXCLUSIVE MODE"))
    # Workers take their locks in other orders, so a short timeout makes the upgrade back off before a deadlock forms.
    connection.execute(text(f"SET LOCAL lock_timeout = {_WORKER_WAIT_MS}"))
    connection.execute(text(f"LOCK TABLE {tables}"))
    # A table's long values are in a TOAST table, which autovacuum locks by itself and `LOCK TABLE` cannot name.
    connection.execute(outwait_autovacuum)
