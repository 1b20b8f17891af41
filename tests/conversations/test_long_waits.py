"""A request outlasts the messages that told of it, and a repeat of a call that may have run is flagged."""

import pytest

from retinue.testing import call
from retinue_activities.tools.context import OutcomeUnknown
from tests.approvals.shop import codes
from tests.conversations.desk import Desk, everything, notices_in, said

pytestmark = pytest.mark.database


@pytest.mark.slow
@pytest.mark.parametrize(
    "overflow", [{}, {"overflow": "summarize", "model": "openai-chat:summarizer"}], ids=["trim", "summarize"]
)
async def test_a_request_whose_messages_no_longer_fit_is_still_known_and_can_be_withdrawn(world, overflow):
    desk = await Desk(world).open()
    await world.agent("summarizer", lambda request: "They chatted.")
    await world.agent("desk", desk.reply, model="desk", tools=["refund"], history_limit={"messages": 6, **overflow})
    waiting, approval = await desk.ask_for_refund()
    for _ in range(4):
        await desk.say("any news?")
        assert everything(desk.requests[-1]).count(approval.id) == 1
    assert "refund A-1" not in everything(desk.requests[-1])

    await (withdrawing := await desk.send("never mind")).result()
    assert (await world.app.approvals.get(approval.id)).status == "withdrawn"
    [reminder] = notices_in((await withdrawing.request(1)).messages)
    assert f'{approval.id} for refund({{"order": "A-1"}})' in reminder
    assert notices_in((await withdrawing.request(2)).messages) == []
    await waiting.result()

    fork = await withdrawing.fork(turn=1)
    assert "The request is withdrawn" in (await fork.result()).output


async def test_a_run_with_no_conversation_is_warned_of_its_own_call_that_may_have_run(world):
    @world.app.tool(approval=True)
    def refund(order: str):
        raise OutcomeUnknown("The connection was lost.")

    await world.agent("desk", call("refund", order="A"), call("refund", order="A"), "Sorry.", tools=["refund"])
    [first] = await world.pending(run := await world.start("desk"))
    await world.app.approvals.approve(first.id)

    assert [codes(again) for again in await world.pending(run)] == [["may_have_run"]]
    assert [codes(other) for other in await world.pending(await world.start("desk"))] == [[]]


@pytest.mark.slow
async def test_a_request_for_a_call_that_may_have_run_has_a_warning_until_that_call_is_resolved(world):
    @world.app.tool(approval=True)
    def refund(order: str):
        raise OutcomeUnknown("The connection was lost.")

    def reply(request):
        return call("refund", order=order) if (order := said(request)) else "It did not work."

    await world.agent("desk", reply, tools=["refund"])

    async def ask(order, conversation="c"):
        [request] = await world.pending(run := await world.start("desk", order, conversation=conversation))
        return run, request

    run, first = await ask("A")
    await world.app.approvals.approve(first.id)
    await run.result()

    run, again = await ask("A")
    assert (codes(again), first.call_id in again.warnings[0].message) == (["may_have_run"], True)
    await world.app.approvals.reject(again.id)
    await run.result()
    assert [codes((await ask(*other))[1]) for other in [("B", "c"), ("A", "another")]] == [[], []]

    await world.app.calls.resolve(first.call_id, ran=False)
    assert codes((await ask("A"))[1]) == []
