"""A request that an interruption makes Retinue send again has one event, and a request that was never sent has none."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.exceptions import ApplicationError

from retinue.testing import call
from retinue_activities import wire
from retinue_activities.model import activities, replies
from retinue_activities.runtime.earlier_attempts import hand_back
from retinue_registry.common.errors import DatabaseUnavailable
from tests.runs.direct import DirectWorld
from tests.support.activities import environment_of, next_position
from tests.support.provider import fail, hang
from tests.support.waiting import eventually


class SecondTurn:
    """Plays Temporal for the attempts at a turn that a tool's result has started ahead."""

    def __init__(self, world, run):
        self._world, self._run, self._attempts, self._heartbeats = world, run, 0, [()]
        request = wire.TurnRequest(turn=2, results=[wire.CallResult(text="done")])
        self._argument = wire.plain(request) | {wire.POSITION: next_position()}

    def _next_attempt(self):
        self._attempts += 1
        environment = environment_of(self._run.id, attempt=self._attempts, heartbeat_details=self._heartbeats[-1])
        environment.on_heartbeat = lambda *details: self._heartbeats.append(details)
        return environment

    async def attempt(self):
        return await self._next_attempt().run(self._world.model_activities.call_model, self._argument)

    async def handed_back(self):
        self._next_attempt().run(hand_back, "worker_busy", "Later.", timedelta(seconds=1))

    async def lost(self):
        """The attempt sends its request, and Temporal hears no more of it."""
        provider, before = self._world.provider, len(self._world.provider.requests)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(provider, "_answer", lambda protocol, request, writer: hang(request))
            attempt = asyncio.create_task(self.attempt())
            await eventually(lambda: len(provider.requests) > before)
        attempt.cancel()
        await asyncio.wait([attempt])

    async def rate_limited(self):
        await self._failing(self._world.provider._scripts["a"], "reply", fail(429))

    async def outage_before_sending(self):
        await self._failing(activities, "build_prompt_and_tools", _outage)

    async def outage_at_the_start(self):
        await self._failing(self._world.model_activities, "_start", _outage)

    async def outage_after_sending(self):
        await self._failing(replies, "read", _outage)

    async def _failing(self, *replaced):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*replaced)
            with pytest.raises(ApplicationError):
                await self.attempt()


def _outage(*_):
    raise DatabaseUnavailable("database_unavailable", "It is down.")


@pytest.mark.parametrize(
    ("endings", "reasons"),
    [
        ("handed_back handed_back", []),
        ("outage_at_the_start outage_before_sending", []),
        ("handed_back lost handed_back", ["worker_lost"]),
        ("lost outage_before_sending lost", ["worker_lost"] * 2),
        ("outage_after_sending outage_at_the_start", ["database_unavailable"]),
        ("rate_limited handed_back lost rate_limited", ["rate_limited", "worker_lost", "rate_limited"]),
    ],
)
async def test_each_repeated_request_has_one_event(
    tmp_path, provider, migrated_database_url, request, endings, reasons
):
    world = DirectWorld(tmp_path, provider, migrated_database_url)
    request.addfinalizer(world.installation.database.close)
    world.app.tool(name="work")(lambda: "done")
    await world.agent("a", call("work"), "It is done.", tools=["work"])
    await (run := await world.open("a")).use_tool()
    turn = SecondTurn(world, run)
    for ending in endings.split():
        await getattr(turn, ending)()
    assert (await turn.attempt())["answer"] == "It is done."
    events = await world.events(run, "model.retrying")
    assert [(event.turn, event.reason) for event in events] == [(2, reason) for reason in reasons]
    assert len(provider.requests) == 2 + len(reasons)
    assert all(event.next_attempt == event.attempt + (event.reason == "rate_limited") for event in events)


async def test_a_request_that_a_workers_shutdown_interrupts_has_that_reason(make_world):
    world = await make_world(worker=False)
    await world.agent("a", hang)
    async with world.worker():
        handle = await world.start("a")
        await eventually(lambda: world.provider.requests)
    world.provider.script("a", "done")
    async with world.worker():
        assert (await handle.result()).output == "done"
    assert [event.reason for event in await world.events(handle, "model.retrying")] == ["worker_shutdown"]
