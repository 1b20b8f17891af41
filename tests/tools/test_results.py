"""What the model reads of the values that tools return."""

import array
import asyncio
import enum
import ipaddress
import itertools
import json
import sqlite3
import threading
import uuid
from collections import UserDict, deque, namedtuple
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, make_dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

import pydantic_core
import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer
from sqlalchemy import result_tuple

from retinue_activities.tools.context import UnreadableResult
from retinue_activities.tools.results import as_text, call_and_render
from retinue_registry.common import limits


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Named(Plain):
    def __str__(self):
        return self.name


class Telltale(Plain):
    def __repr__(self):
        return f"Telltale({vars(self)})"


class Slotted:
    __slots__ = ("_key", "n", "unset")

    def __init__(self):
        self.n, self._key = 1, "secret"


@dataclass
class Record:
    n: Any


class Model(BaseModel):
    value: Any = Field(serialization_alias="Value")
    rest: Iterable[int] | None = None


class Redacted(BaseModel):
    card: str = "4242"
    key: SecretStr = SecretStr("secret")

    @field_serializer("card", when_used="json")
    def hide(self, card):
        return "hidden"


def sqlite_row():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("select 1 as id, 2 as id, x'ff' as data").fetchone()


def sqlalchemy_row():
    return result_tuple(["id"])([1])


def family():
    parent = Plain(children=[])
    parent.children.append(Plain(parent=parent))
    return parent


def test_what_pydantic_writes_well_is_written_the_same():
    colour = enum.Enum("Colour", {"RED": "red"}).RED
    value = [
        *(None, True, 1e22, float("nan"), 10**30, "é", b"abc", {1}, deque([1]), namedtuple("Pair", "a b")(1, 2)),
        *(date(2030, 1, 2), timedelta(hours=1), Decimal("1.10"), uuid.uuid4(), Path("a"), colour, KeyError("a")),
        *(ipaddress.ip_network("10.0.0.0/8"), Named(name="Ada"), Model(value=Named(name="Ada")), Redacted()),
        {1: 1, None: 2, (1, 2): 3, date(2030, 1, 2): 4, colour: 5},
    ]
    assert as_text(value)[:2] == (pydantic_core.to_json(value, fallback=str, inf_nan_mode="null").decode(), True)


ODD_VALUES = {
    "bytes": (lambda: {b"\xff": [bytearray(b"\xff"), memoryview(b"a")]}, {"base64:/w==": ["base64:/w==", "a"]}),
    "sqlite3": (sqlite_row, {"id": 1, "id (2)": 2, "data": "base64:/w=="}),
    "sqlalchemy": (sqlalchemy_row, {"id": 1}),
    "iterators": (lambda: [map(str, [1]), (n for n in [2]), range(1), enumerate([2], 1)], [["1"], [2], [0], [[1, 2]]]),
    "mappings": (lambda: [MappingProxyType({"a": 1}), UserDict(a=1)], [{"a": 1}, {"a": 1}]),
    "views": (lambda: [{"a": 1}.keys(), {"a": 1}.items()], [["a"], [["a", 1]]]),
    "array": (lambda: array.array("i", [1, 2]), [1, 2]),
    "objects": (
        lambda: [kind(n=1, _key="secret") for kind in (Plain, Telltale, SimpleNamespace)] + [Record(1), Slotted()],
        [{"n": 1}] * 5,
    ),
    "broken text": (lambda: Named(n=1), {"n": 1}),
    "keys": (lambda: {frozenset([1]): 1, Plain(n=1): 2, 1: 3, "1": 4}, {"[1]": 1, '{"n":1}': 2, "1": 3, "1 (2)": 4}),
    "surrogates": (lambda: {"\ud800": "a\ud800"}, {"?": "a?"}),
    "cycle": (family, {"children": [{"parent": "<circular reference>"}]}),
    "huge integer": (lambda: [10**5000], ["1" + "0" * 5000]),
    "opaque part": (lambda: {"n": 1, "part": object()}, {"n": 1, "part": "<unreadable object>"}),
    "model": (lambda: Model(value=[b"\xff", Plain(n=1)]), {"Value": ["base64:/w==", {"n": 1}], "rest": None}),
    "lazy model": (lambda: Model(value=iter([1]), rest=[2]), {"Value": [1], "rest": [2]}),
}


@pytest.mark.parametrize(("make", "expected"), ODD_VALUES.values(), ids=ODD_VALUES)
def test_an_odd_value_gets_a_readable_form(make, expected):
    assert json.loads(as_text(make()).text) == expected


@pytest.mark.parametrize(
    "make",
    [
        object,
        threading.Lock,
        Named,
        lambda: Plain(_key=1),
        lambda: family,
        lambda: asyncio.sleep(0),
        lambda: 1 << 10**7,
    ],
)
def test_a_value_with_no_readable_form_is_unreadable(make):
    with pytest.raises(UnreadableResult):
        as_text(make())


@pytest.mark.parametrize("wrap", [iter, lambda rows: {"rows": rows, "n": 1}, lambda rows: Model(value=rows)])
def test_an_endless_iterator_is_read_only_to_the_size_limit(wrap):
    size = len(as_text(wrap(itertools.repeat("x" * 1000))).text)
    assert limits.TEXT_BYTES < size < 2 * limits.TEXT_BYTES


async def text_of(body):
    return (await call_and_render(body, stop=threading.Event(), returned=threading.Event())).text


async def pages(source):
    for item in source:
        yield item


async def test_a_cursor_is_read_in_the_thread_that_made_it():
    assert await text_of(lambda: {"rows": sqlite3.connect(":memory:").execute("select 1")}) == '{"rows":[[1]]}'


async def test_an_async_tools_generator_is_not_read_on_the_event_loop():
    threads = []

    async def generator():
        return (threads.append(threading.current_thread()) for _ in range(1))

    assert (await text_of(generator), threading.current_thread() in threads) == ("[null]", False)


async def test_async_iterators_are_read_at_any_depth_and_only_to_the_size_limit():
    assert await text_of(lambda: {"pages": pages([b"a", pages([1])])}) == '{"pages":["a",[1]]}'
    size = len(await text_of(lambda: pages(itertools.repeat("x" * 1000))))
    assert limits.TEXT_BYTES < size < 2 * limits.TEXT_BYTES


def test_a_dataclass_keeps_a_field_that_starts_with_an_underscore():
    assert as_text(make_dataclass("Row", ["_id"])("x")).text == '{"_id":"x"}'
