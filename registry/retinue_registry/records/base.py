"""The base classes of the values that users read, and of the requests that users make."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from retinue_registry.common.field_errors import parse, parse_input
from retinue_registry.definitions.budget import Budget

Model = TypeVar("Model", bound=BaseModel)


class Record(BaseModel):
    """An immutable value. Unknown fields are ignored, so that a process can read what a newer one wrote."""

    model_config = ConfigDict(frozen=True)


class Request(Record):
    """The options of one operation, with their defaults and their validation.

    Python, the command line, the HTTP API and the console each build the request, and pass it whole to the function
    that performs the operation. A validator raises `ValueError`, or `RetinueError` if it needs a code of its own.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def build_request(request_class: type[Model], fields: Mapping[str, Any]) -> Model:
    """Build a request from keyword arguments, flags or form fields, or raise `RetinueError`.

    A field whose value is `None` counts as left out, and gets its default. Where `None` could be read as "no limit", as
    in a quota's period or a rollout's hold, Python methods call `parse_input` instead, which refuses `None`.
    """
    known = request_class.model_fields
    given = {name: value for name, value in fields.items() if value is not None or name not in known}
    if "budget" in given and "budget" in known:  # A mistake in a budget has the same error code as in a definition.
        given["budget"] = parse(Budget, given["budget"] or {})
    return parse_input(request_class, given)
