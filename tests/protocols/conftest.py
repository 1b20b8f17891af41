from contextlib import AsyncExitStack

import pytest

from retinue.cli.serving import serving
from retinue.testing import call
from tests.support.scripts import report
from tests.support.sources import agent
from tests.support.web import token_of


@pytest.fixture
def refunds():
    return []


@pytest.fixture
async def serve(world, refunds):
    """Yield a function that starts a server and returns its URL. It exposes `echo`, `payer` and the given names."""
    world.app.tool(name="refund")(lambda: refunds.append(1) or "refunded")
    world.app.tool(name="pay", approval=True)(lambda: "paid")
    await world.agent("echo", lambda request: request.input, description="Says it back.")
    await world.agent("hidden", "Secret.")
    await world.agent("payer", call("pay"), report, tools=["pay"])
    for name, principal in {
        "ops": {"role": "operator", "tenant": "acme"},
        "rival": {"role": "operator", "tenant": "globex"},
        "watcher": {"role": "viewer"},
        "ann": {"role": "user", "tenant": "acme", "agents": ["echo", "a", "hidden"]},
    }.items():
        world.app.add_token(name, token_of(name), **principal)
    async with AsyncExitStack() as stack:

        async def serve(*names):
            world.app.expose("echo", "payer", *names)
            return await stack.enter_async_context(serving(world.app, "127.0.0.1", 0, [], "--port"))

        yield serve


@pytest.fixture
async def url_without_temporal(app):
    """Yield the URL of a server that exposes `echo`, for requests that are refused before a run starts."""
    app.add_agent(agent("echo"))
    app.add_token("ops", token_of("ops"), role="operator", tenant="acme")
    app.expose("echo")
    async with serving(app, "127.0.0.1", 0, [], "--port") as url:
        yield url
