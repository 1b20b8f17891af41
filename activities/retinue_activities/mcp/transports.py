"""Sets up the MCP SDK's HTTP and stdio transports so that one failed request does not affect the others."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from retinue_activities.mcp import stdio_lines
from retinue_activities.mcp.exchange import capture_response, limit_response

# Servers drop an idle connection after 2 s or more, and a call that is sent at that moment has an unknown outcome.
# So the client drops idle connections first.
_KEEP_ALIVE_SECONDS = 1
_SESSION_DELETE_SECONDS = 2


@asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str], connect_seconds: float) -> AsyncIterator[Any]:
    """Open a streamable HTTP transport to an MCP server, and yield its read and write streams."""
    async with (
        httpx2.AsyncClient(
            headers=headers,
            timeout=httpx2.Timeout(None, connect=connect_seconds),  # The tool's own timeout bounds a call.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            event_hooks={"request": [_limit_session_delete], "response": [capture_response, limit_response]},
        ) as client,
        # The SDK's limit on event size is off, because `limit_response` limits both events and whole bodies.
        streamable_http_client(
            url, http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


async def _limit_session_delete(request: httpx2.Request) -> None:
    """Give the DELETE request that ends a session a short timeout, so a silent server cannot delay a worker's exit."""
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(_SESSION_DELETE_SECONDS).as_dict()


@asynccontextmanager
async def over_stdio(command: Sequence[str], env: Mapping[str, str], exited: asyncio.Event) -> AsyncIterator[Any]:
    """Start an MCP server as a subprocess, and yield the streams that read from it and write to it.

    `exited` is set as soon as the server's output ends. The SDK alone would report that only to the next call.
    """
    program, *args = map(str, command)
    parameters = StdioServerParameters(command=program, args=args, env=dict(env), encoding=stdio_lines.ENCODING)
    relayed, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()

    async def relay(output: Any) -> None:
        with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in output:
                await relayed.send(_as_parse_error(item) or item)
            exited.set()

    with Path(os.devnull).open("w") as discarded, relayed, incoming:
        async with stdio_client(parameters, errlog=discarded) as (output, outgoing), anyio.create_task_group() as tasks:
            tasks.start_soon(relay, output)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()


def _as_parse_error(item: SessionMessage | Exception) -> SessionMessage | None:
    """Return a JSON-RPC error for the request that a malformed line answers, or `None` for any other item.

    The SDK would drop the malformed line, and the call would then wait until it timed out.
    """
    for problem in item.errors() if isinstance(item, ValidationError) else []:
        match problem:
            case {"loc": (_, "method"), "type": "missing", "input": {"id": int() | str() as request_id}}:
                error = types.ErrorData(code=types.PARSE_ERROR, message="The answer is not JSON-RPC.")
                return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error))
    return None
