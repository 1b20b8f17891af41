"""Background tasks belong to their conversation."""

import asyncio
import json

import pytest

from retinue.testing import call
from tests.conversations.desk import MANAGER, Desk, notices_in, said
from tests.support.scripts import held, start, task
from tests.support.waiting import eventually

pytestmark = pytest.mark.database


def obey(request):
    """Make the call that the user's message spells out as JSON, and answer with its result."""
    if (text := said(request)) is None:
        return request.results[0]
    if not text.startswith("["):
        return "Hello."
    tool, args = json.loads(text)
    return call(tool, **args)


class Chat:
    def __init__(self, world):
        self.world = world

    async def send(self, wanted, agent="chat"):
        text = wanted if isinstance(wanted, str) else json.dumps([wanted.tool, dict(wanted.args)])
        return await self.world.start(agent, text, conversation=self.world.id("chat"))

    async def do(self, wanted, agent="chat"):
        return (await (await self.send(wanted, agent)).result()).output

    async def notices(self):
        await (handle := await self.send("hello")).result()
        return notices_in(await handle.transcript())


@pytest.fixture
async def chat(make_world):
    chat = Chat(world := await make_world(worker=False))
    chat.may_answer, chat.ended = asyncio.Event(), []
    world.app.on("task.ended")(lambda event: chat.ended.append(event.run))
    await Desk(world).open()
    await world.agent("slow", held(chat.may_answer, "the report"), "the second report")
    callees = {"callable_agents": ["slow", "payer"], "sub_agents": {"approvals": "escalate", "wait_timeout": "1d"}}
    await world.agent("chat", obey, **callees)
    async with world.worker():
        yield chat


@pytest.mark.slow
async def test_a_later_run_lists_awaits_reads_continues_and_clears_a_task(chat):
    await chat.do(start("slow"))
    assert [one["status"] for one in json.loads(await chat.do(task("get_all_tasks")))] == ["running"]
    assert await chat.do(task("get_task_results", task_id=1)) == "Task 1 is still running."
    waiting = await chat.send(task("wait_for_first_completion", task_ids=[1]))
    await eventually(lambda: len(chat.world.provider.requests_to("chat")) == 7)
    await chat.world.until_idle(waiting)
    chat.may_answer.set()
    assert json.loads((await waiting.result()).output) == {"task_id": 1, "status": "completed"}
    assert await chat.do(task("get_task_results", task_id=1)) == "the report"

    await chat.do(task("continue_task", task_id=1, text="more"))
    await chat.do(task("wait_for_first_completion", task_ids=[1]))
    assert await chat.do(task("get_task_results", task_id=1)) == "the second report"
    await chat.do(task("clear_completed_task", task_id=1))
    assert await chat.do(task("get_all_tasks")) == "[]"
    assert json.loads(await chat.do(start("slow")))["task_id"] == 2


async def test_a_task_that_ends_after_its_caller_fires_a_hook_and_the_next_run_is_told_once(chat):
    await chat.do(start("slow"))
    assert await chat.notices() == []
    chat.may_answer.set()
    [ended] = await eventually(lambda: chat.ended)
    assert (ended.name, ended.output) == ("slow", "the report")
    told = ['Task 1 (slow: "about go") has ended. It returned this text: "the report"']
    assert [await chat.notices(), await chat.notices()] == [told, told]


async def test_a_task_that_its_caller_has_read_is_not_told_again(chat):
    chat.may_answer.set()
    await chat.world.caller("reader", "slow", mode="background")
    await chat.do("go", "reader")
    assert await chat.notices() == []


@pytest.mark.slow
async def test_no_run_waits_for_an_earlier_runs_task_that_waits_for_a_person(chat):
    first = await chat.send(start("payer", "A-1"))
    [approval] = await chat.world.pending(first)
    await chat.world.tree_when(first, lambda run: run.status == "completed")
    [notice] = await chat.notices()
    assert approval.id in notice
    waited = await chat.do(task("wait_for_first_completion", task_ids=[1]))
    assert json.loads(waited) == {"task_id": 1, "status": "awaiting_approval"}
    assert approval.id in await chat.do(task("get_task_results", task_id=1))

    await chat.do(call("withdraw_request", request_id=approval.id, reason="Not needed."))
    await eventually(lambda: chat.ended)
    assert ["Not needed." in text for text in await chat.notices()] == [False, True]


async def test_a_run_that_has_given_up_its_turn_still_hears_of_the_task_that_it_waits_for(chat):
    world, calls = chat.world, [call("refund", order="A-1"), task("wait_for_first_completion", task_ids=[1])]
    await world.agent(
        "both", lambda request: calls if said(request) == "go" else "Done.", tools=["refund"], callable_agents=["slow"]
    )
    await chat.do(start("slow"))
    [approval] = await world.pending(waiting := await chat.send("go", "both"))
    await chat.do("any news?")
    await world.app.approvals.approve(approval.id, by=MANAGER)
    await eventually(lambda: world.app.calls.list(tool="refund", status="completed"))
    await world.until_idle(waiting)
    chat.may_answer.set()
    await world.tree_when(waiting, lambda run: run.status == "completed")


async def test_an_agent_cannot_continue_a_task_of_a_callee_that_it_does_not_list(chat):
    chat.may_answer.set()
    await chat.do(start("slow"))
    await chat.do(task("wait_for_first_completion", task_ids=[1]))
    await chat.world.agent("other", obey, callable_agents=["billing"])
    assert "You cannot call 'slow'" in await chat.do(task("continue_task", task_id=1, text="more"), "other")


async def test_a_trial_reads_the_tasks_that_its_recorded_run_read(chat):
    chat.may_answer.set()
    await chat.do(start("slow"))
    await chat.do(task("wait_for_first_completion", task_ids=[1]))
    await (reader := await chat.send(task("get_task_results", task_id=1))).result()
    assert (await (await chat.world.app.runs.fork(reader.id, turn=1)).result()).output == "the report"
