"""What a transaction sees of a tree's rows, before and after it takes the tree's lock."""

import asyncio

import pytest
from sqlalchemy import delete
from sqlalchemy.orm.exc import StaleDataError
from sqlmodel import select

from retinue_registry.store.runs import runs
from retinue_registry.store.sql.tables import RunRow, TreeRow
from retinue_registry.store.tree import run_state

pytestmark = pytest.mark.database


@pytest.fixture
async def database(stored):
    await stored.start(id="r")
    return stored.database


async def test_a_row_that_was_read_before_the_lock_is_fresh_after_it(database):
    def count(session):
        tree = session.get(TreeRow, "r")
        assert run_state.lock(session, "r").tree is tree
        tree.runs += 1
        return tree

    trees = await asyncio.gather(*(database.write(count) for _ in range(100)))
    assert sorted(tree.runs for tree in trees) == list(range(1, 101))


async def test_rows_can_be_read_after_their_transaction(database):
    def lock_late(session):
        _held = session.get(TreeRow, "r")
        return run_state.lock(session, "r")

    assert (await database.write(lock_late)).tree.runs == 0


async def test_a_query_sees_the_transactions_changes_and_the_last_one_stands(database):
    def alternate(session):
        run = runs.find(session, "r")
        run.turn = 5
        assert session.exec(select(RunRow.turn)).one() == 5
        run.turn = 7
        session.flush()
        run.turn = 5

    await database.write(alternate)
    assert (await database.read(runs.find, "r")).turn == 5


async def test_changing_a_deleted_row_fails_and_undoes_the_transaction(database):
    def change_deleted(session):
        run = runs.find(session, "r")
        session.connection().execute(delete(RunRow))
        run.turn = 5

    with pytest.raises(StaleDataError):
        await database.write(change_deleted)
    assert await database.read(runs.find, "r")
