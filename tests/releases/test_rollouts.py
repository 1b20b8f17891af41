"""Rollouts, on real runs."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from retinue_registry.store.releases import judging
from retinue_registry.store.tree import samples
from retinue_registry.versioning.releasing import Rollouts
from tests.support.processes import Cli
from tests.support.provider import fail, hang
from tests.support.refusals import refused
from tests.support.resources import accounting_for_sql
from tests.support.waiting import eventually


@pytest.fixture
def changes():
    """The status and the percent in each `rollout.changed` event, by its time."""
    return {}


@pytest.fixture
async def world(make_world, changes):
    world = await make_world(worker=False)

    @world.app.on("rollout.changed")
    def note(event):
        changes[event.time, event.id] = (event.rollout.status, event.rollout.percent)

    await world.agent("leaf", "old")
    await world.agent("unrelated", "fine")
    await world.caller("top", "leaf")
    await world.app.agents.apply([world.define("leaf", "new")], label="next")
    return world


async def rollout_when(world, condition):
    async def check():
        return condition(rollout := await world.app.rollouts.get("next")) and rollout

    return await eventually(check)


def units(rollout):
    return rollout.arms.current.units + rollout.arms.label.units


async def run_until_ended(world, name):
    while (rollout := await world.app.rollouts.get("next")).status == "running":
        await asyncio.gather(*(world.run(name) for _ in range(6)))
    return rollout


async def labels_of(world, count, tenant=None, user=None, conversation=None):
    """The labels that this many new trees would get. `{}` in a name stands for the tree's number."""

    def assign(session):
        names = [[name and name.format(at) for name in (user, conversation)] for at in range(count)]
        return [samples.assign(session, f"run-{at}", tenant, *own).names for at, own in enumerate(names)]

    return await world.app._engine.database.read(assign)


async def test_units_get_their_share_stay_on_their_side_and_move_one_way(world):
    await world.app.rollouts.start("next", percent=10)
    first = await labels_of(world, 2000, conversation="ticket-{}")
    assert 120 < first.count(["next"]) < 280
    assert len(set(map(bool, await labels_of(world, 200, conversation="one ticket")))) == 1
    assert len(set(map(bool, await labels_of(world, 200, user="one user")))) == 2

    await world.app.rollouts.start("next", percent=50)
    second = await labels_of(world, 2000, conversation="ticket-{}")
    assert 870 < second.count(["next"]) < 1130
    assert all(now for before, now in zip(first, second, strict=True) if before)

    await world.app.rollouts.stop("next")
    assert not any(await labels_of(world, 200))
    await world.app.rollouts.start("next", percent=50, by="user")
    assert len(set(map(bool, await labels_of(world, 200, user="one user", conversation="ticket-{}")))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [fail(400), hang], ids=["fails", "passes its deadline"])
async def test_a_bad_callee_is_stopped_though_its_callers_complete(world, changes, fault):
    await world.caller("top", "leaf", **({"child_deadline": "3s", "wait_timeout": "30s"} if fault is hang else {}))
    await world.app.agents.apply([world.define("leaf", fault)], label="next")
    await world.app.rollouts.start("next", steps=[50, 90])
    async with world.worker():
        rollout = await run_until_ended(world, "top")
        await eventually(lambda: len(changes) == 2)
        assert (await world.run("top")).label is None

    assert (rollout.status, rollout.arms.label.bad) == ("stopped", rollout.arms.label.units)
    assert "The label is worse" in rollout.reason
    assert await world.app.runs.list(status="failed") == []
    assert [changes[key] for key in sorted(changes)] == [("running", 50), ("stopped", 50)]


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


@pytest.mark.slow
async def test_a_step_waits_for_both_its_units_and_its_hold(world):
    database = world.app._engine.database
    for plan in ({"min_runs": 1, "hold": "1h"}, {"min_runs": 2, "hold": 0}):
        await world.app.rollouts.start("next", steps=[100], **plan)
        async with world.worker():
            await world.run("leaf")
            await rollout_when(world, units)
        assert await database.write(judging.judge, "next") == "wait"
        assert (await world.app.rollouts.stop("next")).status == "stopped"


@pytest.mark.slow
async def test_a_last_step_that_would_undo_a_save_stops_the_rollout(world):
    await world.app.rollouts.start("next", steps=[100], min_runs=1, hold=0)
    await world.agent("leaf", "a quick mend")
    async with world.worker():
        rollout = await run_until_ended(world, "leaf")
        assert (rollout.status, (await world.run("leaf")).output) == ("stopped", "a quick mend")
    assert "'leaf' changed" in rollout.reason


@pytest.mark.slow
async def test_a_unit_counts_once_if_it_ran_a_covered_agent_and_a_low_score_makes_it_bad(world):
    await world.app.rollouts.start("next", percent=100)
    async with world.worker():
        await world.run("unrelated")
        await world.run("leaf", label="next")
        talk = [await world.run(name, conversation="ticket", tenant="acme") for name in ("top", "leaf")]
        alone = await world.run("leaf")
        await world.app.runs.score(alone.id, 0.5)
        for run in (talk[0].children[0], talk[1]):
            await world.app.runs.score(run.id, 0.4)
        await world.run("leaf", conversation="ticket", tenant="globex")
        rollout = await rollout_when(world, lambda rollout: units(rollout) >= 3)

    label = rollout.arms.label
    assert (rollout.status, label.units, label.bad, rollout.arms.current.units) == ("running", 3, 1, 0)
    assert label.median_seconds > 0

    await world.app.runs.prune(0)
    assert (await world.app.rollouts.get("next")).arms.label.units == 3


