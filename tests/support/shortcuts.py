"""Settings that make the tests' processes quicker, and that change nothing a test can observe."""

import gc

from sqlalchemy import event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.util import LRUCache

from retinue_registry.store.sql import engines

durable_sqlite_engine = engines.sqlite_engine
_compiled_statements = LRUCache(5000)


def apply():
    engines.sqlite_engine = _sharing_statements(_sqlite_engine_without_fsync)
    engines.postgresql_engine = _sharing_statements(engines.postgresql_engine)
    # SQLAlchemy caches a compiled statement by its dialect, and each engine has a dialect of its own.
    DefaultDialect.__hash__ = lambda dialect: hash(type(dialect))
    DefaultDialect.__eq__ = lambda one, other: type(one) is type(other) and _cipher(one) is _cipher(other)
    gc.set_threshold(50_000)


def _sqlite_engine_without_fsync(url, connections):
    engine = durable_sqlite_engine(url, connections)
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=OFF"))
    return engine


def _sharing_statements(make_engine):
    """Each test has a database of its own, and would otherwise spend half of its SQL time compiling statements."""

    def make(url, connections):
        engine = make_engine(url, connections)
        engine.update_execution_options(compiled_cache=_compiled_statements)
        return engine

    return make


def _cipher(dialect):
    return vars(dialect).get("retinue_cipher")
