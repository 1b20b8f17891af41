"""The callables that can be tools, and how arguments reach them."""

import contextlib
import enum
import functools
import itertools
import json
import math
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, Optional

import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, SecretStr
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer

from retinue import Retinue, RetinueError, RunInfo, ToolContext
from retinue.testing import Call
from retinue_registry.common import json_values
from tests.support.scripts import heard, report

if TYPE_CHECKING:
    from collections.abc import Sequence
    from fractions import Fraction

CONTEXT = ToolContext(RunInfo("r", "a", 1, "r", None, 0), "t", "ada", {}, None, "key")
UNSET = object()


def tool_of(function, name="t"):
    app = Retinue()
    app.tool(function, name=name)
    [tool] = app._tools.tools.values()
    return tool


async def result_of(tool, args):
    text, is_json, _ = await tool.call(CONTEXT, tool.parse(args if isinstance(args, str) else json.dumps(args)))
    return json.loads(text) if is_json else text


def add(a: int, b: int = 1):
    """Add."""
    return a + b


async def add_later(a: int, b: int = 1):
    """Add."""
    return a + b


class Adder:
    """An adder."""

    def __call__(self, a: "int"):
        """Add."""
        return a + 1

    def method(self, a: int):
        """Add."""
        return a + 1


class AsyncAdder:
    """Add."""

    async def __call__(self, a: int):
        return a + 1


def forwarding(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def forgetting_to_await(function):
    @functools.wraps(function)
    async def wrapper(**kwargs):
        return function(**kwargs)

    return wrapper


def supplying(function):
    return functools.wraps(function)(lambda a: function(a, 1))


@pytest.mark.parametrize(
    ("function", "name", "parameters"),
    [
        (functools.partial(add, b=1), "add", ["a"]),
        (functools.partial(add_later, b=1), "add_later", ["a"]),
        (Adder().method, "method", ["a"]),
        (Adder(), "Adder", ["a"]),
        (AsyncAdder(), "AsyncAdder", ["a"]),
        (functools.cache(add), "add", ["a", "b"]),
        (staticmethod(add), "add", ["a", "b"]),
        (forwarding(add_later), "add_later", ["a", "b"]),
        (forgetting_to_await(add_later), "add_later", ["a", "b"]),
        (supplying(add), "add", ["a"]),
    ],
)
async def test_any_ordinary_callable_is_a_tool(function, name, parameters):
    tool = tool_of(function, name=None)
    shown = tool.definition
    assert (shown.name, shown.description, list(shown.parameters_json_schema["properties"])) == (
        name,
        "Add.",
        parameters,
    )
    assert await result_of(tool, {"a": "2"}) == 3


class Order(BaseModel):
    total: Decimal
    count: int = 1
    notes: list[str] = Field(default_factory=list)
    limit: float = math.inf


@dataclass
class Basket:
    owner: "Decimal"
    items: list[str] = field(default_factory=list)


def optional_context(ctx: ToolContext | None = None):
    return ctx.user


def quoted_context(*, context: "Optional[ToolContext]" = None):  # noqa: UP045
    return context.user


def odd_names(self: int, schema: int, model_config: int, _x: int, function: int, **others: int):
    return [self, schema, model_config, _x, function, others]


def implicitly_optional(
    a: str = None,  # noqa: RUF013
    b: Annotated[str, AfterValidator(str.upper), Field(max_length=3)] = None,  # noqa: RUF013
    c: int = Field(None, ge=0),
):
    return [a, b, c]


def odd_defaults(a: float = math.inf, b=UNSET, c: list = [threading.Lock()], d: int = Field(5, alias="D")):  # noqa: B006, B008
    return [a == math.inf, b is UNSET, len(c), d]


def unshown_defaults(a=itertools.count(), b: float = Field(math.inf), key: SecretStr = SecretStr("k")):  # noqa: B008
    return [next(a), b == math.inf, key.get_secret_value()]


def unimported(names: "Sequence[str]", ratio: "Fraction") -> "Fraction":
    return [names, ratio]


def lone_model(order: Order):
    return str(order.total)


def lone_list(numbers: RootModel[list[int]]):
    return numbers


def numbers(
    x: float = 0,
    n: int | str = 0,
    many: dict[str, list[int]] | None = None,
    level: enum.IntEnum("Level", "LOW") = 1,
    choice: Literal[1, 2] = 1,
    either: float | bool = 0,
    amounts: tuple[Decimal, Any] = (),
):
    return [x, either, *map(repr, amounts)]


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (Basket, {"owner": 1}, {"owner": "1", "items": []}),
        (Order, {"total": 1}, {"total": "1", "count": 1, "notes": [], "limit": None}),
        (lambda a, b=2: a + b, {"a": 1}, 3),
        (functools.wraps(add)(lambda **given: given), {"a": 1}, {"a": 1, "b": 1}),
        (round, {"number": 1.26, "ndigits": 1}, 1.3),
        (optional_context, {}, "ada"),
        (quoted_context, {}, "ada"),
        (odd_names, dict(self=1, schema=2, model_config=3, _x=4, function=5, more="6"), [1, 2, 3, 4, 5, {"more": 6}]),  # noqa: C408
        (implicitly_optional, {"a": None, "b": None, "c": None}, [None, None, None]),
        (implicitly_optional, {"b": "abc"}, [None, "ABC", None]),
        (odd_defaults, {}, [True, True, 1, 5]),
        (unshown_defaults, {}, [0, True, "k"]),
        (functools.wraps(optional_context)(lambda *args: optional_context(*args)), {}, "ada"),
        (unimported, {"names": ["a"], "ratio": 0.5}, [["a"], 0.5]),
        (lone_model, '{"total": 12345678901234567.80}', "12345678901234567.80"),
        (lone_model, '{"order": {"total": 0.10}}', "0.10"),
        (lone_list, {"numbers": [1]}, [1]),
        (numbers, '{"x": "5", "either": true, "amounts": [0.10, 0.10]}', [5, True, "Decimal('0.10')", "0.1"]),
    ],
)
async def test_arguments_reach_the_body_as_its_signature_says(function, args, expected):
    tool = tool_of(function)
    json_values.dumps(tool.definition.parameters_json_schema)
    assert await result_of(tool, args) == expected


