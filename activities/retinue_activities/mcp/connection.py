"""One worker's connection to an MCP server. It opens a session when one is needed, and another when that is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import Client
from pydantic import ValidationError

from retinue_activities.mcp import results
from retinue_activities.mcp.endpoint import Endpoint
from retinue_activities.mcp.exchange import Exchange
from retinue_activities.mcp.listing import MOST_PAGES, Listing, read_listing, size_of
from retinue_activities.mcp.redaction import Redactor
from retinue_activities.mcp.session import Session, Unavailable
from retinue_activities.runtime.log import logger
from retinue_activities.tools.context import NotStarted, ToolError
from retinue_activities.tools.results import as_text
from retinue_registry.common import limits
from retinue_registry.common.json_schemas import mismatch
from retinue_registry.common.schema_dialects import Schema
from retinue_registry.records.files import collecting


class _RequestFailed(Exception):
    def __init__(self, exchange: Exchange, error: Exception) -> None:
        self.exchange = exchange
        self.error = error


class Connection:
    def __init__(self, name: str, endpoint: Endpoint, seconds: float) -> None:
        self.may_have_new_tools = False
        """Whether the server has announced a change, or a session has begun, since the last listing began."""
        self._name = name
        self._endpoint = endpoint
        self._seconds = seconds
        # A call that cannot connect has to find out before its timeout does, which would mean an unknown outcome.
        self._reconnect_seconds = seconds / 2
        self._redact = Redactor([*endpoint.env.values(), *endpoint.headers.values()])
        self._sessions: list[Session] = []  # The last is the current one. The others are ending.

    async def connect(self) -> None:
        """Have a session open. Raises `NotStarted`."""
        try:
            with (session := self._session()).kept_open():
                await session.client(self._seconds)
        except Unavailable as error:
            raise self._unavailable(str(error)) from None

    async def list_tools(self) -> Listing:
        """Raises `NotStarted`."""
        deadline = asyncio.get_running_loop().time() + self._seconds
        try:
            await self.connect()
        finally:
            self.may_have_new_tools = False
        try:
            async with asyncio.timeout_at(deadline):
                entries, is_whole = await self._list_entries()
        except _RequestFailed as failed:
            raise self._unavailable(failed.exchange.describe(failed.error)) from None
        except TimeoutError:
            raise self._unavailable(f"no list of tools within {self._seconds:g} s") from None
        except Unavailable as error:
            raise self._unavailable(str(error)) from None
        return await asyncio.to_thread(read_listing, entries, self._redact, is_whole=is_whole)

    async def call(self, tool: str, args: dict[str, Any], output_schema: Schema | None) -> Any:
        """The tool's result. Raises `ToolError`, `NotStarted`, `OutcomeUnknown` or `UnreadableResult`."""
        try:
            result = await self._request("tools/call", lambda client: client.call_tool(tool, args))
        except Unavailable as error:
            raise self._unavailable(str(error)) from None
        except _RequestFailed as failed:
            ending = failed.exchange.ending(self._name, failed.error)
            raise type(ending)(await asyncio.to_thread(self._redact, str(ending))) from None
        return await asyncio.to_thread(self._read_result, tool, result, output_schema)

    def _read_result(self, tool: str, result: dict[str, Any], output_schema: Schema | None) -> Any:
        if results.is_error(result):
            raise ToolError(self._redact(results.error_text(result)))
        if output_schema and (problems := mismatch(output_schema, self._redact(result.get("structuredContent")))):
            message = "The result of '%s.%s' breaks the tool's outputSchema, and is passed on as it is: %s."
            logger.warning(message, self._name, tool, problems)
        with collecting({}) as files:
            value = self._redact(results.value_of(result))
        return as_text(value)._replace(files=tuple(files.values())) if files else value

    async def close(self) -> None:
        sessions, self._sessions = self._sessions, []
        for session in sessions:
            session.close()
        if sessions:
            await asyncio.wait([session.holder for session in sessions])

    async def _list_entries(self) -> tuple[list[Any], bool]:
        """The entries, and whether they are all that the server has."""
        entries: list[Any] = []
        cursors: list[str | None] = [None]
        size = 0
        while len(cursors) <= MOST_PAGES and len(entries) <= limits.MCP_TOOLS:
            page = await self._request("tools/list", lambda client: client.list_tools(cursor=cursors[-1]))
            if not isinstance(page.get("tools"), list):
                raise Unavailable("its answer to tools/list has no list of tools")
            if (size := size + await asyncio.to_thread(size_of, page)) > limits.MESSAGE_BYTES:
                break
            entries += page["tools"]
            if not (cursor := page.get("nextCursor")) or str(cursor) in cursors:
                return entries, True
            cursors.append(str(cursor))
        return entries, False

    async def _request(
        self, method: str, send: Callable[[Client], Awaitable[object]], *, may_resend: bool = True
    ) -> dict[str, Any]:
        """The result as the server sent it. Raises `Unavailable` if nothing was sent, and else `_RequestFailed`."""
        exchange = Exchange(method)
        with (session := self._session()).kept_open():
            client = await session.client(self._reconnect_seconds)
            try:
                with exchange.observed(), suppress(ValidationError):  # A result in the wrong shape is still a result.
                    await send(client)
                if exchange.result is None:
                    raise ValueError("The SDK refused the answer before it was noted.")
                return exchange.result
            except Exception as error:
                if exchange.spoils_session:
                    session.retire()
                if not (may_resend and exchange.found_session_expired):
                    raise _RequestFailed(exchange, error) from None
        return await self._request(method, send, may_resend=False)

    def _session(self) -> Session:
        if not self._sessions or not self._sessions[-1].takes_requests:
            self._sessions = [session for session in self._sessions if not session.holder.done()]
            for session in self._sessions:
                session.retire()
            self._sessions.append(Session(self._endpoint, self._reconnect_seconds, self._expect_new_tools))
        return self._sessions[-1]

    def _expect_new_tools(self) -> None:
        self.may_have_new_tools = True

    def _unavailable(self, cause: str) -> NotStarted:
        cause = self._redact(cause)[: limits.REASON_CHARACTERS]
        logger.warning("The MCP server %r is unavailable: %s", self._name, cause)
        return NotStarted(f"The MCP server '{self._name}' is unavailable.")
