import pytest

from retinue import ToolContext, ToolError
from tests.flows.harness import FlowHarness


def add_tools(app):
    """Add the tools `echo`, `fail` and `publish`. Return the list of what was published, with its idempotency key."""
    published = []

    @app.tool(local=True)
    async def echo(value):
        return value

    @app.tool
    async def fail():
        raise ToolError("It broke.")

    @app.tool
    async def publish(ctx: ToolContext, what):
        published.append((what, ctx.idempotency_key))
        return what

    return published


@pytest.fixture
def published(world):
    """Give the world the tools of `add_tools`, and return what they publish."""
    return add_tools(world.app)


@pytest.fixture
def flows(app):
    """Runs flows with no Temporal server. It has the tools of `add_tools`, which publish to `flows.published`."""
    harness = FlowHarness(app)
    harness.published = add_tools(app)
    return harness
