import asyncio
from datetime import timedelta

import pytest

from retinue.testing import Call, call
from retinue_registry.common.system import now
from tests.support.provider import fail
from tests.support.refusals import refused
from tests.support.scripts import heard, report
from tests.support.waiting import eventually

DEADLINE = timedelta(seconds=5)  # The callees' own work must fit into this time, even on a busy machine.
ESCALATE = {"approvals": "escalate", "child_deadline": DEADLINE, "wait_timeout": "3d"}


async def warm_up(world):
    """Make one model call, because the first call imports a provider's SDK, which could use up a short deadline."""
    await world.agent("warm", "up")
    await world.run("warm")


@pytest.mark.slow
async def test_a_grandchild_is_approved_after_the_deadlines_of_both_callers(world, payer, mode):
    paid = await payer()
    await world.caller("middle", "payer", mode=mode, **ESCALATE)
    await world.caller("top", "middle", mode=mode, **ESCALATE)
    await warm_up(world)
    handle = await world.start("top")

    paused = await handle.result(until="paused")
    [approval] = await world.pending(handle)
    assert approval.path == ("top@1", "middle@1", "payer@1")
    assert [run.status for run in paused.walk()] == ["awaiting_approval"] * 3
    assert approval.expires_at < approval.created_at + timedelta(days=3)
    await eventually(lambda: now() > approval.created_at + DEADLINE)
    await world.app.approvals.approve(approval.id)

    assert ([run.status for run in (await handle.result()).walk()], paid) == (["completed"] * 3, [300])


@pytest.mark.slow
async def test_the_clock_of_a_caller_runs_again_after_the_decision(world, payer):
    await payer()
    steps = [call("payer", query="go"), fail(429, retry_after=3600)]  # No activity runs that could see the deadline.
    await world.agent("middle", *steps, callable_agents=["payer"], sub_agents={"call_mode": "tool", **ESCALATE})
    await world.caller("top", "middle", **ESCALATE)
    await warm_up(world)
    handle = await world.start("top")
    [approval] = await world.pending(handle)
    await eventually(lambda: now() > approval.created_at + DEADLINE)
    await world.app.approvals.approve(approval.id)

    run = await handle.result()
    assert [found.error and found.error.code for found in run.walk()] == [None, "child_deadline_exceeded", None]


async def test_one_caller_on_refuse_keeps_the_request_out_of_the_inbox(world, payer):
    paid = await payer()
    await world.caller("middle", "payer", approvals="escalate")
    await world.caller("top", "middle")
    run = await world.run("top")
    assert run.children[0].children[0].error.code == "sub_agent_approval_refused"
    assert (paid, await world.app.approvals.list(status=None)) == ([], [])


@pytest.mark.slow
async def test_a_request_is_withdrawn_at_wait_timeout(world, payer):
    paid = await payer()
    await world.caller("top", "payer", approvals="escalate", child_deadline="3900ms", wait_timeout="4s")
    await warm_up(world)
    run = await world.run("top")
    [approval] = await world.app.approvals.list(status=None)
    assert (run.status, run.children[0].status, approval.status, paid) == ("completed", "timed_out", "withdrawn", [])
    assert await world.kinds(run, "child.") == ["child.started", "child.timed_out"]
    assert "nobody approved the call to 'pay' in time, so that did not run" in heard(run)[0]
    await refused("approval_closed", world.app.approvals.approve(approval.id))


async def test_a_request_under_a_root_that_was_just_terminated_cannot_be_approved(world, payer, mode):
    paid = await payer()
    await world.caller("top", "payer", mode=mode, approvals="escalate")
    handle = await world.start("top")
    [approval] = await world.pending(handle)
    await (await world.workflow(handle)).terminate()
    await refused("approval_closed", world.app.approvals.approve(approval.id))
    assert ([run.status for run in (await world.settled(handle)).walk()], paid) == (["cancelled"] * 2, [])


async def test_a_caller_and_a_callee_whose_models_used_one_call_id_are_decided_apart(world, payer):
    paid = await payer()
    await world.agent("payer", Call("pay", {"amount": 1}, id="call_0"), report, tools=["pay"])
    calls = [Call("pay", {"amount": 2}, id="call_0"), call("payer", query="go")]
    settings = {"call_mode": "tool", "approvals": "escalate"}
    await world.agent("top", calls, report, tools=["pay"], callable_agents=["payer"], sub_agents=settings)
    handle = await world.start("top")
    by_agent = {approval.agent: approval.id for approval in await world.pending(handle, 2)}

    await asyncio.gather(world.app.approvals.reject(by_agent["top"]), world.app.approvals.approve(by_agent["payer"]))

    assert ("rejected" in heard(await handle.result())[0], paid) == (True, [1])


async def test_saving_warns_of_a_callee_that_cannot_ask_and_of_too_little_time(world, payer):
    await payer()

    async def warnings(**sub_agents):
        return [warning.code for warning in (await world.caller("top", "payer", **sub_agents)).warnings]

    assert await warnings() == ["sub_agent_needs_approval"]
    assert await warnings(approvals="escalate", wait_timeout="59m") == ["escalation_time_short"]
    assert await warnings(approvals="escalate", wait_timeout="1h") == []
