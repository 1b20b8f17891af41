"""Extracts the readable content of an object that is not plain data: its items, its text or its public attributes."""

import dataclasses
import inspect
import re
from collections import Counter, UserString
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import pydantic_core

from retinue_registry.records.files import File

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class NoReadableForm(Exception):
    """An object has no items, no text of its own and no public attributes."""


def unpack(value: Any) -> object:
    """Convert an object to a scalar, a mapping or an iterable, whose items may themselves need unpacking.

    Raises `NoReadableForm` if the object has nothing to show.
    """
    kind = type(value)
    if (own := from_pydantic_ai(value)) is not value:
        return own
    if hasattr(kind, "__pydantic_serializer__"):
        return _dump_model(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, SimpleNamespace):
        return _public(vars(value))
    if isinstance(value, Sequence) and (columns := _columns(value)):
        return with_distinct_keys(zip(columns, value, strict=True))
    if hasattr(kind, "__array__") and hasattr(kind, "items"):  # This matches a pandas DataFrame or Series.
        return dict(value.items())
    if hasattr(kind, "tolist"):
        return value.tolist()
    if _is_collection(value):
        return value
    with suppress(pydantic_core.PydanticSerializationError):
        return pydantic_core.to_jsonable_python(value)
    with suppress(NoReadableForm):
        return _own_text(value)
    if inspect.iscoroutine(value):
        value.close()  # Python would warn that it was never awaited.
    if attributes := _public(_attributes(value)):
        return attributes
    raise NoReadableForm(f"A {kind.__name__} has no readable form. Return plain data, or give it a __str__.")


def with_distinct_keys(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Build a dict from the pairs, renaming repeated keys so that no value is lost. A second `id` becomes `id (2)`."""
    result: dict[str, object] = {}
    repeats = Counter[str]()
    for name, value in pairs:
        key = name
        while key in result:
            repeats[name] += 1
            key = f"{name} ({repeats[name] + 1})"
        result[key] = value
    return result


def from_pydantic_ai(value: object) -> Any:
    """Convert Pydantic AI's `BinaryContent` to a `File`, and its `ToolReturn` to the value inside.

    A `ToolReturn` that also has content becomes `{"result": ..., "content": ...}`. Any other value is returned
    unchanged.
    """
    if not type(value).__module__.startswith("pydantic_ai."):
        return value
    from pydantic_ai import BinaryContent, ToolReturn

    if isinstance(value, BinaryContent):
        return File(value.data, value.identifier, value.media_type)
    if isinstance(value, ToolReturn):  # The `metadata` field is left out, because it is not meant for the model.
        return {"result": value.return_value, "content": value.content} if value.content else value.return_value
    return value


def _dump_model(model: Any) -> object:
    """Serialize a pydantic model in JSON mode.

    If that fails, or if a field holds an iterator that might never end, return the fields as Python objects instead.
    """
    fields = model.__pydantic_serializer__.to_python(model, by_alias=True, warnings=False)
    if not _holds_iterator(fields):
        with suppress(ValueError, NoReadableForm):
            return pydantic_core.to_jsonable_python(model, fallback=_own_text, inf_nan_mode="null")
    return fields


def _holds_iterator(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_iterator, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Iterator)


def _columns(row: Any) -> Sequence[str]:
    """Return the column names of a sqlite3 row, a SQLAlchemy row or a named tuple. Other sequences have no names."""
    return list(row.keys()) if hasattr(type(row), "keys") else getattr(row, "_fields", ())


def _is_collection(value: object) -> bool:
    """Return whether a value in a tool's result should be shown to the model as its items, and not as `str(value)`."""
    if isinstance(value, UserString):
        return False
    if isinstance(value, Mapping | Sequence | Set | MappingView | Iterator | AsyncIterable):
        return True
    # An iterable with its own `__str__`, such as an IP network, is shown as text. An ORM query is shown as its rows.
    return isinstance(value, Iterable) and (type(value).__str__ is object.__str__ or hasattr(value, "all"))


def _own_text(value: object) -> str:
    """Return `str(value)`. Raise `NoReadableForm` if that fails, or shows a memory address or a private attribute."""
    try:
        text = str(value)
    except Exception as error:
        raise NoReadableForm from error
    private = {name for name in _attributes(value) if name.startswith("_")}
    if _ADDRESS.search(text) or not private.isdisjoint(re.findall(r"\b_\w+", text)):
        raise NoReadableForm
    return text


def _attributes(value: object) -> dict[str, object]:
    """Return the attributes in an object's slots and `__dict__`. Properties are left out, because they run code."""
    slots = [
        name
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    ]
    return {**{name: getattr(value, name) for name in slots}, **getattr(value, "__dict__", {})}


def _public(attributes: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if not name.startswith("_")}