async def test_a_scorers_later_score_replaces_the_earlier_one(world):
    async with world.worker():
        run = await world.run("leaf")
    for by, name, value in [
        ("ann", "quality", 0),
        ("ann", "tone", 0.3),
        ("bob", "quality", 0.6),
        ("ann", "quality", 1),
    ]:
        await world.app.runs.score(run.id, value, name=name, by=by)
    for value in (-0.1, 1.1, float("nan"), "good"):
        await refused("invalid_input", world.app.runs.score(run.id, value))
    await refused("unknown_run", world.app.runs.score("nope", 1))

    scores = (await world.app.runs.get(run.id).context()).scores
    assert [(one.scorer, one.value) for one in scores] == [("ann", 1), ("bob", 0.6), ("ann", 0.3)]


@pytest.mark.slow
async def test_the_judge_reads_no_tree_that_it_has_counted(world):
    await world.app.rollouts.start("next", percent=50)

    async def statements():
        with accounting_for_sql() as account:
            await world.app._engine.database.write(judging.judge, "next")
        return account.statements

    with_none = await statements()
    async with world.worker():
        await asyncio.gather(*(world.run("leaf") for _ in range(8)))
        await rollout_when(world, lambda rollout: units(rollout) == 8)
    assert await statements() == with_none


async def test_rollouts_that_share_no_agent_run_side_by_side(world):
    await world.app.agents.apply([world.define("leaf", "newer")], label="rival")
    await world.app.agents.apply(
        [(await world.app.agents.get("top")).definition.model_copy(update={"max_turns": 9})], label="apart"
    )
    await world.app.rollouts.start("next", percent=100)
    assert "'leaf'" in await refused("rollout_conflict", world.app.rollouts.start("rival", percent=5))
    await world.app.rollouts.start("apart", percent=100)
    async with world.worker():
        run = await world.run("top")
    assert (run.label, [found.version for found in run.walk()]) == ("apart,next", [2, 2])
    assert [found.id for found in await world.app.runs.list(label="next")] == [run.id]


async def test_a_label_cannot_change_under_its_rollout(world):
    await world.app.rollouts.start("next", percent=10)
    await refused("rollout_conflict", world.app.agents.apply([world.define("leaf", "newer")], label="next"))
    await refused("rollout_conflict", world.app.labels.delete("next"))
    await refused("rollout_conflict", world.app.rollouts.start("next", percent=5))
    assert [one.version for one in await world.app.agents.versions("leaf")] == [1, 2]
    await world.app.labels.release("next")
    assert (await world.app.rollouts.get("next")).status == "released"


async def test_a_plan_that_makes_no_sense_starts_nothing(world):
    plans = [{}, {"percent": 5, "steps": [5]}, {"percent": 0}, {"percent": 101}, {"steps": "25,5"}, {"steps": [5, 5]}]
    for plan in [*plans, *({"percent": 5, **one} for one in ({"by": "day"}, {"min_runs": 0}, {"hold": "soon"}))]:
        await refused("invalid_input", world.app.rollouts.start("next", **plan))
    await refused("unknown_label", world.app.rollouts.start("nope", percent=5))
    await refused("unknown_rollout", world.app.rollouts.stop("next"))
    assert await world.app.rollouts.list() == []


@pytest.mark.slow
async def test_a_step_with_nothing_to_compare_does_not_release_a_label_that_mostly_fails(world):
    await world.app.agents.apply([world.define("leaf", fail(400))], label="next")
    await world.app.rollouts.start("next", steps=[100], min_runs=2, hold=0)
    async with world.worker():
        rollout = await run_until_ended(world, "leaf")
    assert (rollout.status, (await world.app.agents.get("leaf")).version) == ("stopped", 1)


@pytest.mark.slow
async def test_a_unit_that_a_ramp_has_moved_counts_on_the_label_too(world):
    await world.app.rollouts.start("next", percent=1e-9, by="user")
    async with world.worker():
        await world.run("leaf", user="ann")
        await rollout_when(world, units)
        await world.app.rollouts.start("next", percent=100)
        for _ in range(2):
            await world.app.runs.score((await world.run("leaf", user="ann")).id, 0)
        await world.run("leaf", user="bob")
        arms = (await rollout_when(world, lambda rollout: units(rollout) >= 3)).arms
    assert [(arm.units, arm.bad) for _, arm in arms] == [(1, 0), (2, 1)]


async def test_a_tree_whose_pins_keep_it_from_the_label_is_no_unit(world):
    await world.caller("top", "leaf@1")
    await world.app.rollouts.start("next", percent=100)
    async with world.worker():
        await world.run("top")
        await world.app.runs.score((await world.run("leaf")).id, 0)
        assert units(await rollout_when(world, lambda rollout: rollout.arms.label.bad)) == 1


@pytest.mark.slow
async def test_a_rollout_is_judged_though_its_starter_has_another_task_queue(world):
    rollouts = Rollouts(world.app._engine.database, world.app.agents, "nobody-serves-this")
    await rollouts.start("next", steps=[100], min_runs=1, hold=0)
    async with world.worker():
        assert (await run_until_ended(world, "leaf")).status == "released"
