import sys

import pytest

from retinue import Retinue
from tests.support import mcp_raw_server


class Tools:
    """Lists and calls the tools of the MCP server `s` through an app's tool registry, as a run does."""

    def __init__(self, **options):
        app = Retinue()
        app.add_mcp_server("s", **options)
        self.registry = app._tools

    async def tools_for_model(self):
        return await self.registry.tools_for_model(["s.*"])

    async def call(self, name="reply", /, **args):
        return await (await self.registry.current_tool(f"s.{name}")).function(**args)

    async def outcome(self, name="reply", /, **args):
        """Call a tool, and return its result, or its exception as "Type: message"."""
        try:
            return await self.call(name, **args)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


@pytest.fixture
async def server():
    async with mcp_raw_server.RawServer().serving() as server:
        yield server


@pytest.fixture
async def connect(server):
    """Return a function that gives the `Tools` of a raw server, over "json", "sse" or "stdio"."""
    made = []

    def connect(transport="json", *flags, **options):
        server.sse = transport == "sse"
        command = [sys.executable, mcp_raw_server.__file__, *flags]
        made.append(Tools(**({"command": command} if transport == "stdio" else {"url": server.url}), **options))
        return made[-1]

    yield connect
    for tools in made:
        await tools.registry.disconnect()