@pytest.mark.parametrize(
    ("function", "args"),
    [
        *((numbers, {name: True}) for name in ["x", "n", "level", "choice"]),
        (numbers, {"many": {"a": [1, False]}}),
        (numbers, {"x": "NaN"}),
        (lone_model, {"total": 1, "count": True}),
        (implicitly_optional, {"c": -1}),
        (unimported, {"names": 1, "ratio": 1}),
        (functools.partial(add, b=1), {"a": 1, "b": 2}),
        (functools.partial(lambda **options: None, key="secret"), {"key": "other"}),
        (lambda ctx, **options: None, {"ctx": 1}),
    ],
)
def test_arguments_that_do_not_fit_are_refused(function, args):
    with pytest.raises(ValueError, match=r"Input|inputs|finite"):
        tool_of(function).parse(json.dumps(args))


@pytest.mark.parametrize("limit", [4300, 640])
def test_an_integer_that_python_would_not_print_is_not_loaded(limit, request):
    request.addfinalizer(functools.partial(sys.set_int_max_str_digits, sys.get_int_max_str_digits()))
    sys.set_int_max_str_digits(limit)
    assert json_values.dumps(json_values.loads("9" * limit)) == "9" * limit
    with pytest.raises(ValueError, match=r"digits|out of range"):
        json_values.loads(f'{{"n": [{"9" * (limit + 1)}]}}')


def test_the_schema_keeps_static_defaults_and_lets_open_objects_be_filled():
    def search(filters: dict[str, Any], name: str = None, n: int = Field(5, ge=1), tags=("a",), **more): ...  # noqa: RUF013

    shown = OpenAIJsonSchemaTransformer(tool_of(search).definition.parameters_json_schema).walk()
    filters, *others = shown["properties"].values()
    assert (filters["additionalProperties"], shown["additionalProperties"]) == (True, True)
    assert [one["default"] for one in others] == [None, 5, ["a"]]
    assert "default" not in str(tool_of(unshown_defaults).definition.parameters_json_schema)


def test_a_flows_arguments_are_checked_by_the_names_that_validation_takes():
    def needy(n: int = Field(ge=1)): ...

    assert "needs 'n'" in tool_of(needy).argument_problem([])
    assert tool_of(odd_defaults).argument_problem(["D"]) is None
    assert tool_of(lone_model).argument_problem(["total"]) is None


@pytest.mark.parametrize("docstring", ["", " \n", "Args:", "Args:\n  nobody: x\n bad", ":param:", "Returns\n---\n", 5])
def test_an_odd_docstring_does_no_harm(docstring):
    def function(a: int): ...

    function.__doc__ = docstring
    assert list(tool_of(function).definition.parameters_json_schema["properties"]) == ["a"]


def context_second(text: str, ctx: ToolContext | None): ...


def generator():
    yield


def no_json(thread: threading.Thread): ...


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (context_second, "first parameter"),
        (lambda *args, **kwargs: None, "functools.wraps"),
        (math.sqrt, "by name"),
        (time.time, "cannot inspect its parameters"),
        (generator, "yields"),
        (contextlib.contextmanager(generator), "yields"),
        (Adder, "Register an instance"),
        (Adder.method, r"app.tool\(instance.method\)"),
        (functools.singledispatch(add), "singledispatch"),
        (no_json, "ctx.deps"),
        ("name", "Pass a function"),
    ],
)
def test_a_callable_that_cannot_work_is_refused_with_the_fix(function, words):
    with pytest.raises(RetinueError, match=words):
        tool_of(function)


def test_registering_a_tool_imports_neither_pydantic_ai_nor_temporal():
    program = """
import datetime, retinue, sys
@retinue.Retinue().tool
def book(day: datetime.date): ...
assert not {"pydantic_ai", "temporalio"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_worker_starts_whether_a_type_is_local_defined_later_or_not_found(make_world, caplog):
    world = await make_world(worker=False)

    class Local(BaseModel):
        n: int

    @world.app.tool
    def both(local: "Local", later: "list[Later]"):
        return [local.n, str(later[0].amount)]

    world.app.tool(unimported)
    args = '{"local": {"n": 1}, "later": [{"amount": 0.10}]}'
    await world.agent("a", Call("both", args), report, tools=["both", "unimported"])
    async with world.app.worker():
        assert heard(await world.run("a")) == ['[1,"0.10"]']
    assert "'unimported' gets 'ratio' as unchecked JSON" in caplog.text


class Later(BaseModel):
    amount: Decimal
