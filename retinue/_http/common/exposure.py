"""Checks the names of the agents and flows that an app exposes over MCP and OpenAI's protocol."""

from collections.abc import Sequence

from retinue_registry.common.errors import RetinueError
from retinue_registry.common.names import check_name, tool_name_for_model

GET_RUN, CANCEL_RUN = "get_run", "cancel_run"


def check_exposed(names: Sequence[str]) -> list[str]:
    """Validate the names of the agents and flows to serve to other programs, and return them without duplicates.

    Each name also becomes the name of an MCP tool. Raises `invalid_setting` if a name is invalid, or if its tool name
    is already taken.
    """
    by_tool = {GET_RUN: "", CANCEL_RUN: ""}
    for name in names:
        if not isinstance(name, str):
            raise RetinueError("invalid_setting", 'Give each name as a string, as in app.expose("triage", "invoices").')
        try:
            tool = tool_name_for_model(check_name(name))
        except ValueError as error:
            raise RetinueError("invalid_setting", f"Cannot expose that name. {error}") from None
        if by_tool.setdefault(tool, name) != name:
            raise RetinueError(
                "invalid_setting",
                f"Cannot expose '{name}': the tool name {tool} is already taken. Rename the agent or flow.",
            )
    return list(dict.fromkeys(names))
