"""Rollouts on real runs and workers. `test_judging.py` tests their rules without Temporal."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.processes import Cli
from tests.support.provider import fail, hang
from tests.support.waiting import eventually


@pytest.fixture
def changes():
    """Collects the status and the percent of each `rollout.changed` event, keyed by the event's time and id."""
    return {}


@pytest.fixture
async def world(make_world, changes):
    world = await make_world(worker=False)

    @world.app.on("rollout.changed")
    def note(event):
        changes[event.time, event.id] = (event.rollout.status, event.rollout.percent)

    await world.agent("leaf", "old")
    await world.caller("top", "leaf")
    await world.app.agents.apply([world.define("leaf", "new")], label="next")
    return world


async def run_until_ended(world, name):
    while (rollout := await world.app.rollouts.get("next")).status == "running":
        await asyncio.gather(*(world.run(name) for _ in range(6)))
    return rollout


@pytest.mark.slow
async def test_a_bad_callee_is_stopped_though_its_callers_complete(world, changes):
    await world.app.agents.apply([world.define("leaf", fail(400))], label="next")
    await world.app.rollouts.start("next", steps=[50, 90])
    async with world.worker():
        rollout = await run_until_ended(world, "top")
        await eventually(lambda: len(changes) == 2)
        assert (await world.run("top")).label is None

    assert (rollout.status, rollout.arms.label.bad) == ("stopped", rollout.arms.label.units)
    assert "The label is worse" in rollout.reason
    assert await world.app.runs.list(status="failed") == []
    assert [changes[key] for key in sorted(changes)] == [("running", 50), ("stopped", 50)]


@pytest.mark.database
@pytest.mark.slow
async def test_among_workers_that_die_each_step_is_taken_once_and_the_last_releases(world, changes):
    await world.app.rollouts.start("next", steps="40,60,80", min_runs=2, hold=0)
    cli = Cli(world.folder, world.environment)
    async with AsyncExitStack() as workers:
        for _ in range(2):
            await workers.enter_async_context(cli.serving("worker"))
        while (await world.app.rollouts.get("next")).percent == 40:
            await world.run("leaf")
    async with world.worker(), cli.serving("worker"):
        rollout = await run_until_ended(world, "leaf")
        assert (rollout.status, (await world.run("leaf")).output) == ("released", "new")
        await eventually(lambda: len(changes) >= 4)

    steps = [("running", 40), ("running", 60), ("running", 80), ("released", 80)]
    assert [changes[key] for key in sorted(changes)] == steps
    assert [entry.action for entry in await world.app.approvals.audit()] == ["label.released", "rollout.started"]


async def test_a_callee_that_passes_its_deadline_is_bad_and_a_pinned_callee_is_not_counted(world):
    await world.caller("pinning", "leaf@1")
    await world.caller("top", "leaf", child_deadline="50ms", wait_timeout="30s")
    await world.app.agents.apply([world.define("leaf", hang)], label="next")
    await world.app.rollouts.start("next", percent=100)

    async def arms_once_one_is_bad():
        return (arms := (await world.app.rollouts.get("next")).arms).label.bad and arms

    async with world.worker():
        await world.run("pinning")
        run = await world.run("top")
        arms = await eventually(arms_once_one_is_bad)

    assert (run.status, run.children[0].error.code) == ("completed", "child_deadline_exceeded")
    assert [(arm.units, arm.bad) for _, arm in arms] == [(0, 0), (1, 1)]
