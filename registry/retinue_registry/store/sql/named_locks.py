"""Locks on things that have no row to lock. A lock is held until its transaction ends.

They are advisory locks on PostgreSQL. SQLite needs no such locks, because it allows only one writer at a time.
"""

import hashlib

from sqlalchemy import Connection, func, select


def take(connection: Connection, name: str, *, shared: bool = False) -> None:
    """Take the PostgreSQL advisory lock with this name until the transaction ends, waiting for it if necessary.

    Several transactions can hold a `shared` lock at once. On SQLite this does nothing.
    """
    if connection.dialect.name == "postgresql":
        lock = func.pg_advisory_xact_lock_shared if shared else func.pg_advisory_xact_lock
        connection.execute(select(lock(_key(name))))


def take_if_free(connection: Connection, name: str) -> bool:
    """Try to take the PostgreSQL advisory lock with this name until the transaction ends, without waiting.

    Return False if another transaction holds the lock. On SQLite, take nothing and return True.
    """
    if connection.dialect.name != "postgresql":
        return True
    return bool(connection.scalar(select(func.pg_try_advisory_xact_lock(_key(name)))))


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"retinue {name}".encode()).digest()[:8], signed=True)
