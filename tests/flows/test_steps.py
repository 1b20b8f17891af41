import asyncio
import json

import pytest

from retinue import Actor, ToolContext
from retinue.testing import call
from tests.support.provider import fail, hang
from tests.support.refusals import refused
from tests.support.scripts import report
from tests.support.steps import each, echo, publish, statuses
from tests.support.waiting import eventually


async def test_steps_pass_typed_values_and_a_models_braces_stay_text(world, published):
    await world.agent("judge", lambda request: json.dumps({"n": len(request.input)}), output_schema={"type": "object"})
    await world.agent("parrot", "{{ metadata.secret }}")
    await world.flow(
        "f",
        echo("words", "{{ input.words }}"),
        each(
            "all", "{{ steps.words.output }}", {"name": "one", "agent": "judge", "input": "{{ item }}"}, concurrency=3
        ),
        {"name": "both", "parallel": [{"name": "say", "agent": "parrot"}, echo("never", 1, when="{{ user != 'u1' }}")]},
        publish("post", ["{{ steps.all.output }}", "said {{ steps.say.output }}", "{{ steps.both.output }}"]),
    )

    run = await world.run("f", {"words": ["a", "bbb", "cc"]}, user="u1", metadata={"secret": "s"})

    said = "{{ metadata.secret }}"
    assert run.output == [[{"n": 1}, {"n": 3}, {"n": 2}], f"said {said}", {"say": said, "never": None}]
    assert [(child.depth, child.parent_id) for child in run.children] == [(0, run.id)] * 4
    assert statuses(run.steps)["never"] == "skipped"


async def test_loops_nest_and_output_names_the_result(world, published):
    inner = each("cells", "{{ item }}", echo("cell", "{{ steps.row.output }}.{{ index }}={{ item }}"))
    await world.flow(
        "f",
        each("rows", [["a", "b"], [], ["c"]], echo("row", "{{ index }}"), inner),
        output={"all": "{{ steps.rows.output }}"},
    )
    assert (await world.run("f")).output == {"all": [["0.0=a", "0.1=b"], [], ["2.0=c"]]}


async def test_a_pinned_step_runs_the_callees_that_its_version_names(world):
    await world.agent("researcher", "researcher 1")
    await world.caller("writer", "researcher@1")
    await world.flow("f", {"name": "write", "agent": "writer@1"})
    await world.agent("researcher", "researcher 2")
    await world.caller("writer", "researcher@2")
    run = await world.run("f", budget={"max_depth": 1})
    assert ([found.reference for found in run.walk()], run.output) == (
        ["f@1", "writer@1", "researcher@1"],
        '["researcher 1"]',
    )


async def test_a_deleted_agent_fails_its_step(world):
    await world.agent("gone", "hello")
    await world.flow("f", {"name": "a", "agent": "gone"})
    await world.app.agents.delete("gone", force=True)
    run = await world.run("f")
    assert (run.error.code, run.steps[0].error.code) == ("step_failed", "unknown_agent")


async def test_a_failed_item_starts_no_more_and_lets_running_ones_end(world, published):
    failed = asyncio.Event()

    async def work(request):
        if request.input == "bad":
            failed.set()
            fail(400)(request)
        await failed.wait()
        await world.tree_when(handle, lambda run: statuses(run.steps).get("all[1]") == "failed")
        return "fine"

    await world.agent("a", work)
    steps = [{"name": "work", "agent": "a", "input": "{{ item }}"}, publish("post", "{{ item }}")]
    await world.flow("f", each("all", ["slow", "bad", "late"], *steps, concurrency=2), publish("after", "after"))
    handle = await world.start("f")
    run = await handle.result()
    assert (run.error.code, "'work[1]'" in run.error.message) == ("step_failed", True)
    assert [what for what, _ in published] == ["slow"]


async def test_on_error_continue_gives_null_for_a_failed_item(world, published):
    loop = each("all", [1, 0, 2], echo("half", "{{ 4 // item }}"), on_error="continue")
    await world.flow("f", loop, output=["{{ steps.all.output }}", "{{ steps.all.errors | pluck('index') }}"])
    assert (await world.run("f")).output == [[4, None, 2], [1]]


