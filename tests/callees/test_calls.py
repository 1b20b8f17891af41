"""Calling a sub-agent: what holds in both modes, and then tool mode."""

import asyncio
from datetime import timedelta

import pytest

from retinue.testing import Call, call
from retinue_activities import wire
from tests.runs.direct import stopped_by
from tests.support.provider import TOKENS, fail
from tests.support.scripts import heard, report

TOOL_MODE = {"call_mode": "tool"}


async def test_a_call_is_a_child_workflow_that_gets_only_its_text_and_times_out_at_the_wait_timeout(world, mode):
    await world.agent("callee", "done")
    await world.caller("caller", "callee", mode=mode, wait_timeout="4294967294ms")
    run = await world.run("caller", "just this")
    assert heard(run) == ["done"]
    assert world.provider.requests_to("callee")[0].body["messages"] == [{"role": "user", "content": "just this"}]
    [child] = run.children
    assert (child.depth, child.parent_id, child.status, child.output) == (1, run.id, "completed", "done")
    described = await (await world.workflow(child)).describe()
    assert described.parent_id == run.id
    timeout = described.raw_description.execution_config.workflow_execution_timeout
    assert timeout.ToTimedelta() == timedelta(milliseconds=4_294_967_294)
    assert await world.kinds(run, "child.") == ["child.started", "child.completed"]
    assert run.tree_usage.total_tokens == TOKENS * len(world.provider.requests) == run.usage.total_tokens + TOKENS


async def test_a_callees_failure_is_text_for_the_caller_without_the_providers_message(world, mode):
    await world.agent("callee", fail(400))
    await world.caller("caller", "callee", mode=mode)
    run = await world.run("caller")
    assert heard(run) == ["The agent 'callee' failed. Its model request failed. (model_error)"]
    assert (run.children[0].status, "the provider's own words" in run.children[0].error.message) == ("failed", True)
    assert await world.kinds(run, "child.") == ["child.started", "child.completed"]


async def test_a_call_bypasses_the_registry_but_the_callees_tools_do_not(direct, mode):
    authorized = []

    @direct.app.authorize
    def deny(ctx, call):
        authorized.append((ctx.run.name, call.name))
        return False

    @direct.app.tool
    def lookup(): ...

    await direct.tool_user("callee", "lookup")
    await direct.caller("caller", "callee", mode=mode)
    [callee] = await (await direct.open("caller")).delegate()
    assert await callee.use_tool() == "The call to 'lookup' was denied."
    assert authorized == [("callee", "lookup")]


async def test_a_sub_agent_cannot_ask_for_approval(direct, mode):
    refunds = []

    @direct.app.tool(approval=True)
    def refund():
        refunds.append(1)

    await direct.tool_user("billing", "refund")
    await direct.caller("router", "billing", mode=mode)
    router = await direct.open("router")
    [billing] = await router.delegate()
    error = await stopped_by(billing.use_tool())
    assert ((await billing.show()).status, error.code, refunds) == ("failed", "sub_agent_approval_refused", [])
    assert "'billing' called the tool 'refund', which needs approval" in await router.result_of(billing)


async def test_whether_a_sub_agent_needs_approval_is_decided_at_run_time(direct, mode):
    @direct.app.tool(approval=lambda ctx, args: args["amount"] > 200)
    def refund(amount: int):
        return "refunded"

    await direct.tool_user("billing", "refund", amount=50)
    await direct.caller("router", "billing", mode=mode)
    [billing] = await (await direct.open("router")).delegate()
    assert await billing.use_tool() == "refunded"


async def test_tool_mode_offers_one_tool_per_callee_with_one_string_parameter(direct):
    await direct.agent("café-bot", "bonjour", description="Speaks French.")
    await direct.caller("caller", "café-bot")
    [callee] = await (await direct.open("caller")).delegate()
    assert await callee.answer() == "bonjour"
    [offered] = [tool["function"] for tool in direct.provider.requests[0].body["tools"]]
    assert (offered["name"], offered["description"], offered["parameters"]["required"]) == (
        "caf_bot",
        "Speaks French.",
        ["query"],
    )
    assert {name: schema["type"] for name, schema in offered["parameters"]["properties"].items()} == {"query": "string"}


@pytest.mark.parametrize("args", [{"query": " \n"}, {}, {"query": 7}, "{not json", "[]"])
async def test_a_blank_or_bad_query_is_a_tool_error(direct, args):
    await direct.agent("callee", "done")
    await direct.agent("caller", Call("callee", args), callable_agents=["callee"], sub_agents=TOOL_MODE)
    [bad] = (await (await direct.open("caller")).turn()).calls
    assert isinstance(bad, wire.BadCall)
    assert bad.problem.startswith("The arguments for 'callee' are invalid")


async def test_calls_of_one_turn_run_concurrently_and_their_results_keep_their_order(world):
    second_ended = asyncio.Event()

    async def wait_for_the_second(request):
        await second_ended.wait()
        return "first"

    await world.agent("slow", wait_for_the_second)
    await world.agent("quick", "second")
    await world.caller("caller", "slow", "quick")
    handle = await world.start("caller")
    await world.tree_when(handle, lambda run: [child.status for child in run.children] == ["running", "completed"])
    second_ended.set()
    assert heard(await handle.result()) == ["first", "second"]


async def test_calls_that_share_an_id_are_kept_apart(world):
    await world.agent("callee", lambda request: request.input)
    calls = [Call("callee", {"query": text}, id="same") for text in ("one", "two")]
    await world.agent("caller", calls, calls[0], report, callable_agents=["callee"], sub_agents=TOOL_MODE)
    assert [child.output for child in (await world.run("caller")).children] == ["one", "two", "one"]


async def test_a_call_to_an_unlisted_agent_or_with_a_bad_query_goes_back_to_the_model_and_starts_no_child(world):
    await world.agent("secret", "done")
    await world.agent("callee", "done")
    calls = [call("secret", query="go"), call("callee", query=" ")]
    await world.agent("caller", calls, report, callable_agents=["callee"], sub_agents=TOOL_MODE)
    run = await world.run("caller")
    unlisted, blank = heard(run)
    assert (unlisted, run.children) == ("There is no tool named 'secret'.", ())
    assert blank.startswith("The arguments for 'callee' are invalid")
