"""Converts the value that a tool returned to the text that the model reads.

Reading a value can run the user's code, such as an iterator, a `__str__` method or a serializer. So the value is read
in a thread, and reading stops as soon as the result is known to be over the size limit.
"""

import base64
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

import pydantic_core

from retinue_activities.runtime import user_code
from retinue_activities.tools.context import ToolError, UnreadableResult
from retinue_activities.tools.objects import NoReadableForm, from_pydantic_ai, unpack, with_distinct_keys
from retinue_registry.common import limits
from retinue_registry.common.unicode import well_formed
from retinue_registry.records.files import File, collecting, mention

T = TypeVar("T")

_COMMON_SCALARS = (date, Decimal, UUID)
_ITEMS_PER_THREAD = 256
_DIGITS_PER_BIT = 0.30102
_MAX_DIGITS = 100_000  # Printing an integer takes quadratic time, and holds the GIL.


class Rendered(NamedTuple):
    """A tool's result, converted to text for the model."""

    text: str
    is_json: bool
    files: tuple[File, ...] = ()
    """The files whose handles appear in the text."""


def as_text(value: object) -> Rendered:
    """Convert a tool's return value to text for the model. A string stays text, and other values become JSON.

    If the value is over the size limit, the text may be incomplete, but is still over the limit. Raises
    `UnreadableResult` if the value cannot be converted.
    """
    if isinstance(value, Rendered):
        return value
    if isinstance(rendered := _Reader(threading.Event()).start(value), Rendered):
        return rendered
    raise UnreadableResult("The result holds an async iterator, which cannot be read without an event loop.")


async def call_and_render(body: Callable[[], object], stop: threading.Event, returned: threading.Event) -> Rendered:
    """Call `body`, a tool's function with its arguments bound, and convert the return value to text for the model.

    Setting `stop` aborts the conversion. `returned` is set as soon as the body has returned, so that the caller can
    tell a slow body from a slow conversion. Raises the body's own exception, or `UnreadableResult` if the conversion
    fails.
    """
    reader = _Reader(stop)

    def call_and_read() -> object:
        # A result such as a cursor can be used only in the thread that made it.
        if inspect.isawaitable(result := body()):
            return result
        returned.set()
        return reader.start(result)

    result = await user_code.call(body if inspect.iscoroutinefunction(body) else call_and_read)
    returned.set()
    if isinstance(result, str):
        return as_text(result)
    if result is not reader and not isinstance(result, Rendered):
        result = await user_code.call(reader.start, result)
    return result if isinstance(result, Rendered) else await reader.finish()


