import asyncio

import pytest

from retinue_activities.capacity.fair_semaphore import FairSemaphore, Requester, Urgency
from tests.support.provider import INPUT_TOKENS, OUTPUT_TOKENS, fail
from tests.support.steps import each
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("status", "asked", "output"), [(503, ["a", "a", "b", "b", "c"], "From c."), (400, ["a"], None)]
)
async def test_a_fallback_is_used_once_a_models_attempts_are_used_up(make_direct, status, asked, output):
    direct = make_direct(model_attempts=2)
    direct.provider.script("b", fail(429))
    direct.provider.script("c", "From c.")
    await direct.agent("a", fail(status), fallback_models=["openai-chat:b", "anthropic:has-no-key", "openai-chat:c"])
    assert (await direct.run("a")).output == output
    assert [request.model for request in direct.provider.requests] == asked


@pytest.mark.slow
@pytest.mark.parametrize("backlog", ["one agent's", "one tenant's, of many agents"])
async def test_a_backlog_cannot_starve_live_traffic_at_a_limited_provider(world, monkeypatch, backlog):
    monkeypatch.setattr("retinue_activities.capacity.fair_semaphore._MAX_QUEUE_LENGTH", 4)
    world.app.limit_provider("openai-chat", concurrency=2)
    limit, answers = world.app._providers._limits["openai"], asyncio.Semaphore(0)

    async def held(request):
        await answers.acquire()
        return "done"

    await world.agent("batch", held)
    await world.agent("live", "at once")
    if backlog == "one agent's":
        await world.flow("nightly", each("all", list(range(10)), {"name": "one", "agent": "batch"}, concurrency=10))
        batches, waiting = [await world.start("nightly")], 1  # One request waits for room for all the other items.
    else:
        for number in range(10):
            await world.agent(f"batch-{number}", held)
        batches, waiting = [await world.start(f"batch-{number}", tenant="busy") for number in range(10)], 8
    await eventually(lambda: limit._waiting == waiting)
    live = await world.start("live")
    await eventually(lambda: limit._waiting == waiting + 1 and len(world.provider.requests) == 2)

    for _ in range(2):
        answers.release()
    assert (await live.result()).output == "at once"
    for _ in range(8):
        answers.release()
    assert {(await batch.result()).status for batch in batches} == {"completed"}


async def test_a_slot_is_not_lost_when_a_waiter_is_cancelled():
    limit = FairSemaphore(1)

    async def visit():
        async with limit.acquire(requester):
            pass

    async with limit.acquire(requester := Requester("tenant", "agent", Urgency.NEW_ROOT)):
        early, late, last = (asyncio.create_task(visit()) for _ in range(3))
        await asyncio.sleep(0)
        early.cancel()
    late.cancel()  # This task has been granted the slot, but has not run yet.
    await asyncio.wait_for(last, 30)
    assert limit._free == 1


async def test_a_price_can_be_given_for_a_model_that_has_none(direct):
    direct.app.add_price("openai-chat:a", input=2, output=10)
    await direct.agent("a", "done")
    run = await direct.run("a", budget={"max_cost": 1})
    assert run.usage.cost == pytest.approx((2 * INPUT_TOKENS + 10 * OUTPUT_TOKENS) / 1e6)
