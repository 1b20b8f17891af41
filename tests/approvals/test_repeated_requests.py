"""A call that equals a pending one makes no second request."""

import asyncio

import pytest

from retinue.testing import call
from tests.approvals.shop import ESCALATE, REFUND, TOOLS, Shop
from tests.support.scripts import heard, report, start
from tests.support.waiting import eventually
from tests.support.web import as_holder, client_as, token_of


@pytest.fixture
def shop(world):
    return Shop(world.app, compare=["order", "amount"])


def once(step):
    """Return a script that answers each user's message with `step`, and anything else with what it has read."""
    return lambda request: step(request) if request.input.startswith("Refund") and is_new(request) else report(request)


def is_new(request):
    return request.body["messages"][-1]["role"] == "user"


def refunding(request):
    return call("refund", order=request.input.split()[1], amount=30, note=request.input)


async def statuses(world):
    return sorted(one.status for one in await world.app.calls.list(tool="refund"))


@pytest.mark.database
@pytest.mark.parametrize("asker", ["desk", "billing"])
async def test_a_conversation_asks_once_until_it_has_heard_the_outcome(world, shop, asker):
    await world.agent("billing", refunding, report, tools=TOOLS)
    step = refunding if asker == "desk" else lambda request: call("billing", query=request.input)
    await world.agent("desk", once(step), tools=TOOLS, callable_agents=["billing"], sub_agents=ESCALATE)
    [request] = await world.pending(first := await world.start("desk", "Refund A", conversation="c"))

    assert (
        f"is waiting already. The request {request.id}"
        in (await world.run("desk", "Refund A now", conversation="c")).output
    )
    await world.pending(await world.start("desk", "Refund B", conversation="c"))
    await world.pending(await world.start("desk", "Refund A", conversation="another"))
    assert await statuses(world) == ["refused", "waiting", "waiting", "waiting"]

    await world.app.approvals.approve(request.id)
    await first.result()
    await world.pending(await world.start("desk", "Refund A again", conversation="c"))
    assert shop.paid == ["A"]


@pytest.mark.parametrize("asker", ["desk", "billing"])
@pytest.mark.parametrize(
    ("verdict", "told"), [("approve", "has run. Its result: Refunded 30."), ("reject", "rejected")]
)
async def test_a_model_that_still_believes_that_a_call_waits_is_told_what_became_of_it(
    world, shop, asker, verdict, told
):
    thinking, decided = asyncio.Event(), asyncio.Event()

    async def slowly(request):
        thinking.set()
        await decided.wait()
        return REFUND

    await world.agent("billing", REFUND, report, tools=TOOLS)
    steps = [REFUND if asker == "desk" else call("billing", query="A"), slowly, report]
    await world.agent("desk", *steps, tools=TOOLS, callable_agents=["billing"], sub_agents=ESCALATE)
    [request] = await world.pending(await world.start("desk", conversation="c"))
    second = await world.start("desk", "Go ahead.", conversation="c")
    await thinking.wait()
    await getattr(world.app.approvals, verdict)(request.id)

    async def has_ended():
        return (await world.app.calls.get(request.call_id)).ended_at

    await eventually(has_ended)
    decided.set()
    assert (told in heard(await second.result())[0], await world.app.approvals.count(status=None)) == (True, 1)


@pytest.mark.database
async def test_background_tasks_that_start_together_make_one_request(world, shop):
    await world.agent("billing", REFUND, report, tools=TOOLS)
    settings = {"approvals": "escalate"}
    await world.agent("desk", [start("billing")] * 3, "Started.", callable_agents=["billing"], sub_agents=settings)
    await world.run("desk", conversation="c")

    async def all_have_called():
        return len(found := await statuses(world)) == 3 and found

    assert await eventually(all_have_called) == ["refused", "refused", "waiting"]


@pytest.mark.slow
async def test_a_task_that_has_ended_unread_is_not_repeated_until_the_conversation_has_heard(world, shop):
    thinking, decided = asyncio.Event(), asyncio.Event()

    async def slowly(request):
        thinking.set()
        await decided.wait()
        return REFUND

    await world.agent("billing", REFUND, report, tools=TOOLS)
    steps = [start("billing"), "Started.", slowly, report, REFUND]
    await world.agent("desk", *steps, tools=TOOLS, callable_agents=["billing"], sub_agents={"approvals": "escalate"})
    [request] = await world.pending(first := await world.run("desk", conversation="c"))
    second = await world.start("desk", "Go ahead.", conversation="c")
    await thinking.wait()
    await world.app.approvals.approve(request.id)
    await world.settled(first)
    decided.set()
    assert "has run. Its result: Refunded 30." in heard(await second.result())[0]
    assert [case.outcome for case in (await world.app.eval("desk", from_runs=1)).cases] == ["passed"]

    [again] = await world.pending(await world.start("desk", "Once more.", conversation="c"))
    context = (await world.app.approvals.get(again.id)).context
    assert [one.text for one in context.earlier_messages if one.role == "user"] == ["go", "Go ahead."]


async def test_a_call_that_was_withdrawn_can_be_asked_for_again_at_once(world, shop):
    withdraw = lambda _: call("withdraw_request", request_id=request.id, reason="A mistake.")  # noqa: E731
    await world.agent("desk", REFUND, withdraw, REFUND, report, tools=TOOLS)
    [request] = await world.pending(await world.start("desk", conversation="c"))
    [new] = await world.pending(await world.start("desk", conversation="c"))
    assert new.id != request.id


@pytest.mark.database
async def test_three_regenerates_at_once_make_one_request_for_each_caller_and_user(world, shop):
    together = asyncio.Barrier(5)

    async def refund_together(request):
        await together.wait()
        return REFUND

    await world.agent("desk", refund_together, report, tools=TOOLS)
    world.app.expose("desk")
    world.app.add_token("other", token_of("other"), role="operator")
    senders = [("front", "ann")] * 3 + [("front", "bob"), ("other", "ann")]
    async with client_as(world.app, "front", role="operator") as client:

        async def send(number, caller, user):
            body = {"model": "desk", "user": user, "messages": [{"role": "user", "content": "Refund A."}]}
            headers = as_holder(token_of(caller)) | ({"idempotency-key": "one"} if number == 0 else {})
            return (await client.post("/v1/chat/completions", json=body, headers=headers)).text

        replies = await asyncio.gather(*(send(number, *sender) for number, sender in enumerate(senders)))

    assert sorted((one.started_by, one.user) for one in await world.app.approvals.list()) == sorted(set(senders))
    assert sum("is waiting already" in one for one in replies) == 2


async def test_runs_outside_any_conversation_ask_separately(world, shop):
    await world.agent("desk", REFUND, report, tools=TOOLS)
    for _ in range(2):
        await world.pending(await world.start("desk", user="ann"))
    assert await world.app.approvals.count() == 2
