"""The names that an app serves to other programs."""

from collections.abc import Sequence

from retinue_registry.common.errors import RetinueError
from retinue_registry.common.names import check_name, tool_name_for_model

GET_RUN, CANCEL_RUN = "get_run", "cancel_run"


def check_exposed(names: Sequence[str]) -> list[str]:
    """Returns each name once. Each is also the name of an MCP tool, so no two may give the same."""
    by_tool = {GET_RUN: "", CANCEL_RUN: ""}
    for name in names:
        if not isinstance(name, str):
            raise RetinueError("invalid_setting", 'Name what is to be served, as in app.expose("triage", "invoices").')
        try:
            tool = tool_name_for_model(check_name(name))
        except ValueError as error:
            raise RetinueError("invalid_setting", f"Cannot expose that. {error}") from None
        if by_tool.setdefault(tool, name) != name:
            raise RetinueError("invalid_setting", f"Cannot expose '{name}': a tool is named {tool} already. Rename it.")
    return list(dict.fromkeys(names))
