import pytest

from retinue.testing import call
from retinue_activities.upkeep import hook_dispatcher
from tests.support.provider import fail, hang
from tests.support.scripts import report


@pytest.fixture
def hooked():
    """Return the list of events that the hooks of `desk` have been called with."""
    return []


@pytest.fixture
async def idle_desk(make_world, hooked):
    """Return a world without a worker. Its agents answer, fail, never end, ask to pay, and call another agent."""
    world = await make_world(worker=False)
    for kind in ("approval.requested", "quota.reached"):
        world.app.on(kind)(lambda event: hooked.append(event))
    world.app.tool(name="pay", approval=True)(lambda to: "paid")
    for name in ("talker", "payer", "caller"):
        world.app.add_price(f"openai-chat:{name}", input=1000, output=1000)  # A response costs 0.1.
    await world.agent("talker", lambda request: f"turn {request.turn}")
    await world.agent("broken", fail(400))
    await world.agent("slow", hang)
    await world.agent("payer", lambda request: call("pay", to=request.input), report, tools=["pay"])
    await world.caller("caller", "talker")
    await world.flow("waiter", {"name": "paid", "wait_for": "paid"}, {"name": "more", "wait_for": "more"})
    world.app.expose("caller", "payer")
    return world


@pytest.fixture
async def desk(idle_desk, monkeypatch):
    """Yield the same world as `idle_desk`, with a worker."""
    monkeypatch.setattr(hook_dispatcher, "_POLL_SECONDS", 0.1)
    async with idle_desk.worker():
        yield idle_desk
