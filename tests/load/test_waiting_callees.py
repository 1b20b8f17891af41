"""A callee starts only when it can work, so that its wait limits do not run while it is queued."""

import asyncio
import re

import pytest

from retinue.testing import call
from retinue_activities import wire
from retinue_activities.capacity import fair_semaphore
from retinue_registry.common.system import now
from tests.support.provider import fail
from tests.support.scripts import heard, held, start
from tests.support.steps import each
from tests.support.waiting import eventually

pytestmark = pytest.mark.database

_CHILD_STARTED = "child_workflow_execution_started_event_attributes"


@pytest.fixture
async def gate(world, monkeypatch):
    """The callee `rationed` answers once this is set. Its provider takes one request at a time."""
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
    monkeypatch.setattr(fair_semaphore, "_LONGEST_RESERVATION_SECONDS", 3600)  # The first request imports an SDK.
    world.app.limit_provider("anthropic", concurrency=1)
    await world.agent("rationed", held(gate := asyncio.Event(), "answer"), protocol="anthropic")
    return gate


async def _started_callees(world, root, admitted):
    """Wait until the callees are admitted and the first has asked its model. Return those that have a workflow."""
    tree = await world.tree_when(root, lambda shown: len(shown.children) == admitted)
    await eventually(lambda: world.provider.requests_to("rationed"))
    return [child for child in tree.children if await world.histories_if_any(child)]


@pytest.mark.parametrize("mode", ["tool", "background"])
async def test_a_queued_callees_deadline_has_not_begun(world, gate, mode):
    await world.caller("caller", "rationed", mode=mode, times=3, child_deadline="1m")
    handle = await world.start("caller")
    [first] = await _started_callees(world, handle, 3)
    gate.set()
    run = await handle.result()
    assert heard(run) == ["answer"] * 3

    for child in (await handle.show()).children:
        [history] = await world.histories(child)
        started_at = history.events[0].event_time.ToDatetime(child.created_at.tzinfo)
        assert abs((child.deadline_at - started_at).total_seconds() - 60) < 0.01
        assert child.id == first.id or started_at > child.created_at


async def test_a_flows_queued_items_all_answer(world, gate):
    await world.flow("f", each("all", [1, 2, 3], {"name": "one", "agent": "rationed"}, concurrency=3))
    handle = await world.start("f")
    assert len(await _started_callees(world, handle, 3)) == 1
    gate.set()
    assert (await handle.result()).output == ["answer"] * 3


@pytest.mark.slow
async def test_queued_items_outlast_their_flows_continue_as_new(world, gate, monkeypatch):
    monkeypatch.setattr(fair_semaphore, "_HARMLESS_WAIT_SECONDS", 0)
    gate.set()
    queued = each("all", list(range(40)), {"name": "one", "agent": "rationed"}, concurrency=40)
    await world.flow("f", queued, budget={"max_runs": 40})
    run = await world.run("f")
    assert (run.output, len(world.provider.requests_to("rationed"))) == (["answer"] * 40, 40)
    first_execution = (await world.histories(run))[-1]
    assert 0 < sum(event.HasField(_CHILD_STARTED) for event in first_execution.events) < 40


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tool", "background"])
async def test_a_cancel_ends_queued_callees_without_starting_them(world, gate, mode):
    await world.caller("caller", "rationed", mode=mode, times=3)
    handle = await world.start("caller")
    await _started_callees(world, handle, 3)
    tree = await world.cancel(handle)
    assert [run.status for run in tree.walk()] == ["cancelled"] * 4
    assert len(world.provider.requests_to("rationed")) == 1


@pytest.mark.parametrize("then", ["answer", "cancel"])
async def test_queued_tasks_go_on_after_their_caller_has_answered(world, gate, then):
    await world.agent("caller", [start("rationed")] * 3, "started", callable_agents=["rationed"])
    run = await world.run("caller")
    assert run.output == "started"
    assert len(await _started_callees(world, run, 3)) == 1
    if then == "answer":
        gate.set()
    tree = await (world.settled(run) if then == "answer" else world.cancel(run))
    assert [child.status for child in tree.children] == ["completed" if then == "answer" else "cancelled"] * 3
    assert (tree.status, await world.closed_as(run)) == ("completed", "COMPLETED")


@pytest.mark.slow
async def test_a_callee_that_times_out_in_a_queue_says_how_long_it_was_queued(world, gate):
    # Room is checked for a callee's own provider, so only its fallback's provider can keep it waiting.
    await world.agent("callee", fail(401), fallback_models=["anthropic:rationed"])
    await world.caller("caller", "callee", child_deadline="3s", wait_timeout="1m")
    await world.start("rationed")
    await eventually(lambda: world.provider.requests_to("rationed"))
    [message] = heard(run := await world.run("caller"))
    assert re.search(r"child_deadline of 3s\. It was queued for [123]s", message)
    assert "It was queued for" in (await world.settled(run)).children[0].error.message


async def test_the_queued_tasks_of_a_callee_start_when_it_answers(world, gate):
    await world.agent("middle", [start("rationed")] * 3, "started", callable_agents=["rationed"])
    await world.caller("caller", "middle")
    assert heard(run := await world.run("caller")) == ["started"]
    gate.set()
    assert [found.status for found in (await world.settled(run)).walk()] == ["completed"] * 5


