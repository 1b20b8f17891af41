"""`child_deadline` and `wait_timeout`.

Activities enforce a deadline, so most tests reach it by moving the clock. Only Temporal enforces a cutoff, so those
tests wait in real time, and run their cases side by side. Real limits leave a busy machine time to reach the slow step.
"""

import asyncio
import gc
import threading
from contextlib import suppress

import pytest

from retinue import AgentDefinition, AgentGraphOptions, ToolContext
from retinue_activities import wire
from retinue_registry.common.system import now
from tests.runs.direct import stopped_by
from tests.support.provider import hang
from tests.support.scripts import heard
from tests.support.waiting import eventually

DISTANT_DEADLINE = {"child_deadline": "10m", "wait_timeout": "1h"}
CUTOFF = {"child_deadline": "3s", "wait_timeout": "4500ms"}
MODES = ("tool", "background")


async def start_in_both_modes(world, *callees, **limits):
    """Start one caller for each callee and call mode, and return their handles."""
    names = {f"{mode}-{callee}": (mode, callee) for callee in callees for mode in MODES}
    for name, (mode, callee) in names.items():
        await world.caller(name, callee, mode=mode, **limits)
    return [await world.start(name) for name in names]


async def child_events(world, run):
    return [(event.kind, event.details.get("hard_cutoff")) for event in await world.events(run, "child.")]


async def assert_deadline_honoured(world, run):
    [child] = run.children
    assert (child.status, await world.closed_as(child)) == ("cancelled", "CANCELED")
    assert f"'{child.name}' timed out: it was stopped at its child_deadline" in heard(run)[0]
    assert await child_events(world, run) == [
        ("child.started", None),
        ("child.timed_out", False),
        ("child.completed", None),
    ]


async def assert_cut_off(world, run):
    [child] = run.children
    assert (child.status, await world.closed_as(child)) == ("timed_out", "TIMED_OUT")
    assert f"'{child.name}' timed out: it had not stopped by its wait_timeout" in heard(run)[0]
    assert await child_events(world, run) == [("child.started", None), ("child.timed_out", True)]


async def test_the_deadline_aborts_the_callees_model_request(world, mode, activity_clock):
    await world.agent("callee", hang)
    await world.caller("caller", "callee", mode=mode, **DISTANT_DEADLINE)
    handle = await world.start("caller")
    await eventually(lambda: world.provider.requests_to("callee"))
    activity_clock.advance(minutes=10)
    await assert_deadline_honoured(world, await handle.result())
    await eventually(lambda: world.provider.aborted)
    assert world.provider.aborted == world.provider.requests_to("callee")


@pytest.mark.parametrize("local", [False, True], ids=["activity", "local"])
async def test_at_the_deadline_an_async_tool_gets_cancelled_error(world, mode, local, activity_clock):
    seen = []

    @world.app.tool(local=local, timeout="30m")
    async def slow():
        try:
            seen.append("started")
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    await world.tool_user("callee", "slow")
    await world.caller("caller", "callee", mode=mode, **DISTANT_DEADLINE)
    handle = await world.start("caller")
    await eventually(lambda: seen)
    activity_clock.advance(minutes=10)
    await assert_deadline_honoured(world, await handle.result())
    assert seen == ["started", "cancelled"]


@pytest.mark.slow
async def test_a_blocking_tool_sees_ctx_cancelled_and_the_callee_closes_only_once_it_has_stopped(world):
    """The deadline is real, because only the workflow's own timer asks Temporal to cancel a stuck activity."""
    notified = []

    @world.app.tool
    def slow(ctx: ToolContext):
        if ctx.wait_cancelled(60) and ctx.cancelled:
            notified.append(ctx.run.id)
        world.release.wait()

    async def activities_were_asked_to_stop():
        histories = [await (await world.workflow(world.app.runs.get(run_id))).fetch_history() for run_id in notified]
        return all(
            any(event.HasField("activity_task_cancel_requested_event_attributes") for event in history.events)
            for history in histories
        )

    await world.tool_user("callee", "slow")
    handles = await start_in_both_modes(world, "callee", child_deadline="3s", wait_timeout="60s")
    await eventually(lambda: len(notified) == len(handles))
    await eventually(activities_were_asked_to_stop)
    released_at = now()
    world.release.set()
    for handle in handles:
        run = await handle.result()
        await assert_deadline_honoured(world, run)
        assert run.children[0].ended_at > released_at


async def test_the_deadline_cancels_the_callees_own_callees(world, mode, clock):
    await world.agent("leaf", hang)
    await world.caller("callee", "leaf", mode=mode, child_deadline="2h", wait_timeout="3h")
    await world.caller("caller", "callee", mode=mode, **DISTANT_DEADLINE)
    handle = await world.start("caller")
    await eventually(lambda: world.provider.requests_to("leaf"))
    clock.advance(minutes=10)
    # The signal makes the callee's workflow check its deadline, as its timer would.
    await (await world.workflow((await handle.show()).children[0])).signal(wire.WAKE)
    run = await handle.result()
    await assert_deadline_honoured(world, run)
    [leaf] = run.children[0].children
    assert (leaf.status, leaf.ended_at <= run.children[0].ended_at) == ("cancelled", True)


