"""Records what happened to one request to an MCP server, in order to tell whether the tool ran.

The MCP SDK reports an HTTP failure as if the server had sent a JSON-RPC error, and rejects a whole result because of
one faulty field. So the hooks in this module capture the raw HTTP response and the raw result. The SDK's exceptions and
log records can quote a header or an environment variable, so their text is never passed on.
"""

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp import ConnectionClosedError, MCPError, types

from retinue_activities.mcp.listing import size_problem
from retinue_activities.runtime.message_limits import MESSAGE_TOO_LARGE, limit_messages
from retinue_activities.tools.context import NotStarted, OutcomeUnknown, ToolError, UnreadableResult
from retinue_registry.common.limits import MCP_TOOLS

_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_GATEWAY_GAVE_UP = (408, 499)
_MAY_CARRY_AN_ANSWER = (400, 404, 500)
_SESSION_EXPIRED = (400, 404, 410)  # The MCP specification says 404, but many servers send 400.
_SESSION_IN_DOUBT = (*_SESSION_EXPIRED, 401, 500)
_ADVICE = {
    401: "It needs other credentials in its headers",
    403: "Its credentials do not allow this",
    404: "Its URL may be wrong",
    413: "Send less",
    429: "It is limiting requests, so try again later",
}

_current = ContextVar["Exchange | None"]("mcp_exchange", default=None)


@dataclass(repr=False)
class Exchange:
    """The raw response and result of one MCP request, from which the meaning of a failure is worked out."""

    method: str
    result: dict[str, Any] | None = None
    """The latest result for `method`, before the SDK validated it. One call can take several round trips."""
    response: httpx2.Response | None = None
    """The HTTP response of the latest round trip."""
    exceeded_limit: str | None = None
    """A description of the size limit that the HTTP response exceeded, if it exceeded any."""

    @contextmanager
    def observed(self) -> Iterator[None]:
        """Store in this object the raw HTTP response and result of the MCP request that is sent inside the block.

        A context variable is enough for that, because the SDK sends each request in its caller's context.
        """
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def needs_new_session(self) -> bool:
        """Return whether the HTTP status suggests that the session is broken, so later requests need a new session."""
        return self._status in _SESSION_IN_DOUBT and not self._refused_arguments

    @property
    def found_session_expired(self) -> bool:
        """Return whether the server rejected the request because its session had expired.

        The tool did not run in that case, so the request can safely be sent again in a new session.
        """
        had_session = self.response is not None and "mcp-session-id" in self.response.request.headers
        is_unanswered = self.result is None and not self._error_has_request_id
        return had_session and self.needs_new_session and self._status in _SESSION_EXPIRED and is_unanswered

    def to_call_error(self, server: str, error: Exception) -> Exception:
        """Convert an error of the MCP SDK to the exception that says whether the tool ran.

        The result is a `NotStarted`, `ToolError`, `OutcomeUnknown` or `UnreadableResult`. Its message may quote the
        server, so the caller must remove secrets from it.
        """
        subject, status, cause = f"The MCP server '{server}'", self._status, self.describe(error)
        if self.result is None and self._never_reached_tool(error):
            return NotStarted(f"{subject} turned it away ({cause})." if status else f"{subject} is unavailable.")
        if self.exceeded_limit and status == 200 and self._content_type.startswith("application/json"):
            return UnreadableResult(f"{subject} answered, but {self.exceeded_limit}.")
        if self.exceeded_limit:  # In a stream, the oversized message may have been a notification and not the answer.
            return OutcomeUnknown(f"{subject} gave no answer ({cause}).")
        if self._is_from_server(error):
            return ToolError(cause)
        if isinstance(error, ConnectionClosedError) or status not in (None, 200):
            return OutcomeUnknown(f"{subject} gave no answer ({cause}).")
        return UnreadableResult(f"{subject} answered with something that is no MCP result ({cause}).")

    def describe(self, error: BaseException) -> str:
        """Return the cause of a failed request in a few words.

        The words may quote the server, so the caller must remove secrets from them.
        """
        if isinstance(error, BaseExceptionGroup):
            return self.describe(error.exceptions[0])
        if self.exceeded_limit:
            return self.exceeded_limit
        if isinstance(error, MCPError) and error.message == MESSAGE_TOO_LARGE:
            return error.message
        if self._is_from_server(error) and isinstance(error, MCPError):
            details = [error.message or f"Error {error.code}", error.data]
            return " ".join(str(detail) for detail in details if detail)
        if (status := self._status) and status >= 300:
            return ". ".join(filter(None, [f"HTTP {status}", _ADVICE.get(status)]))
        return type(error.__cause__ or error).__name__

    def _never_reached_tool(self, error: Exception) -> bool:
        """Return whether the request was never sent, or was rejected over HTTP before the tool could run."""
        if (status := self._status) is None:
            return isinstance(error.__cause__, _NEVER_SENT)
        if self.found_session_expired:
            return True
        return 300 <= status < 500 and status not in _GATEWAY_GAVE_UP and not self._is_from_server(error)

    def _is_from_server(self, error: BaseException) -> bool:
        """Return whether the server itself sent this error. The SDK also invents errors, for unreadable responses."""
        if isinstance(error, MCPError) and self._error_has_request_id:
            return True
        if type(error) is not MCPError or error.code == types.PARSE_ERROR:
            return False
        if self.response is None:
            return True
        if self._status == 200:
            return self._content_type.startswith(("application/json", "text/event-stream"))
        return self._error_in_body is not None

    @property
    def _status(self) -> int | None:
        return None if self.response is None else self.response.status_code

    @property
    def _content_type(self) -> str:
        return "" if self.response is None else self.response.headers.get("content-type", "").lower()

    @property
    def _refused_arguments(self) -> bool:
        """Return whether the response is an HTTP 400 that carries the JSON-RPC error for invalid parameters."""
        return self._status == 400 and (error := self._error_in_body) is not None and error.code == types.INVALID_PARAMS

    @property
    def _error_has_request_id(self) -> bool:
        """Return whether the body of an HTTP error has this request's JSON-RPC id.

        If so, the server read the request, and may have run the tool.
        """
        if self.response is None or (message := self._message_in_body) is None or message.id is None:
            return False
        return bool(message.id == json.loads(self.response.request.content).get("id"))

    @property
    def _error_in_body(self) -> types.ErrorData | None:
        return message.error if (message := self._message_in_body) else None

    @property
    def _message_in_body(self) -> types.JSONRPCError | None:
        """Return the JSON-RPC error message in the body of an HTTP error response, or `None` if there is none."""
        if self.response is not None and self._status in _MAY_CARRY_AN_ANSWER:
            with suppress(httpx2.ResponseNotRead, ValueError):  # The SDK reads only a body that is JSON.
                return types.JSONRPCError.model_validate_json(self.response.content)
        return None


