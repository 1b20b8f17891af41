"""An MCP server's tools, as tools of the registry."""

import asyncio
import copy
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from retinue_activities.mcp.endpoint import Endpoint as Endpoint
from retinue_activities.mcp.listing import ListedTool, Listing
from retinue_activities.runtime.log import logger
from retinue_activities.runtime.user_code import detach
from retinue_activities.tools.context import NotStarted
from retinue_activities.tools.tool import ApprovalRule, Tool
from retinue_registry.common import json_schemas, json_values
from retinue_registry.common.errors import RetinueError
from retinue_registry.common.field_errors import Mismatch
from retinue_registry.common.names import shown_tool_name

if TYPE_CHECKING:
    from pydantic_ai.tools import ToolDefinition

    from retinue_activities.mcp.connection import Connection

_LISTING_SECONDS = 10
_RECOVERY_SECONDS = 5


@dataclass(frozen=True)
class McpTool(Tool):
    listed: ListedTool = field(default_factory=ListedTool)

    def _check_function(self) -> None:
        pass  # Its name and parameters are the server's.

    @property
    def definition(self) -> "ToolDefinition":
        from pydantic_ai.tools import ToolDefinition

        return ToolDefinition(
            name=shown_tool_name(self.name),
            description=self.listed.description,
            parameters_json_schema=self.listed.shown_schema,
            strict=False,  # Left to choose, Pydantic AI closes every object that does not say it is open.
        )

    def parse(self, args: str) -> dict[str, Any]:
        if not isinstance(parsed := json_values.loads(args), dict):
            raise Mismatch(f"They must be a JSON object, and are {json_values.kind_of(parsed)}")
        if problems := json_schemas.mismatch(self.listed.input_schema, parsed):
            raise Mismatch(problems)
        return parsed

    def load_arguments(self, args: str) -> dict[str, Any]:
        return self.parse(args)

    def unwrap_arguments(self, args: dict[str, Any]) -> dict[str, Any]:
        return args


class McpServer:
    def __init__(
        self,
        name: str,
        endpoint: Endpoint,
        approval: ApprovalRule | Collection[str],
        read_only: bool | Collection[str],
        **options: Any,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
            raise RetinueError("invalid_tool", "An MCP server's name has 1 to 32 ASCII letters, digits, _ and -.")
        if (
            bool(endpoint.command) == bool(endpoint.url)
            or isinstance(endpoint.command, str)
            or isinstance(approval, str)
            or isinstance(read_only, str)
        ):
            message = (
                f"Give the MCP server '{name}' either command=[program, ...] or url=, and list names in approval= "
                "and read_only=."
            )
            raise RetinueError("invalid_tool", message)
        self.name = name
        self._endpoint = endpoint
        self._asking = set(approval) if isinstance(approval, Collection) else None
        rule = True if isinstance(approval, Collection) else approval
        self._template = McpTool(function=self._call, name=f"{name}.*", approval=rule, local=False, **options)
        self._read_only = set(read_only) if isinstance(read_only, Collection) else {"*"} if read_only else set()
        self._listing = Listing()
        self._is_recorded = False
        self._unmatched: set[str] = set()
        self._stale_at = 0.0
        self._refreshing: asyncio.Task[None] | None = None

    def tool(self, name: str) -> Tool:
        """The tool with this name, as the server last listed it."""
        # A name in `approval` that fits no tool may be a slip for any of them.
        asks = self._asking is None or name == "*" or bool(self._spellings(name) & self._asking or self._unmatched)
        return replace(
            self._template,
            function=partial(self._call, name),
            name=f"{self.name}.{name}",
            approval=self._template.approval if asks else False,
            approvers=self._template.approvers if asks else None,
            read_only=bool(self._spellings(name) & self._read_only),
            listed=self._listing.tools.get(name, ListedTool()),
        )

    def replaced_by(self, in_process: Any) -> "McpServer":
        """A copy with the same options that talks to this server object, or that is always down if it is `None`."""
        twin = copy.copy(self)
        twin.__dict__.pop("_connection", None)
        twin._endpoint, twin._listing = Endpoint(None, {}, None, {}, in_process), Listing()
        twin._refreshing, twin._stale_at = None, 0.0
        return twin

    def as_recorded(self, tools: Mapping[str, ListedTool]) -> "McpServer":
        """A copy that lists these tools, and never connects."""
        twin = self.replaced_by(None)
        twin._listing, twin._is_recorded = Listing(dict(tools)), True
        return twin

    def all_tools(self) -> list[Tool]:
        return [self.tool(name) for name in self._listing.tools]

    async def refresh(self) -> None:
        """List the tools again if that is due. A listing that is merely old is renewed in the background."""
        if self._is_recorded:
            return
        if not self._stale_at or self._connection.may_have_new_tools:
            await asyncio.wait([self._start_listing()])
        elif self._stale_at <= time.monotonic():
            listing = self._start_listing()
            if not self._listing.tools:  # There is no earlier listing to go on with, so a quick server is waited for.
                await asyncio.wait([listing], timeout=_RECOVERY_SECONDS)

    async def current_tool(self, name: str) -> Tool:
        """The tool, with a session open to call it in. Raises `NotStarted`."""
        await self._connection.connect()
        if name in self._listing.tools or name in self._listing.faults:
            await self.refresh()
        else:  # Another worker may have offered it from a newer listing.
            await asyncio.wait([listing := self._start_listing()])
            if not listing.cancelled() and (failure := listing.exception()):
                raise failure
        if name in self._listing.tools:
            return self.tool(name)
        if name in self._listing.faults:
            raise NotStarted(f"The MCP server '{self.name}' describes '{name}' with a schema that cannot be used.")
        raise NotStarted(f"The MCP server '{self.name}' has no tool named '{name}' now.")

    async def disconnect(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
        self._refreshing, self._stale_at = None, 0.0
        if connection := self.__dict__.pop("_connection", None):
            await connection.close()

    def _start_listing(self) -> asyncio.Task[None]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = detach(self._list())
        return self._refreshing

    async def _list(self) -> None:
        """Replace the listing, and warn of what is newly wrong with it. A failure keeps the last one."""
        try:
            earlier, self._listing = self._listing, await self._connection.list_tools()
        finally:
            self._stale_at = time.monotonic() + _LISTING_SECONDS
        for name, fault in sorted(self._listing.faults.items() - earlier.faults.items()):
            logger.warning("The MCP server %r has a faulty tool, %r. %s", self.name, name, fault)
        names = [*self._listing.tools, *self._listing.faults]
        unmatched = (self._asking or set()).difference(*map(self._spellings, names))
        if unmatched and unmatched != self._unmatched:
            logger.warning(
                "The MCP server %r has no tool %r, so all its tools need approval.", self.name, min(unmatched)
            )
        self._unmatched = unmatched

    def _spellings(self, name: str) -> set[str]:
        return {name, f"{self.name}.{name}", shown_tool_name(f"{self.name}.{name}"), "*", f"{self.name}.*"}

    async def _call(self, name: str, /, **args: Any) -> Any:
        listed = self._listing.tools.get(name, ListedTool())
        return await self._connection.call(name, args, listed.output_schema)

    @cached_property
    def _connection(self) -> "Connection":
        from retinue_activities.mcp.connection import Connection

        return Connection(self.name, self._endpoint, self._template.timeout.total_seconds())
