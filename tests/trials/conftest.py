import pytest

from retinue.testing import call
from tests.support.scripts import report


@pytest.fixture(autouse=True)
def _quick_polling(monkeypatch):
    monkeypatch.setattr("retinue._client.evals._POLL_SECONDS", 0.05)
    monkeypatch.setattr("retinue_activities.runtime.monitor._POLL_SECONDS", 0.05)
    monkeypatch.setattr("retinue_activities.upkeep.hook_dispatcher._POLL_SECONDS", 0.05)


@pytest.fixture
def touched():
    """Collects the name of each tool, authorizer and hook of the app that runs, in order."""
    return []


@pytest.fixture
async def shop(make_world, touched):
    """A world where `top` calls `leaf`, which calls the tools `look_up` and `number`. Each response costs $0.10."""
    world = await make_world(worker=False)

    def touching(name, result):
        touched.append(name)
        return result

    @world.app.tool
    def look_up(order: str, limit: int = 10):
        return touching("look_up", {"order": order, "limit": limit})

    world.app.tool(name="number")(lambda: touching("number", touched.count("number")))
    world.app.tool(name="pay", approval=True)(lambda to: touching("pay", f"paid {to}"))
    world.app.tool(name="search", read_only=True)(lambda text: touching("search", f"found {text}"))
    world.app.authorize(lambda ctx, call: touching("authorize", call.args.get("order") != "secret"))
    for kind in ("run.ended", "approval.requested", "approval.decided", "quota.reached"):
        world.app.on(kind)(lambda event: touching("hook", None))

    def define(name, *steps, **fields):
        definition = world.define(name, *steps, **{"tools": ["look_up", "number", "pay", "search"], **fields})
        world.app.add_price(str(definition.model), input=1000, output=1000)
        return definition

    world.priced = define
    await world.app.agents.save(
        define("leaf", lambda request: [call("look_up", order=request.input), call("number")], report)
    )
    await world.caller("top", "leaf")
    world.app.add_price("openai-chat:top", input=1000, output=1000)
    async with world.worker():
        yield world