async def test_the_installations_deadline_applies_where_the_caller_sets_none(make_world, mode):
    world = await make_world(graph=AgentGraphOptions(child_deadline="200ms"))
    await world.agent("callee", hang)
    await world.caller("caller", "callee", mode=mode)
    await assert_deadline_honoured(world, await world.run("caller"))


@pytest.mark.slow
@pytest.mark.parametrize("late", ["returns", "raises"])
async def test_a_stuck_callee_is_cut_off_and_what_it_later_returns_or_raises_is_dropped(world, late, caplog):
    threads = []

    @world.app.tool
    def stuck():
        threads.append(threading.current_thread())
        world.release.wait()
        if late == "raises":
            raise RuntimeError("too late")
        return "too late"

    await world.tool_user("callee", "stuck")
    runs = [await handle.result() for handle in await start_in_both_modes(world, "callee", **CUTOFF)]
    for run in runs:
        await assert_cut_off(world, run)
    assert [thread.is_alive() for thread in threads] == [True] * len(runs)
    before = [await world.events(run.children[0]) for run in runs]

    world.release.set()
    await eventually(lambda: not any(thread.is_alive() for thread in threads))
    await world.agent("bystander", "done")
    await world.run("bystander")  # This gives the worker a whole run's time to act on the late results.
    gc.collect()
    assert [await world.events(run.children[0]) for run in runs] == before
    assert len(world.provider.requests_to("callee")) == len(runs)
    assert caplog.records == []
    for run in runs:
        await assert_cut_off(world, run)


@pytest.mark.slow
async def test_an_async_tool_that_swallows_the_cancel_is_cut_off(world):
    @world.app.tool
    async def stubborn():
        while not world.release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.05)

    await world.tool_user("callee", "stubborn")
    for handle in await start_in_both_modes(world, "callee", **CUTOFF):
        await assert_cut_off(world, await handle.result())


@pytest.mark.slow
@pytest.mark.parametrize("local", [False, True], ids=["activity", "local"])
async def test_a_stuck_tool_whose_own_timeout_lies_between_the_two_limits_is_still_a_hard_cutoff(world, local):
    @world.app.tool(timeout="3500ms", local=local)
    def stuck():
        world.release.wait()

    await world.tool_user("callee", "stuck")
    for handle in await start_in_both_modes(world, "callee", child_deadline="3s", wait_timeout="5500ms"):
        await assert_cut_off(world, await handle.result())


@pytest.mark.slow
@pytest.mark.parametrize("leaf_cutoff", ["5s", "60s"])
async def test_a_callee_whose_own_callee_is_stuck_is_cut_off(world, leaf_cutoff):
    @world.app.tool
    def stuck():
        world.release.wait()

    await world.tool_user("leaf", "stuck")
    for mode in MODES:
        await world.caller(f"{mode}-callee", "leaf", mode=mode, child_deadline="4900ms", wait_timeout=leaf_cutoff)
        await world.caller(mode, f"{mode}-callee", mode=mode, child_deadline="4s", wait_timeout="7s")
    for run in await asyncio.gather(*map(world.run, MODES)):
        await assert_cut_off(world, run)


async def test_a_providers_own_timeout_is_a_failure_and_not_a_wait_limit(make_direct, mode):
    direct = make_direct(model_attempts=1)
    direct.provider.script("callee", hang)
    model = {"provider": "openai-chat", "model": "callee", "settings": {"timeout": "50ms"}}
    await direct.app.agents.save(AgentDefinition(name="callee", model=model))
    await direct.caller("caller", "callee", mode=mode)
    caller = await direct.open("caller")
    [callee] = await caller.delegate()
    assert ((await stopped_by(callee.turn())).code, (await callee.show()).status) == ("model_error", "failed")
    await caller.result_of(callee)
    assert await direct.kinds(caller, "child.") == ["child.started", "child.completed"]


async def test_the_deadline_counts_downtime(make_world, mode, clock):
    world = await make_world(worker=False)
    await world.agent("callee", hang, "an answer after the downtime")
    await world.caller("caller", "callee", mode=mode, **DISTANT_DEADLINE)
    async with world.worker():
        handle = await world.start("caller")
        await eventually(lambda: world.provider.requests_to("callee"))
        await world.until_idle(handle)
    clock.advance(minutes=10)
    async with world.app.worker():
        await assert_deadline_honoured(world, await handle.result())
    assert len(world.provider.requests_to("callee")) == 1


@pytest.mark.slow
async def test_the_cutoff_counts_downtime(make_world):
    world = await make_world(worker=False)
    await world.agent("callee", hang, "an answer after the downtime")
    async with world.worker():
        handles = await start_in_both_modes(world, "callee", child_deadline="3s", wait_timeout="3500ms")
        await eventually(lambda: len(world.provider.requests_to("callee")) == len(handles))
        for handle in handles:
            await world.until_idle(handle)
    for handle in handles:
        await world.closed_as((await handle.show()).children[0])
    async with world.app.worker():
        for handle in handles:
            await assert_cut_off(world, await handle.result())
    assert len(world.provider.requests_to("callee")) == len(handles)
