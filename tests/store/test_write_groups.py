"""Writes that queue for one tree share a transaction, and each still succeeds or fails by itself."""

import asyncio

import pytest

from retinue_registry.store.runs import runs
from retinue_registry.store.tree import events, run_state, wakeups

pytestmark = pytest.mark.database


@pytest.fixture
async def database(stored):
    await stored.start(id="r")
    return stored.database


def count_turn(session):
    run = run_state.lock(session, "r").run
    run.turn += 1
    events.add(session, run, "text.reset", turn=run.turn)
    return session, run.turn


async def logged_turns(database):
    found = await database.read(events.after, "r", 0, 100)
    return [event.details["turn"] for event in found if event.kind == "text.reset"]


async def test_queued_writes_share_a_transaction_and_keep_their_order(database):
    sessions, turns = zip(
        *await asyncio.gather(*(database.write_in_group("r", count_turn) for _ in range(9))), strict=True
    )
    assert (len(set(sessions)), list(turns), await logged_turns(database)) == (1, [*range(1, 10)], [*range(1, 10)])


async def test_a_write_that_raises_changes_nothing_wakes_nobody_and_fails_no_other(database):
    woken = []
    database.start_waking = woken.append

    def fail(session):
        count_turn(session)
        wakeups.request(session, runs.find(session, "r"))
        raise LookupError

    writes = [database.write_in_group("r", work) for work in (count_turn, fail, count_turn)]
    first, failed, last = await asyncio.gather(*writes, return_exceptions=True)

    assert (first[1], type(failed), last[1], await logged_turns(database)) == (1, LookupError, 2, [1, 2])
    assert (woken, await database.read(wakeups.any_pending)) == ([], False)
