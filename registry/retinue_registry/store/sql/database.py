"""Runs transactions in threads, off the event loop. The rest of the store is plain functions that take a session.

A transaction never holds a thread while it waits long for a lock. It is rolled back, and retried after a pause.
"""

import asyncio
import contextvars
import logging
import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError
from sqlmodel import Session

from retinue_registry.common.errors import DatabaseUnavailable, RetinueError
from retinue_registry.store.sql import after_commit, engines, key_check, observations, pipeline, schema, scopes, writes
from retinue_registry.store.sql.encryption import Cipher, attach
from retinue_registry.store.sql.lookups import Lookup
from retinue_registry.store.sql.write_groups import Committed, WriteGroups

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = 8
_FROZEN_SECONDS = 60  # A frozen process keeps its locks for this long.
_LOCK_WAIT_SECONDS = 90
_LONGEST_LOCK_PAUSE_SECONDS = 2.0
_WAKE_WAIT_SECONDS = 2


class _LockBusy(DatabaseUnavailable):
    """A transaction was rolled back because another transaction held a lock that it needed."""


class Database:
    """A database and the threads that run its transactions. It connects on first use, and again after `close`."""

    def __init__(self, url: str, cipher: Cipher | None = None) -> None:
        self._url = engines.parse_url(url)
        self._is_sqlite = self._url.get_backend_name() == "sqlite"
        self._readers = ThreadPoolExecutor(_THREADS, "retinue-sql")
        if self._is_sqlite:  # SQLite allows one writer, and one queueing thread is quicker than its busy-wait.
            self._engine = engines.sqlite_engine(self._url, _THREADS + 1)
            self._writers = ThreadPoolExecutor(1, "retinue-sql-write")
        else:
            self._engine, self._writers = engines.postgresql_engine(self._url, _THREADS), self._readers
        writes.collect_on(self._engine)
        self.cipher = cipher
        attach(self._engine.dialect, cipher)
        self.observers: list[Callable[[observations.Observation], None]] = []
        self.start_waking: Callable[[set[str]], asyncio.Task[None]] | None = None
        """Starts signalling the workflows of these runs. The store knows nothing of Temporal, so the app sets this."""
        self.backlog = 0
        """The number of transactions that are running in a thread, or waiting for one."""
        self._groups = WriteGroups(self._commit_and_wake)
        self._schema_lock = threading.Lock()
        self._schema_checked = False
        self._must_write_key_check = cipher is not None

    @property
    def has_concurrent_writers(self) -> bool:
        """Return True if transactions can commit in another order than the one in which they inserted their rows."""
        return not self._is_sqlite

    @property
    def has_answered(self) -> bool:
        """Return True if this process has ever reached the database. That distinguishes an outage from a wrong URL."""
        return self._schema_checked

    async def read(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` in a thread with a session for reading, and return its result."""
        result, _ = await self._in_thread(
            self._readers, lambda: self._transact(lambda session: work(session, *args, **kwargs), "read")
        )
        return result

    async def write(self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` in one transaction, which runs to its end even if the caller is cancelled.

        `work` may be rolled back and run again, so it must change nothing but the database.
        """
        result: T = await _once_woken(self._commit_and_wake(lambda session: work(session, *args, **kwargs)))
        return result

    async def write_in_group(self, key: str, work: Callable[[Session], T], needs: Sequence[Lookup] = ()) -> T:
        """Run `work` as `write` does, but in a transaction that it may share with other writes with the same key.

        Give the same key to writes that need the same lock. No tenant scope applies to them. `needs` names rows
        that `work` is likely to look up, so that one query can load them for all the writes.
        """
        result: T = await _once_woken(self._groups.submit(key, work, needs))
        return result

    def write_in_group_later(self, key: str, work: Callable[[Session], object]) -> None:
        """Queue `work` as `write_in_group` does, without waiting for it. If the write fails, it is dropped."""
        self._groups.submit(key, work)

    async def is_current(self) -> bool:
        """Return whether the database has this release's schema. No SQLite file is created or upgraded."""
        return self._schema_checked or await self._in_thread(self._readers, self._has_current_schema)

    async def upgrade(self) -> bool:
        """Bring the schema up to date. Return True if the schema was out of date."""
        return await self._write(self._upgrade)

    def close(self) -> None:
        self._engine.dispose()

    def __str__(self) -> str:
        return self._url.set(drivername=self._url.get_backend_name(), query={}).render_as_string()

    async def _commit_and_wake(self, work: Callable[[Session], Any]) -> Committed:
        """Commit `work`, and start signalling the workflows of the runs that it asked to notify.

        Return the result of `work`, and the task that sends the signals, if there is one.
        """
        result, run_ids = await self._write(lambda: self._transact(work, "write"))
        return result, self.start_waking(run_ids) if run_ids and self.start_waking else None

    async def _write(self, transaction: Callable[[], T]) -> T:
        """Run a write transaction in a thread, and retry it with backoff while another transaction holds a lock."""
        give_up_at, pause = time.monotonic() + _LOCK_WAIT_SECONDS, 0.01
        while True:
            try:
                return await self._in_thread(self._writers, transaction)
            except _LockBusy:
                if time.monotonic() > give_up_at:
                    raise self._unavailable("another transaction has held a lock for over a minute") from None
            if pause == _LONGEST_LOCK_PAUSE_SECONDS:
                await self.read(lambda session: pipeline.end_frozen_transactions(session.connection(), _FROZEN_SECONDS))
            pause = min(4 * pause, _LONGEST_LOCK_PAUSE_SECONDS)
            await asyncio.sleep(random.uniform(pause / 2, pause))

    def _transact(self, work: Callable[[Session], T], purpose: engines.Purpose) -> tuple[T, set[str]]:
        """Run `work` in a transaction. On first use, check the schema and the encryption key beforehand."""
        if not self._schema_checked:
            self._check_schema()
        if self._must_write_key_check and purpose == "write":
            self._commit(key_check.write, purpose)
            self._must_write_key_check = False
        return self._commit(work, purpose)

    def _commit(
        self, work: Callable[[Session], T], purpose: engines.Purpose, may_retry: bool = True
    ) -> tuple[T, set[str]]:
        """Run `work` under the current tenant scope, commit, and call the callbacks and the observer.

        Return the result of `work`, and the ids of the runs whose workflows it asked to signal. If `may_retry` is set,
        a broken constraint or a connection that was lost before COMMIT is retried once.
        """
        is_committing = False
        try:
            with self._transaction(purpose) as connection, writes.StoreSession(connection) as session:
                scopes.apply(session)
                result = work(session)
                writes.finish(session)
                pipeline.check_connection(connection)
                is_committing = True
                pipeline.commit(connection)
        except DBAPIError as error:
            # Two errors go away on a retry: a pooled connection was closed while idle, or a prune deleted a
            # definition's copy just as a run needed it. A commit that lost its connection may have taken effect.
            is_transient = isinstance(error, IntegrityError) or (error.connection_invalidated and not is_committing)
            if may_retry and is_transient:
                return self._commit(work, purpose, may_retry=False)
            raise
        effects = after_commit.of(session)
        for callback in effects.callbacks:
            callback()
        # Each worker in a process registers an equivalent observer, so calling more than one would count twice.
        for observer in self.observers[:1]:
            for observation in effects.observations:
                observer(observation)
        return result, effects.runs_to_wake

    @contextmanager
    def _transaction(self, purpose: engines.Purpose) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            engines.begin(connection, purpose)
            yield connection

    def _check_schema(self) -> None:
        """Check the schema and the encryption key, once per process. An outdated SQLite database is upgraded."""
        with self._schema_lock:
            if self._schema_checked:
                return
            current = self._has_current_schema()
            if not current and self._is_sqlite:
                self._upgrade()
            elif not current:
                message = f"The database {self} lacks the current tables. Run `retinue db upgrade`."
                raise RetinueError("database_outdated", message)
            with scopes.confined_to(None):
                self._commit(key_check.verify, "read")
            self._schema_checked = True

    def _has_current_schema(self) -> bool:
        if self._is_sqlite and not Path(str(self._url.database)).exists():
            return False
        with self._transaction("read") as connection:
            return schema.is_current(connection)

    def _upgrade(self) -> bool:
        self._make_folder()
        with self._transaction("migrate") as connection:
            has_content = schema.exists(connection)
            if not schema.upgrade(connection):
                return False
            if has_content:  # Migrations write content too, so they follow the same rule for keys as other writes.
                with Session(connection) as session:
                    key_check.verify(session)
                    if self.cipher:
                        key_check.write(session)
            return True

    def _make_folder(self) -> None:
        if self._is_sqlite:
            Path(str(self._url.database)).parent.mkdir(parents=True, exist_ok=True)

    async def _in_thread(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        """Run `work` in one of the threads, and turn the database driver's errors into Retinue's errors."""
        self.backlog += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
        except (DataError, UnicodeEncodeError) as error:
            message = "A name or an id contains a character that cannot be stored. Check its spelling and encoding."
            raise RetinueError("invalid_input", message) from error
        except IntegrityError as error:
            logging.getLogger("retinue").error("A write broke one of the database's constraints.", exc_info=True)
            message = (
                "A write broke one of the database's constraints, and was undone. Unless the tables were changed by "
                "hand, this is a bug in Retinue: report it, with the traceback from the log."
            )
            raise RetinueError("internal_error", message) from error
        except (DBAPIError, OSError) as error:
            if isinstance(error, DBAPIError) and engines.gave_up_on_a_lock(error):
                raise _LockBusy(
                    "database_unavailable", f"Another transaction holds a lock in {self}. Try again."
                ) from None
            raise self._unavailable(" ".join(str(getattr(error, "orig", error)).split())) from error
        finally:
            self.backlog -= 1

    def _unavailable(self, cause: str) -> DatabaseUnavailable:
        message = f"Cannot use the database {self}: {cause.rstrip('.?')}. Check it, and RETINUE_DATABASE_URL."
        return DatabaseUnavailable("database_unavailable", message)


async def _once_woken(committing: Awaitable[Committed]) -> Any:
    """Await a commit, and return its result once the workflows that it asked to signal have been signalled.

    A command may exit as soon as it has the result. If signalling takes long, it continues in the background.
    """
    result, waking = await asyncio.shield(committing)
    if waking:
        await asyncio.wait([waking], timeout=_WAKE_WAIT_SECONDS)
    return result


def ping(session: Session) -> bool:
    """Make the query with which health checks test the database."""
    return bool(session.connection().exec_driver_sql("SELECT 1").scalar())
