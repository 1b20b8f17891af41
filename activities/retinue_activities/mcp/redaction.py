"""Removes the values of an MCP server's headers and environment from its messages, such as "bad token abc"."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

_SHORTEST_SECRET = 8


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = sorted({form for secret in secrets for form in _forms_of(secret)}, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        """Return a copy of a JSON value in which every secret is replaced by "[redacted]"."""
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        for form in self._forms if isinstance(value, str) else []:
            value = value.replace(form, "[redacted]")
        return value


def _forms_of(value: str) -> set[str]:
    """Return the strings by which a server's message could reveal a secret value.

    These are the whole value, each of its words (such as the token after "Bearer"), and the password if the value is a
    URL. Each is included as it is, JSON-escaped and URL-escaped. Very short strings are left out.
    """
    parts = {value, *value.split(), *re.findall(r"://[^:/]*:(.+)@", value)}
    secrets = [part for part in parts if len(part) >= _SHORTEST_SECRET]
    escapes: list[Callable[[str], str]] = [
        lambda text: json.dumps(text)[1:-1],
        lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
        quote,
    ]
    return {*secrets, *(escape(secret) for secret in secrets for escape in escapes)}
