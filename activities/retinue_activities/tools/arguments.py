"""Reads the unvalidated arguments of a model's tool call, and words the error for invalid arguments."""

import json

from pydantic_ai.messages import ToolCallPart

from retinue_registry.common.field_errors import list_problems


def raw_arguments(part: ToolCallPart) -> str:
    """Return a tool call's arguments as text, which should be a JSON object but has not been validated.

    Providers send a call without arguments as null or as empty text. Both become `{}`.
    """
    return (part.args.strip() or "{}") if isinstance(part.args, str) else json.dumps(part.args or {})


def describe_invalid(tool_name: str, error: ValueError) -> str:
    """Return the message that tells the model why its arguments for a tool are invalid."""
    return f"The arguments for '{tool_name}' are invalid, so it did not run. {list_problems(error)}."