@pytest.mark.slow
async def test_queued_tasks_outlast_the_timeout_of_a_caller_that_has_answered(world, gate):
    await world.agent(
        "caller", [start("rationed")] * 3, held(may_answer := asyncio.Event(), "started"), callable_agents=["rationed"]
    )
    client, request = await world.app._engine.client(), {"name": "caller", "input": "go", "timeout": "8s"}
    run_id = task_queue = world.settings["task_queue"]
    await client.start_workflow(wire.AGENT_WORKFLOW, request, id=run_id, task_queue=task_queue)
    await eventually(lambda: world.provider.requests_to("caller"))
    handle = world.app.runs.get(run_id)
    await _started_callees(world, handle, 3)
    may_answer.set()
    assert (await handle.result()).output == "started"
    await asyncio.sleep(((await handle.show()).deadline_at - now()).total_seconds() + 1)
    gate.set()
    assert [child.status for child in (await world.settled(handle)).children] == ["completed"] * 3


async def test_a_queued_callee_that_is_cancelled_never_asks_its_model(world, gate):
    await world.caller("caller", "rationed", times=3)
    handle = await world.start("caller")
    await _started_callees(world, handle, 3)
    await world.app.runs.get((await handle.show()).children[1].id).cancel()
    gate.set()
    assert heard(await handle.result()) == ["answer", "The agent 'rationed' was cancelled.", "answer"]
    assert len(world.provider.requests_to("rationed")) == 2


async def test_a_callees_start_and_end_count_for_its_own_tenant(world, monkeypatch):
    await world.agent("callee", "answer")
    await world.caller("caller", "callee")
    starts, asked = world.app._engine.installation.capacity.child_starts, []
    monkeypatch.setattr(starts, "available", lambda tenant: asked.append(("start", tenant)) or 1)
    monkeypatch.setattr(starts, "note_ended", lambda tenant: asked.append(("end", tenant)))
    await world.run("caller", tenant="acme")
    assert asked == [("start", "acme"), ("end", "acme")]


async def test_a_stopped_worker_leaves_no_slot_of_a_provider_reserved(make_world, monkeypatch):
    monkeypatch.setattr(fair_semaphore, "_LONGEST_RESERVATION_SECONDS", 3600)
    world = await make_world(worker=False)
    world.app.limit_provider("openai", concurrency=1)
    limit = world.app._engine.installation.providers.limit_of("openai")
    for _ in range(2):
        async with world.worker():
            assert limit.reserve_free(1) == 1


@pytest.mark.parametrize("step_limit", [{}, {"timeout": "1h"}], ids=["no timeout", "a long timeout"])
async def test_a_callee_goes_before_an_earlier_step_that_has_more_time(world, gate, step_limit):
    may_fail = asyncio.Event()

    async def fail_later(request):
        await may_fail.wait()
        fail(401)(request)

    # Both agents reach the limited provider as a fallback, so both start, and then wait in a known order.
    await world.agent("step", fail(401), fallback_models=["anthropic:patient"])
    await world.agent("callee", fail_later, fallback_models=["anthropic:hurried"])
    for model in "patient", "hurried":
        world.provider.script(model, "answer")
    await world.caller("caller", "callee", child_deadline="10m", wait_timeout="11m")
    steps = [{"name": "one", "agent": "step", **step_limit}, {"name": "two", "agent": "caller"}]
    await world.flow("f", {"name": "both", "parallel": steps})
    limit = world.app._providers.limit_of("anthropic")

    await world.start("rationed")
    await eventually(lambda: world.provider.requests_to("rationed"))
    handle = await world.start("f")
    await eventually(lambda: limit._waiting == 1)
    may_fail.set()
    await eventually(lambda: limit._waiting == 2)
    gate.set()
    assert (await handle.result()).status == "completed"
    asked = [request.model for request in world.provider.requests]
    assert asked.index("hurried") < asked.index("patient")


@pytest.mark.slow
async def test_a_flows_steps_get_no_more_than_their_trees_share_and_a_callee_under_a_deadline_ranks_first(make_world):
    world, may_answer, running, most = await make_world(worker_slots=10), asyncio.Event(), set(), []

    async def delegate(request):
        running.add(request.input)
        most.append(len(running))
        await may_answer.wait()
        running.remove(request.input)
        return call("callee", query="go")

    await world.agent("callee", "in time")
    await world.agent("step", delegate, "done", callable_agents=["callee"], sub_agents={"call_mode": "tool"})
    await world.flow(
        "f", each("all", list("abcdefg"), {"name": "one", "agent": "step", "input": "{{ item }}"}, concurrency=7)
    )
    handle = await world.start("f")
    await eventually(lambda: len(running) == 5)
    await world.tree_when(handle, lambda tree: len(tree.children) == 7)
    may_answer.set()
    step = (await handle.result()).children[0]
    started = [(await world.histories(run))[0].events[0] for run in (step, step.children[0])]
    assert [event.workflow_execution_started_event_attributes.priority.priority_key for event in started] == [2, 1]
    assert max(most) == 5