class _Reader:
    """Converts one tool result to plain data, and then converts that data to JSON."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._size = 0
        """A lower bound on the size in bytes of the JSON for the data that has been read so far."""
        self._ancestors: set[int] = set()
        self._data: object = None
        self._files: dict[str, File] = {}
        self._unread: list[tuple[AsyncIterable[object], list[object]]] = []
        """The async iterators that are still to be read, each with the list in `_data` that will get its items."""

    def start(self, value: object) -> "Rendered | _Reader":
        """Convert a tool's return value to text for the model, or return `self` if the value holds async iterators.

        In the second case the caller must await `finish`, which reads those iterators and returns the text.
        """
        if isinstance(value := from_pydantic_ai(value), str):
            return Rendered(well_formed(value), False)
        with _errors_as_unreadable():
            self._data = self._collect(value)
        if self._files and isinstance(self._data, str):
            return Rendered(self._data, False, tuple(self._files.values()))
        return self if self._unread else self._render()

    async def finish(self) -> Rendered:
        """Read the async iterators that `start` found, and return the text of the whole result."""
        with _errors_as_unreadable():
            for source, items in self._unread:
                await self._drain(source, items)
        rendered: Rendered = await user_code.call(self._render)
        return rendered

    async def _drain(self, source: AsyncIterable[object], items: list[object]) -> None:
        """Append an async iterator's items to `items` as plain data, stopping early at the size limit."""
        async with AsyncExitStack() as stack:
            if isinstance(source, AsyncGenerator):
                stack.push_async_callback(source.aclose)
            batch = []
            async for item in source:
                batch.append(item)
                if len(batch) == _ITEMS_PER_THREAD:
                    items += await user_code.call(self._collect, batch)
                    batch = []
                if self._is_full():
                    return
            items += await user_code.call(self._collect, batch)

    def _render(self) -> Rendered:
        with _errors_as_unreadable():
            return Rendered(
                pydantic_core.to_json(self._data, inf_nan_mode="null").decode(), True, tuple(self._files.values())
            )

    def _collect(self, value: object) -> Any:
        """Convert a value to plain data, and remember the files that the value contains."""
        with collecting(self._files):
            return self._to_plain(value)

    def _is_full(self) -> bool:
        """Return whether the result is over the size limit. Raises `UnreadableResult` if the call has been stopped."""
        if self._stop.is_set():
            raise UnreadableResult("The call was stopped while its result was read.")
        return self._size > limits.TEXT_BYTES

    def _to_plain(self, value: object) -> Any:
        """Convert a value to data of JSON's types, recursively, and add its size to the result's size so far."""
        if isinstance(value, Enum):
            return self._to_plain(value.value)
        if isinstance(value, str):
            self._size += len(value) + 2
            return well_formed(value)
        if isinstance(value, int):
            return self._integer(value)
        if value is None or isinstance(value, float):
            self._size += 3
            return value
        if isinstance(value, _COMMON_SCALARS):  # `unpack` gives the same value, but is several times slower.
            return self._to_plain(pydantic_core.to_jsonable_python(value))
        if isinstance(value, (bytes, bytearray, memoryview)):
            return self._to_plain(_decoded(bytes(value)))
        if isinstance(value, File):
            return self._to_plain(mention(value))
        if id(value) in self._ancestors:
            return self._to_plain("<circular reference>")
        self._ancestors.add(id(value))
        try:
            return self._compound(value if isinstance(value, (dict, list, tuple)) else unpack(value))
        except NoReadableForm:
            if len(self._ancestors) == 1:  # The unreadable object is the whole result, so there is nothing to show.
                raise
            return self._to_plain(f"<unreadable {type(value).__name__}>")
        finally:
            self._ancestors.discard(id(value))

    def _integer(self, value: int) -> int | str:
        """Return the integer, or its digits as a string if it is too long for Python's JSON parser.

        The digits count towards the size of the tool's result. Raises `ValueError` if there are too many to print
        quickly.
        """
        digits = int(value.bit_length() * _DIGITS_PER_BIT) or 1
        if digits > _MAX_DIGITS:
            raise ValueError(f"An integer has more than {_MAX_DIGITS:,} digits.")
        self._size += digits
        # Python refuses to parse a longer integer, so a flow could not read the result back.
        return value if digits < sys.int_info.default_max_str_digits else pydantic_core.to_json(value).decode()

    def _compound(self, value: object) -> object:
        """Convert a mapping or an iterable to plain data.

        An async iterator becomes a list that `finish` fills later.
        """
        if isinstance(value, Mapping):
            return with_distinct_keys(self._read_items(value.items(), self._entry))
        if isinstance(value, AsyncIterable):
            items: list[object] = []
            self._unread.append((value, items))
            return items
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            return self._read_items(value, self._to_plain)
        return self._to_plain(value)

    def _entry(self, entry: tuple[object, object]) -> tuple[str, object]:
        return self._key(entry[0]), self._to_plain(entry[1])

    def _key(self, key: object) -> str:
        """Convert a mapping's key to a string, in the same way as pydantic for the types that pydantic supports."""
        if not isinstance(key, str) or isinstance(key, Enum):
            try:
                [key] = pydantic_core.to_jsonable_python({key: None})
            except Exception:
                key = _Reader(self._stop)._to_plain([key])[0]
        text = well_formed(key) if isinstance(key, str) else as_text(key).text
        self._size += len(text) + 3
        return text

    def _read_items(self, source: Iterable[Any], read: Callable[[Any], T]) -> list[T]:
        """Return `read(item)` for each item of `source`, stopping early once the result is over the size limit."""
        items, done = iter(source), []
        try:
            for item in items:
                done.append(read(item))
                self._size += 1
                if self._is_full():
                    break
        finally:
            if isinstance(items, Generator):
                items.close()  # The generator's clean-up must run in the thread that iterated it.
        self._size += 0 if done else 1
        return done


@contextmanager
def _errors_as_unreadable() -> Iterator[None]:
    """Convert any error in the `with` block, except a `ToolError`, to `UnreadableResult`.

    The tool has already returned, so the error must not look like a failure of the tool, which could be retried.
    """
    try:
        yield
    except (ToolError, UnreadableResult):
        raise
    except (Exception, SystemExit) as error:
        raise UnreadableResult(repr(error)) from error


def _decoded(data: bytes) -> str:
    """Decode the bytes as UTF-8. If they are not valid UTF-8, return them in base64 with the prefix "base64:"."""
    with suppress(UnicodeDecodeError):
        return data.decode()
    return f"base64:{base64.b64encode(data).decode()}"
