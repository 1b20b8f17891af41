"""The filters of expressions. Jinja's own are not used, because several of them can allocate unlimited memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2

from retinue_registry.common import json_values

_allowance: ContextVar[int] = ContextVar("allowance")


@contextmanager
def limiting_output(size: int) -> Iterator[None]:
    """Limit the template filters that run in this context to producing `size` characters and list items in total."""
    token = _allowance.set(size)
    try:
        yield
    finally:
        _allowance.reset(token)


def as_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else _to_json(value)


def _to_json(value: Any) -> str:
    def refuse(other: object) -> None:
        # If `other` is a missing value, formatting it raises a better error, which names the missing field.
        raise TypeError(f"{other} is not JSON.")

    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=refuse)


def _count_output(size: int) -> None:
    """Count `size` characters or list items toward the template filters' output limit. Raise `ValueError` past it."""
    _allowance.set(_allowance.get() - max(size, 0))
    if _allowance.get() < 0:
        raise ValueError("The result is too large. Compute it in a tool.")


def _expect(kind: type, value: Any) -> Any:
    """Return a template filter's input `value` if it is an instance of `kind`, and otherwise raise `TypeError`."""
    if not isinstance(value, kind):
        as_text(value)  # A missing value raises its own error here, which names the missing field.
        raise TypeError(f"The filter takes {json_values.kind_of(kind())}, not {json_values.kind_of(value)}.")
    return value


def _join(items: Any, separator: Any = "") -> str:
    _count_output(len(_expect(list, items)) * len(_expect(str, separator)))
    return str(separator).join(map(as_text, items))


def _replace(text: Any, old: Any, new: Any) -> str:
    _count_output(_expect(str, text).count(old) * len(new))
    return str(text).replace(old, new)


def _default(value: Any, fallback: Any = "") -> Any:
    return fallback if value is None or isinstance(value, jinja2.Undefined) else value


def _where(items: Any, field: Any, wanted: Any = True) -> list[Any]:
    return [item for item in _expect(list, items) if isinstance(item, dict) and item.get(field) == wanted]


def _counting_output(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter so that the length of each text or list that it returns counts toward the output limit."""

    def apply(*args: Any) -> Any:
        result = function(*args)
        _count_output(len(result) if isinstance(result, str | list) else 0)
        return result

    return apply


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "default": _default,
    "length": len,
    "first": lambda items: _expect(list, items)[0],
    "last": lambda items: _expect(list, items)[-1],
    "join": _join,
    "pluck": lambda items, field: [_expect(dict, item).get(field) for item in _expect(list, items)],
    "where": _where,
    "sort": lambda items: sorted(_expect(list, items)),
    "sum": lambda items: sum(_expect(list, items)),
    "min": lambda items: min(_expect(list, items)),
    "max": lambda items: max(_expect(list, items)),
    "lower": lambda text: _expect(str, text).lower(),
    "upper": lambda text: _expect(str, text).upper(),
    "trim": lambda text: _expect(str, text).strip(),
    "replace": _replace,
    "split": lambda text, separator=None: _expect(str, text).split(separator),
    "lines": lambda text: [line for line in _expect(str, text).splitlines() if line.strip()],
    "int": lambda value: int(value),
    "float": lambda value: float(value),
    "round": lambda value, digits=0: round(float(value), digits),
    "string": as_text,
    "tojson": _to_json,
    "fromjson": lambda text: json_values.loads(_expect(str, text)),
}
FILTERS = {name: _counting_output(function) for name, function in _FUNCTIONS.items()}
