"""A run with more events and messages than one page holds, in Python, the command line and HTTP."""

import json

import pytest
from sqlalchemy import text

from retinue._client import handle as handles
from retinue.testing import call
from retinue_registry.store.sql import inserts
from retinue_registry.store.sql.tables import EventRow
from tests.support.processes import Cli
from tests.support.resources import ProcessAccount
from tests.support.web import client_of


@pytest.fixture
async def run(direct):
    direct.app.tool(name="echo")(lambda value: value)
    await direct.agent(
        "a", *([call("echo", value=at), call("echo", value=-at)] for at in range(4)), "done", tools=["echo"]
    )
    run, results = await direct.open("a"), []
    for _ in range(4):
        results = [await run.call_tool(one) for one in (await run.turn(*results)).calls]
    await run.answer(*results)
    return run


@pytest.mark.database
async def test_pages_join_up(direct, run, monkeypatch):
    handle = direct.app.runs.get(run.id)
    events, messages = await direct.events(run), await handle.transcript()
    monkeypatch.setattr(handles, "_EVENTS_PER_PAGE", 3)
    monkeypatch.setattr(handles, "_MESSAGES_PER_PAGE", 3)

    assert (await direct.events(run), [event async for event in handle.events()]) == (events, events)
    assert (len(messages), await handle.transcript(), await handle.transcript(last=5)) == (14, messages, messages[-5:])
    async with client_of(direct.app) as api:
        page = (await api.get(f"/api/runs/{run.id}/transcript?after=4&limit=6")).json()
    assert page == {"items": [message.model_dump(mode="json") for message in messages[4:10]], "next": "10"}


async def test_a_browser_is_told_not_to_reconnect_to_an_ended_run(direct, run):
    *_, before_last, last = await direct.events(run)
    async with client_of(direct.app) as api:
        answers = [
            await api.get(f"/api/runs/{run.id}/events", headers={"last-event-id": str(event.id)})
            for event in (before_last, last)
        ]
    assert [(answer.status_code, "run.ended" in answer.text) for answer in answers] == [(200, True), (204, False)]


@pytest.mark.slow
async def test_the_command_line_holds_one_page_of_events_at_a_time(direct, run):
    def add_events(session):
        event = {"root_id": run.id, "run_id": run.id, "kind": "text.delta", "details": {"text": "x" * 20_000}}
        inserts.append_all(session, EventRow, [event] * 4000)
        return session.exec(text("SELECT count(*) FROM retinue_events")).scalar()

    count = await direct.app._engine.database.write(add_events)
    cli = Cli(direct.folder, {"RETINUE_DATABASE_URL": direct.settings["database_url"]})
    async with cli.running(["runs", "events", run.id, "--json"], {}) as process:
        before = (account := ProcessAccount(process.pid)).peak_megabytes()
        printed = await process.stdout.readexactly(1)
        assert account.peak_megabytes() - before < 80  # The events take 80 MB, once.
        assert len(json.loads(printed + await process.stdout.read())) == count
