"""Saves round trips to PostgreSQL, by holding back the statements whose results a write transaction does not read.

They are sent in one pipeline with the next statement whose result is needed. So BEGIN travels with the transaction's
first query, and its last writes travel with COMMIT. The error of a held-back statement is raised by that later
statement, and rolls the transaction back as usual.
"""

from typing import Any

from sqlalchemy import Connection, Engine, event, text

NO_RESULT: dict[str, Any] = {"has_no_result": True}
"""The execution options of a statement whose rows and row count are not read. An INSERT needs no such options."""

_HELD = "held_statements"


def install(engine: Engine) -> None:
    event.listen(engine, "begin", lambda connection: connection.info.pop(_HELD, None))
    event.listen(engine, "do_execute", _execute)
    event.listen(engine, "do_execute_no_params", lambda cursor, sql, context: _execute(cursor, sql, None, context))
    event.listen(engine, "do_executemany", _execute_many)


def begin(connection: Connection, statements: list[str]) -> None:
    """Start queueing the connection's statements that return nothing, so that they are sent in one round trip.

    `statements` open the transaction, and are the first in the queue.
    """
    connection.info[_HELD] = [(sql, None) for sql in statements]


def check_connection(connection: Connection) -> None:
    """Send the held-back statements if the transaction has sent nothing yet.

    A pooled connection may have been closed while idle. That must show before COMMIT, whose loss cannot be retried.
    """
    if (held := connection.info.get(_HELD)) and held[0][0] == "BEGIN":
        connection.exec_driver_sql("SELECT 1")


def commit(connection: Connection) -> None:
    """Send the held-back statements together with COMMIT. Do nothing in a transaction that holds none back."""
    if _HELD in connection.info:
        connection.exec_driver_sql("COMMIT")
        del connection.info[_HELD]


def _execute(cursor: Any, sql: str, parameters: Any, context: Any) -> bool:
    """Hold the statement back, or send it behind those that are held. Return False to let SQLAlchemy send it alone."""
    if (held := _held_by(context)) is None:
        return False
    if _has_no_result(context):
        held.append((sql, parameters))
        return True
    if not held:
        return False
    with cursor.connection.pipeline():
        _send(cursor.connection, held)
        cursor.execute(sql, parameters)
    return True


def _execute_many(cursor: Any, sql: str, all_parameters: Any, context: Any) -> bool:
    if (held := _held_by(context)) is not None and _has_no_result(context):
        held += [(sql, parameters) for parameters in all_parameters]
        return True
    if held:
        with cursor.connection.pipeline():
            _send(cursor.connection, held)
    return False


def _held_by(context: Any) -> list[tuple[str, Any]] | None:
    if not context.root_connection.in_transaction():  # SQLAlchemy is still setting up a new connection.
        return None
    held: list[tuple[str, Any]] | None = context.root_connection.info.get(_HELD)
    return held


def _has_no_result(context: Any) -> bool:
    options = context.execution_options
    if context.isinsert:
        return not (context.compiled.effective_returning or options.get("preserve_rowcount"))
    return bool(options.get("has_no_result"))


def _send(driver_connection: Any, held: list[tuple[str, Any]]) -> None:
    statements, held[:] = held[:], []
    for sql, parameters in statements:
        driver_connection.execute(sql, parameters)


def end_frozen_transactions(connection: Connection, frozen_seconds: float) -> None:
    """End the sessions that hold locks on Retinue's tables, and whose client froze in the middle of a pipeline.

    PostgreSQL counts such a session as active, so `idle_in_transaction_session_timeout` would never end it.
    """
    frozen = """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND usename = current_user AND state = 'active' AND wait_event = 'ClientRead'
        AND state_change < now() - make_interval(secs => :seconds)
        AND pid IN (SELECT pid FROM pg_locks JOIN pg_class ON oid = relation WHERE starts_with(relname, 'retinue_'))
    """
    connection.execute(text(frozen), {"seconds": frozen_seconds})
