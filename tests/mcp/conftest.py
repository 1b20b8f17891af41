import sys

import pytest

from retinue import Retinue
from tests.support import mcp_raw_server


class Tools:
    """An app's tool registry with the one server `s`, used as a turn and a tool call use it."""

    def __init__(self, **options):
        app = Retinue()
        app.add_mcp_server("s", **options)
        self.registry = app._tools

    async def offered(self):
        return await self.registry.offered(["s.*"])

    async def call(self, name="reply", /, **args):
        return await (await self.registry.current_tool(f"s.{name}")).function(**args)

    async def ending(self, name="reply", /, **args):
        """The call's result, or its exception as "Type: message"."""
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
    """Gives the `Tools` of a raw server, over "json", "sse" or "stdio"."""
    made = []

    def connect(transport="json", *flags, **options):
        server.sse = transport == "sse"
        command = [sys.executable, mcp_raw_server.__file__, *flags]
        made.append(Tools(**({"command": command} if transport == "stdio" else {"url": server.url}), **options))
        return made[-1]

    yield connect
    for tools in made:
        await tools.registry.disconnect()