async def capture_response(response: httpx2.Response) -> None:
    """Store an HTTP response in the `Exchange`, the object that tracks the MCP request in progress.

    This is a hook for the HTTP client. Only the first response to a POST that is not a redirect is kept, because later
    responses belong to other messages, such as the client's answer to a ping.
    """
    exchange = _current.get()
    if exchange and response.request.method == "POST" and (exchange.response is None or exchange.response.is_redirect):
        exchange.response = response


async def limit_response(response: httpx2.Response) -> None:
    """Make reading an HTTP response fail once it exceeds the size limit. This is a hook for the HTTP client."""
    exchange = _current.get()

    def refusal(cause: str) -> Exception:
        if exchange:
            exchange.exceeded_limit = cause
        return httpx2.SSEError(cause)  # After any other error, the SDK would ask for the same event again.

    limit_messages(response, refusal)


async def capture_result(message: Any, send: Any) -> dict[str, Any]:
    """Send an MCP message with `send`, and store its raw result in the `Exchange` that tracks the request in progress.

    This is middleware for the SDK's client. For `tools/list` and `tools/call`, the SDK gets back a stripped-down
    result, so that it does not validate large or faulty content.
    """
    exchange = None if message.is_notification else _current.get()
    if exchange:
        exchange.response = None
    result: dict[str, Any] = await send(message)
    if exchange and message.method == exchange.method:
        exchange.result = result
    if message.method == "tools/list" and isinstance(entries := result.get("tools"), list):
        return {**result, "tools": await asyncio.to_thread(lambda: list(_reduce_entries(entries[:MCP_TOOLS])))}
    if message.method == "tools/call" and "content" in result:
        # The SDK would validate these two fields on the event loop, which is slow for a large result.
        return {**result, "content": [], "structuredContent": None}
    return result


def _reduce_entries(entries: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield the entries of an MCP tool list, reduced to each tool's name and parameter schemas.

    The SDK needs those schemas, because they say which arguments it must repeat in HTTP headers. An entry that is
    malformed or too large is skipped.
    """
    for entry in entries:
        match entry:
            case {"name": str(name), "inputSchema": {"properties": dict(properties)}} if not size_problem(properties):
                readable = {key: schema for key, schema in properties.items() if isinstance(schema, dict)}
                yield {"name": name, "inputSchema": {"type": "object", "properties": readable}}


# Drop the SDK's log records during Retinue's requests, as they can quote secrets. The app's own use of it still logs.
for _name in ("client", "mcp.client.stdio", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher"):
    logging.getLogger(_name).addFilter(lambda _: _current.get() is None)
