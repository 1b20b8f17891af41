"""What a recording holds of a tree that was resumed, forked or stopped."""

import asyncio

import pytest

from retinue import ToolError
from retinue.testing import call
from tests.support.scripts import report
from tests.support.steps import each


async def assert_unchanged(shop, name, **options):
    result = await shop.app.eval(name, from_runs=5, **options)
    assert {(case.outcome, case.changed, case.reason) for case in result.cases} == {("passed", False, None)}


@pytest.mark.slow
@pytest.mark.parametrize("from_step", [None, "first"])
@pytest.mark.parametrize("first", [{"tool": "number"}, {"agent": "leaf"}])
async def test_only_the_last_try_of_a_step_that_a_resume_repeated_is_recorded(shop, first, from_step):
    tries = []

    @shop.app.tool
    def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise ToolError("It is down.")

    await shop.flow(
        "f", {"name": "first", **first}, {"name": "then", "tool": "flaky"}, output="{{ steps.first.output }}"
    )
    await (await shop.app.runs.resume((await shop.run("f")).id, from_step=from_step)).result()
    await assert_unchanged(shop, "f")


@pytest.mark.slow
async def test_items_that_give_an_agent_the_same_input_get_their_own_results(shop):
    await shop.flow("f", each("all", list(range(6)), {"name": "one", "agent": "leaf"}, concurrency=6))
    await shop.run("f")
    await assert_unchanged(shop, "f", repeat=2)


@pytest.mark.slow
async def test_a_callee_that_was_stopped_during_a_call_ends_there_again(shop):
    async def slow():
        await asyncio.sleep(60)

    shop.app.tool(slow)
    shop.app.tool(name="big", approval=lambda ctx, args: True)(lambda: "paid")
    await shop.tool_user("payer", "big")
    await shop.agent("late", call("slow"), call("number"), report, tools=["slow", "number"])
    await shop.caller("boss", "payer", "late", child_deadline="5s")
    run = await shop.run("boss")
    assert [child.error.code for child in run.children] == ["sub_agent_approval_refused", "child_deadline_exceeded"]
    await assert_unchanged(shop, "boss")


async def test_a_fork_gets_no_result_that_is_in_its_transcript_already(shop):
    await shop.agent("counter", call("number"), call("number"), report, tools=["number"])
    run = await shop.run("counter")
    await shop.agent("counter", *[call("number")] * 3, report, tools=["number"])
    fork = await (await shop.app.runs.fork(run.id, 2, version="latest")).result()
    assert (fork.error.code, "fork again, live" in fork.error.message) == ("trial_diverged", True)


async def test_a_fork_of_a_fork_has_the_tasks_of_the_first_run(shop):
    await shop.caller("boss", "leaf", mode="background")
    run = await shop.run("boss")
    fork = await (await shop.app.runs.fork(run.id, 2)).result()
    assert (await (await shop.app.runs.fork(fork.id, 1)).result()).output == run.output


async def test_a_fork_starts_a_task_again_that_was_still_running(shop):
    await shop.agent("payer", call("pay", to="ann"), report, tools=["pay"])
    await shop.caller("boss", "payer", mode="background", approvals="escalate")
    await shop.pending(original := await shop.start("boss"))
    await shop.tree_when(original, lambda run: len(shop.provider.requests_to("boss")) == 2)
    fork = await (await shop.app.runs.fork(original.id, 2)).result()
    assert [(child.name, child.error.code) for child in fork.children] == [("payer", "trial_diverged")]


@pytest.mark.slow
async def test_a_save_in_the_middle_of_an_eval_changes_none_of_its_trials(shop):
    await shop.run("top")
    started = await shop.app.evals.start("top", from_runs=1, repeat=4, concurrency=1)
    await shop.agent("leaf", "changed")
    assert {case.changed for case in (await shop.app.evals.result(started.id)).cases} == {False}


@pytest.mark.slow
async def test_a_trial_of_a_flow_skips_sleeps_and_reuses_events_and_answers_in_each_sub_flow(shop, touched):
    await shop.flow(
        "sub",
        {"name": "pause", "sleep": "{{ '1ms' if input == 'a' else '2ms' }}"},
        {"name": "paid", "wait_for": "paid:{{ input }}", "timeout": "1s", "on_timeout": "continue"},
        {"name": "count", "tool": "number"},
        output=["{{ steps.paid.output }}", "{{ steps.paid.timed_out }}", "{{ steps.count.output }}"],
    )
    await shop.flow("f", each("all", ["a", "b"], {"name": "one", "flow": "sub", "input": "{{ item }}"}, concurrency=2))
    await shop.app.events.send("paid:a", {"sum": 5})
    assert (await shop.run("f")).output == [[{"sum": 5}, False, 0], [None, True, 1]]
    sub = (await shop.app.flows.get("sub")).definition
    await shop.app.flows.save(sub.model_copy(update={"steps": [{"name": "pause", "sleep": "3d"}, *sub.steps[1:]]}))
    await shop.app.events.send("paid:b", "for a real run")

    await assert_unchanged(shop, "f")
    assert touched.count("number") == 2