async def test_items_that_cannot_fit_max_runs_fail_before_any_starts(world):
    await world.agent("a", "done")
    await world.flow("f", each("all", "{{ input }}", {"name": "work", "agent": "a"}), budget={"max_runs": 2})
    run = await world.run("f", [1, 2, 3])
    assert (run.error.code, "need 3 more runs" in run.error.message, run.children) == ("run_budget_exceeded", True, ())


async def test_retries_repeat_only_what_failed_with_the_same_idempotency_key(world, published):
    keys = []

    @world.app.tool
    def flaky(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        return {4: "at last"}[len(keys)]

    branches = [publish("once", 1), {"name": "try", "tool": "flaky", "retries": 1}]
    await world.flow("f", {"name": "both", "parallel": branches, "retries": 1})
    assert (await world.run("f")).output == {"once": 1, "try": "at last"}
    assert (len(published), len(set(keys))) == (1, 1)


async def test_a_tool_step_passes_through_the_registry(world, published):
    world.app.authorize(lambda ctx, call: call.args.get("what") != "secret")

    @world.app.tool
    def count(n: int): ...

    world.app.tool(name="slow", timeout="50ms")(lambda: world.release.wait())
    branches = [
        publish("denied", "secret"),
        {"name": "bad", "tool": "count", "args": {"n": "many"}},
        {"name": "slow", "tool": "slow"},
    ]
    await world.flow("f", {"name": "p", "parallel": [*branches, {"name": "broken", "tool": "fail"}]})
    run = await world.run("f")
    assert [step.error.code for step in run.steps[0].steps] == [
        "denied",
        "invalid_arguments",
        "timed_out",
        "tool_error",
    ]
    assert (run.status, published) == ("failed", [])


async def test_agent_and_tool_steps_wait_for_approvals(world):
    world.app.tool(name="pay", approval=True)(lambda amount: amount)
    await world.agent("payer", call("pay", amount=1), report, tools=["pay"])
    await world.flow("f", {"name": "a", "agent": "payer"}, {"name": "t", "tool": "pay", "args": {"amount": 2}})
    handle = await world.start("f")
    for path, args in [(("f@1", "payer@1"), None), (("f@1",), {"amount": 5})]:
        assert (await handle.result(until="paused")).status == "awaiting_approval"
        [approval] = await world.pending(handle)
        assert approval.path == path
        await world.app.approvals.approve(approval.id, args=args)
    assert (await handle.result()).output == 5


async def test_ask_takes_a_typed_answer_or_a_rejection(world):
    await world.flow(
        "f",
        {"name": "size", "ask": "How many {{ input }}?", "answer_schema": {"type": "integer"}, "approvers": "legal"},
        {"name": "sure", "ask": "Sure?"},
        output=[
            "{{ steps.size.answer }}",
            "{{ steps.size.by }}",
            "{{ steps.sure.approved }}",
            "{{ steps.sure.reason }}",
        ],
    )
    handle, approvals, lawyer = (
        await world.start("f", "pages"),
        world.app.approvals,
        Actor(name="lee", groups=["legal"]),
    )
    [first] = await world.pending(handle)
    assert (first.question, first.tool) == ("How many pages?", None)
    await refused("decision_forbidden", approvals.approve(first.id, answer=3))
    for answer in (None, "3"):
        await refused("invalid_answer", approvals.approve(first.id, by=lawyer, answer=answer))
    await approvals.approve(first.id, by=lawyer, answer=3)
    await approvals.reject((await world.pending(handle))[0].id, reason="No.")
    assert (await handle.result()).output == [3, "lee", False, "No."]


@pytest.mark.parametrize(("on_expire", "status", "output"), [("fail", "failed", None), ("reject", "completed", False)])
async def test_an_ask_that_expires(world, on_expire, status, output):
    await world.flow("f", {"name": "q", "ask": "Well?", "expires": "200ms", "on_expire": on_expire})
    run = await world.run("f")
    assert (run.status, run.output) == (status, output)


@pytest.mark.slow
async def test_a_steps_timeout_is_a_deadline_by_the_wall_clock_with_a_cutoff_30_seconds_later(world):
    world.app.tool(name="pay", approval=True)(lambda: None)
    world.app.tool(name="stuck", timeout="5m")(lambda: world.release.wait())
    await world.agent("slow", hang)
    await world.tool_user("asks", "pay")
    await world.tool_user("stuck", "stuck")
    await (await world.start("asks")).result(until="paused")  # Warms the worker up.
    await world.flow(
        "f",
        {
            "name": "p",
            "parallel": [{"name": name, "agent": name, "timeout": "3s"} for name in ("slow", "asks", "stuck")],
        },
    )
    run = await world.run("f")
    assert [child.error.code for child in run.children] == ["child_deadline_exceeded"] * 2 + ["wait_timeout_exceeded"]
    assert (
        await (await world.workflow(run.children[2])).describe()
    ).raw_description.execution_config.workflow_execution_timeout.seconds == 33


async def test_cancelling_a_flow_cancels_its_steps_and_withdraws_its_questions(world):
    await world.agent("slow", hang)
    await world.flow("f", {"name": "p", "parallel": [{"name": "a", "agent": "slow"}, {"name": "q", "ask": "Well?"}]})
    handle = await world.start("f")
    await eventually(lambda: world.provider.requests)
    await handle.cancel()
    run = await world.settled(handle)
    assert ({found.status for found in run.walk()}, set(statuses(run.steps).values())) == ({"cancelled"}, {"cancelled"})
    assert (await world.app.approvals.list(), await world.closed_as(run)) == ([], "CANCELED")


async def test_large_outputs_stay_out_of_history(world, published):
    world.app.tool(name="big")(lambda: "x" * 3_000_000)
    loop = each("all", [1, 2], {"name": "big", "tool": "big"})
    await world.flow("f", loop, echo("again", "{{ steps.all.output[1] }}"), output="{{ steps.all.output }}")
    run = await world.run("f")
    assert run.output == ["x" * 3_000_000] * 2
    assert sum(event.ByteSize() for history in await world.histories(run) for event in history.events) < 50_000


@pytest.mark.slow
async def test_a_flow_goes_on_past_waiting_steps_when_it_continues_as_new(world, published):
    world.app.tool(name="pay", approval=True)(lambda: "paid")
    await world.tool_user("payer", "pay")
    waits = [{"name": "agent", "agent": "payer"}, {"name": "tool", "tool": "pay"}, {"name": "ask", "ask": "Well?"}]
    await world.flow(
        "f",
        {"name": "p", "parallel": [*waits, each("all", list(range(60)), publish("post", "{{ item }}"), concurrency=4)]},
    )
    handle = await world.start("f")
    await eventually(lambda: len(published) == 60)
    for approval in await world.pending(handle, 3):
        await world.app.approvals.approve(approval.id)

    run = await handle.result()
    assert run.output == {"agent": '["paid"]', "tool": "paid", "ask": True, "all": list(range(60))}
    assert (len(published), len(await world.histories(run)) > 1) == (60, True)
    assert await world.kinds(run, "child.") == ["child.started", "child.completed"]


@pytest.mark.slow
async def test_a_slow_tool_does_not_hold_up_a_flow_that_would_continue_as_new(world, published):
    world.app.tool(name="slow", timeout="5m")(lambda: world.release.wait())
    loop = each("all", list(range(50)), publish("post", "{{ item }}"), concurrency=4)
    await world.flow("f", {"name": "p", "parallel": [{"name": "slow", "tool": "slow"}, loop]})
    handle = await world.start("f")
    await eventually(lambda: len(published) == 50)
    world.release.set()
    assert (await handle.result()).status == "completed"


async def test_retries_of_a_loop_that_continues_repeat_its_failed_items_after_a_back_off(world, published):
    await world.flow("f", each("all", [1], {"name": "broken", "tool": "fail"}, on_error="continue", retries=1))
    run = await world.run("f")
    first, second = await world.events(run, "tool.started")
    assert (run.output, run.steps[0].steps[0].steps[0].attempts) == ([None], 2)
    assert (second.time - first.time).total_seconds() >= 0.5  # The shortest back-off, which no slow machine shortens.


async def test_a_rejected_call_is_not_asked_again_by_the_retries_around_it(world, published):
    world.app.tool(name="pay", approval=True)(lambda: None)
    branches = [{"name": "broken", "tool": "fail"}, {"name": "pay", "tool": "pay"}]
    await world.flow("f", {"name": "p", "parallel": branches, "retries": 1})
    handle = await world.start("f")
    await world.app.approvals.reject((await world.pending(handle))[0].id)
    assert (await handle.result(until="paused")).status == "failed"
