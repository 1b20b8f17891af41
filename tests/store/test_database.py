import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from retinue import Retinue, RetinueError
from retinue_registry.store.sql import engines
from retinue_registry.store.sql.schema import VERSION_TABLE
from retinue_registry.store.sql.tables import Table
from tests.support import shortcuts
from tests.support.sources import agent


@pytest.mark.database
async def test_the_migrations_give_the_schema_that_the_tables_declare(app):
    def differences(session):
        context = MigrationContext.configure(session.connection(), opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, Table.metadata)

    assert await app._engine.database.read(differences) == []


async def test_a_schema_from_a_newer_release_is_refused(tmp_path):
    await Retinue(state_dir=tmp_path).agents.list()
    with closing(sqlite3.connect(tmp_path / "retinue.db")) as connection, connection:
        connection.execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(RetinueError, match="Upgrade the retinue package"):
        await Retinue(state_dir=tmp_path).agents.list()


async def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (file := tmp_path / "notes.txt").write_text("my notes " * 100)
    with pytest.raises(RetinueError, match="not a database"):
        await Retinue(database_url=f"sqlite:///{file}").agents.list()
    assert file.read_text() == "my notes " * 100


async def test_the_state_folder_may_have_any_name(tmp_path):
    folder = tmp_path / "50% off? #1 é%41"
    await Retinue(state_dir=folder).agents.save(agent("a"))
    assert (folder / "retinue.db").exists()


@pytest.mark.parametrize(
    "url",
    [
        "nonsense",
        "postgresql://user:a@hunter2@127.0.0.1/db",
        "mysql://user:hunter2@localhost/db",
        "sqlite://",
        "sqlite:///:memory:",
    ],
)
def test_an_unusable_url_is_refused_without_being_repeated(url):
    with pytest.raises(RetinueError, match="must be like") as refusal:
        _ = Retinue(database_url=url).agents
    assert "hunter2" not in str(refusal.value)


async def test_sqlite_syncs_each_commit_so_that_a_power_cut_loses_no_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "sqlite_engine", shortcuts.durable_sqlite_engine)
    database = Retinue(state_dir=tmp_path)._engine.database
    full = 2
    assert (
        await database.write(lambda session: session.connection().exec_driver_sql("PRAGMA synchronous").scalar())
        == full
    )
