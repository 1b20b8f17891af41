import asyncio
import json

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest, ResetWorkflowExecutionRequest

from retinue import ToolContext
from retinue.testing import call
from tests.support.provider import TOKENS, fail, hang
from tests.support.refusals import refused
from tests.support.scripts import heard, report, start, task
from tests.support.steps import each, echo, publish, statuses
from tests.support.waiting import eventually


def review(request):
    return f"reviewed {request.input}"


async def failing_at(world, count, bad, agent="reviewer", concurrency=2, **budget):
    await world.agent("reviewer", lambda request: fail(400)(request) if request.input == str(bad) else review(request))
    await save_flow(world, agent, concurrency, **budget)
    return await world.run("f", list(range(count)))


async def save_flow(world, agent, concurrency=2, **budget):
    steps = [{"name": "review", "agent": agent, "input": "{{ item }}"}, publish("post", "{{ steps.review.output }}")]
    loop = each("all", "{{ steps.list.output }}", *steps, concurrency=concurrency)
    await world.flow("f", echo("list", "{{ input }}"), loop, budget={"max_runs": 1000, **budget})


def assert_each_was_done_once(world, run, published, count, failures=1):
    expected = [f"reviewed {number}" for number in range(count)]
    assert run.output == expected, run.error
    assert sorted(what for what, _ in published) == sorted(expected)
    assert (len(world.provider.requests), run.tree_usage.total_tokens) == (count + failures, count * TOKENS)


@pytest.mark.slow
async def test_60_items_that_fail_at_the_42nd_resume_with_the_fixed_agent(world, published):
    failed = await failing_at(world, 60, 41, concurrency=10)
    assert (failed.error.code, "'review[41]'" in failed.error.message) == ("step_failed", True)
    assert 41 <= len(published) < 59
    assert len(await world.histories(failed)) > 1
    await world.agent("reviewer", review)

    run = await world.resume(failed)

    assert_each_was_done_once(world, run, published, 60)
    assert (run.resumed_from, (await world.app.runs.get(failed.id).show()).resumed_as) == (failed.id, run.id)
    assert (await world.app.runs.resume(failed.id, version=7)).id == run.id


@pytest.mark.slow
async def test_a_resume_keeps_the_flows_version_unless_it_is_moved(world, published):
    failed = await failing_at(world, 6, 3, "reviewer@1")
    await world.agent("reviewer", review)
    await save_flow(world, "reviewer@2")

    again = await world.resume(failed)
    assert (again.reference, again.status) == ("f@1", "failed")
    run = await world.resume(again, version="latest")

    assert (run.reference, run.id) == ("f@2", f"{failed.id}~resume2")
    assert_each_was_done_once(world, run, published, 6, failures=2)


@pytest.mark.slow
async def test_from_runs_a_step_and_all_after_it_again_with_the_same_idempotency_keys(world, published):
    failed = await failing_at(world, 6, 3)
    before = dict(published)
    await world.agent("reviewer", review)
    assert "Did you mean 'post'" in await refused("unknown_step", world.app.runs.resume(failed.id, from_step="psot"))

    published.clear()
    run = await world.resume(failed, from_step="post")

    assert_each_was_done_once(world, run, published, 6)
    assert len(before) > 0
    assert before.items() <= dict(published).items()
    assert len(set(dict(published).values())) == 6


@pytest.mark.slow
async def test_a_resume_keeps_the_spend_until_the_budget_is_raised(world, published):
    failed = await failing_at(world, 6, None, max_tokens=2 * TOKENS)
    again = await world.resume(failed)
    assert (failed.error.code, again.error.code, again.children) == ("run_budget_exceeded",) * 2 + ((),)
    assert again.tree_usage == failed.tree_usage

    run = await world.resume(again, budget={"max_tokens": None})

    assert_each_was_done_once(world, run, published, 6, failures=0)


@pytest.mark.slow
async def test_a_resume_works_after_temporal_has_dropped_the_history(world, published):
    failed = await failing_at(world, 6, 3)
    await world.closed_as(failed)
    client = await world.app._engine.client()
    request = DeleteWorkflowExecutionRequest(
        namespace="default", workflow_execution=WorkflowExecution(workflow_id=failed.id)
    )
    await client.workflow_service.delete_workflow_execution(request)

    async def dropped():
        return await (await world.app._engine.executions())._status(failed.id) is None

    await eventually(dropped)
    await world.agent("reviewer", review)
    assert_each_was_done_once(world, await world.resume(failed), published, 6)


@pytest.mark.database
async def test_a_changed_list_keeps_only_the_items_that_stayed(flows):
    async def save(items):
        await flows.flow("f", each("all", items, publish("post", "{{ item }}"), echo("check", "{{ 1 // item }}")))

    await save([1, 2, 0])
    failed = await flows.run("f")
    await save([1, 3])
    assert (await flows.resume(failed, version="latest")).output == [1, 0]
    assert [what for what, _ in flows.published] == [1, 2, 0, 3]


@pytest.mark.database
async def test_a_step_that_a_new_version_adds_also_runs_for_finished_items(flows):
    await flows.flow("f", each("all", [1, 0], publish("first", "{{ 1 // item }}")))
    failed = await flows.run("f")
    await flows.flow("f", each("all", [1, 0], publish("first", "fixed"), publish("added", "for {{ item }}")))
    await flows.resume(failed, version="latest")
    assert [what for what, _ in flows.published] == [1, "for 1", "fixed", "for 0"]


async def test_only_an_ended_root_that_did_not_complete_resumes(world):
    await world.agent("callee", fail(400))
    await world.caller("caller", "callee")
    await world.agent("slow", hang)
    done = await world.run("caller")
    for run in (done, done.children[0], await world.start("slow")):
        await refused("not_resumable", world.app.runs.resume(run.id))


async def test_an_agent_resumes_from_its_last_finished_turn_on_its_own_definition(world, published):
    outage = [True]

    def last(request):
        return fail(400)(request) if outage else report(request)

    await world.agent("a", call("publish", what="once"), last, tools=["publish"])
    failed = await world.run("a")
    await world.agent("a", "Another version.")
    outage.clear()

    run = await world.resume(failed)

    assert (run.reference, heard(run), len(published), run.tree_usage.total_tokens) == ("a@1", ["once"], 1, 2 * TOKENS)
    assert [message.role for message in await world.app.runs.get(run.id).transcript()] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]


async def test_an_agent_cancelled_in_mid_turn_repeats_no_finished_call(world, published):
    keys = []

    @world.app.tool(retries=1)
    async def slow(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        return "at last" if len(keys) == 2 else await asyncio.Event().wait()

    await world.agent("callee", "answered")
    calls = [call("publish", what="once"), call("callee", query="go"), call("slow")]
    await world.agent(
        "a", calls, report, tools=["publish", "slow"], callable_agents=["callee"], sub_agents={"call_mode": "tool"}
    )
    handle = await world.start("a")

    async def only_the_slow_one_is_left():
        return keys and {"tool.completed", "child.completed"} <= set(await world.kinds(handle))

    await eventually(only_the_slow_one_is_left)
    await handle.cancel()
    run = await world.resume(await handle.result())

    assert (heard(run), len(published), run.children, len(set(keys))) == (["once", "answered", "at last"], 1, (), 1)


async def test_a_resumed_agent_still_knows_its_tasks(world):
    outage = [True]
    await world.agent("callee", "found")
    steps = [start("callee"), task("wait_for_first_completion", task_ids=[1])]

    def read(request):
        return fail(400)(request) if outage else [task("get_task_results", task_id=1), start("callee")]

    await world.agent("a", *steps, read, report, callable_agents=["callee"])
    failed = await world.run("a")
    outage.clear()
    result, started = heard(await world.resume(failed))
    assert (result, json.loads(started)["task_id"]) == ("found", 2)


@pytest.mark.parametrize("ended", [True, False])
async def test_a_reset_run_fails_with_run_settled(world, published, ended):
    await world.flow("f", publish("post", 1), {"name": "q", "ask": "Well?", "when": not ended})
    handle = await world.start("f")
    await handle.result(until="paused")
    if ended:
        await world.closed_as(handle)
    [history] = await world.histories(handle)
    first_task = next(event for event in history.events if event.HasField("workflow_task_completed_event_attributes"))
    client = await world.app._engine.client()
    await client.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=first_task.event_id,
            request_id="reset",
        )
    )

    assert await world.closed_as(handle) == "FAILED"
    failure = (await world.histories(handle))[0].events[-1].workflow_execution_failed_event_attributes.failure
    assert (failure.application_failure_info.type, "runs resume" in failure.message) == ("run_settled", True)
    run = await handle.show()
    assert (run.status, statuses(run.steps)["post"], len(published)) == (
        "completed" if ended else "failed",
        "completed",
        1,
    )
