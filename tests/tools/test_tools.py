import asyncio
import threading
from contextlib import asynccontextmanager
from datetime import date
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from retinue import Retinue, RetinueError, ToolContext, ToolError
from retinue.testing import Call, call
from tests.support.provider import TOKENS
from tests.support.scripts import heard, report
from tests.support.waiting import eventually


class Address(BaseModel):
    city: str


async def test_the_signature_and_docstring_give_the_schema(world):
    @world.app.tool
    def ship(ctx: ToolContext, day: date, to: Address, boxes: int = 1) -> dict:
        """Send a parcel.

        Args:
            day: When it leaves.
        """
        return {"weekday": day.isoweekday(), "to": to, "boxes": boxes}

    await world.tool_user("a", "ship", day="2026-01-05", to={"city": "Oslo"})
    assert heard(await world.run("a")) == ['{"weekday":1,"to":{"city":"Oslo"},"boxes":1}']
    offered = world.provider.requests[0].body["tools"][0]["function"]
    assert (offered["name"], offered["description"]) == ("ship", "Send a parcel.")
    assert (list(offered["parameters"]["properties"]), offered["parameters"]["required"]) == (
        ["day", "to", "boxes"],
        ["day", "to"],
    )
    assert offered["parameters"]["properties"]["day"]["description"] == "When it leaves."


@pytest.mark.slow
async def test_sync_async_and_local_tools_run_concurrently_and_their_results_keep_their_order(world):
    all_running = threading.Barrier(3, timeout=30)

    @world.app.tool
    def blocking():
        all_running.wait()
        return "sync"

    @world.app.tool(name="renamed")
    async def awaiting():
        await asyncio.to_thread(all_running.wait)
        return "async"

    @world.app.tool(local=True)
    def quick():
        all_running.wait()

    tools = ["blocking", "renamed", "quick"]
    await world.agent("a", [call(name) for name in tools], report, tools=tools)
    run = await world.run("a")
    assert heard(run) == ["sync", "async", "null"]
    [history] = await world.histories(run)
    scheduled = [event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events]
    assert scheduled.count("retinue.call_tool") == 2


async def test_the_context_gives_the_run_the_roots_user_and_metadata_and_the_workers_deps(make_world):
    lifespan_steps, contexts, unserializable = [], [], threading.Lock()

    @asynccontextmanager
    async def lifespan():
        lifespan_steps.append("entered")
        yield unserializable
        lifespan_steps.append("left")

    world = await make_world(worker=False, lifespan=lifespan)

    @world.app.tool
    def look(ctx: ToolContext):
        contexts.append(ctx)

    await world.tool_user("callee", "look")
    await world.caller("caller", "callee", times=2)
    async with world.app.worker():
        run = await world.run("caller", user="u1", metadata={"plan": "pro"})
    assert lifespan_steps == ["entered", "left"]
    assert {ctx.run.id for ctx in contexts} == {child.id for child in run.children}
    assert len({ctx.idempotency_key for ctx in contexts}) == 2
    for ctx in contexts:
        assert (ctx.run.name, ctx.run.version, ctx.run.root_id, ctx.run.depth) == ("callee", 1, run.id, 1)
        assert (ctx.user, ctx.metadata, ctx.deps, ctx.cancelled) == ("u1", {"plan": "pro"}, unserializable, False)


async def test_the_order_is_budget_authorization_validation_approval_and_body(world):
    steps = []

    @world.app.authorize
    async def authorize(ctx, call):
        steps.append(("authorize", call.args))
        return call.args["amount"] != "forbidden"

    @world.app.tool(approval=lambda ctx, args: steps.append(("approval", args)))
    def pay(amount: int):
        steps.append(("body", amount))

    async def steps_for(amount, **options):
        steps.clear()
        await world.tool_user("a", "pay", amount=amount)
        run = await world.run("a", **options)
        return run.error.code if run.error else heard(run)[0][:24], steps

    assert await steps_for("5", budget={"max_tokens": TOKENS}) == ("run_budget_exceeded", [])
    assert await steps_for("forbidden") == ("The call to 'pay' was de", [("authorize", {"amount": "forbidden"})])
    assert await steps_for("many") == ("The arguments for 'pay' ", [("authorize", {"amount": "many"})])
    assert await steps_for("5") == ("null", [("authorize", {"amount": "5"}), ("approval", {"amount": 5}), ("body", 5)])


async def test_a_denial_or_an_exception_in_authorize_denies(world):
    ran, verdicts = [], [False, None, "no", RuntimeError("secret")]

    @world.app.authorize
    def authorize(ctx, call):
        if isinstance(verdict := verdicts[call.args["case"]], Exception):
            raise verdict
        return verdict

    world.app.tool(name="pay")(lambda case: ran.append(case))
    await world.agent("a", [call("pay", case=case) for case in range(4)], report, tools=["pay"])
    assert (heard(await world.run("a")), ran) == (["The call to 'pay' was denied."] * 4, [])


async def test_a_tools_own_validator_runs_once_and_only_within_the_budget(world):
    seen = []

    def refuse(amount):
        seen.append(amount)
        raise ValueError("never")

    @world.app.tool
    def pay(amounts: list[Annotated[int, AfterValidator(refuse)]]): ...

    await world.agent("a", call("pay", amounts=[1]), report, tools=["pay"])
    assert (await world.run("a", budget={"max_tokens": 1})).error.code == "run_budget_exceeded"
    assert seen == []
    assert "never" in heard(await world.run("a"))[0]
    assert seen == [1]


async def test_mistakes_time_outs_and_tool_errors_go_back_to_the_model_as_text(world):
    orders, was_cancelled = [], []

    @world.app.tool(retries=3)
    def find(order: int):
        orders.append(order)
        raise ToolError(f"There is no order {order}.")

    @world.app.tool(timeout="200ms")
    def slow(ctx: ToolContext):
        was_cancelled.append(ctx.wait_cancelled(60))

    @world.app.tool
    def dump():
        return "x" * (4 * 2**20 + 1)

    @world.app.tool
    def unlisted(): ...

    expected = {
        "There is no order 7.": call("find", order=7),
        "order: Input should be a valid integer": call("find", order="seven"),
        "colour: Extra inputs are not permitted": call("find", order=7, colour="red"),
        "Not plain JSON": Call("find", '{"order": '),
        "There is no tool named 'fnd'. Did you mean 'find'?": call("fnd"),
        "There is no tool named 'unlisted'.": call("unlisted"),
        "'slow' timed out after 200ms. Its outcome is unknown": Call("slow", ""),
        "the limit is 4 MiB": call("dump"),
    }
    await world.agent("a", list(expected.values()), report, tools=["find", "slow", "dump"])
    results = heard(await world.run("a"))
    for words, text in zip(expected, results, strict=True):
        assert words in text
    assert (results[0], orders) == ("There is no order 7.", [7])  # A ToolError is an answer, so it is not retried.
    assert await eventually(lambda: was_cancelled) == [True]


async def test_any_other_exception_is_recorded_for_the_operator_and_kept_from_the_model(world):
    kinds = [KeyError, SystemExit, asyncio.CancelledError, StopIteration]
    errors = {kind.__name__: partial(kind, "secret") for kind in kinds}

    @world.app.tool
    def blocking(error: str):
        raise errors[error]()

    @world.app.tool
    async def awaiting(error: str):
        raise errors[error]()

    tools = ["blocking", "awaiting"]
    await world.agent("a", [call(tool, error=error) for tool in tools for error in errors], report, tools=tools)
    run = await world.run("a")
    assert heard(run) == [f"The tool '{tool}' failed." for tool in tools for _ in errors]
    failures = await world.events(run, "tool.failed")
    assert [(failure.reason, "secret" in failure.error) for failure in failures] == [("crashed", True)] * 8


@pytest.mark.database
@pytest.mark.parametrize("local", [False, True], ids=["activity", "local"])
async def test_a_body_starts_again_only_as_often_as_retries_allows_with_one_idempotency_key(world, local):
    retries = {"never": 0, "once": 1, "often": 5}
    keys = {name: [] for name in retries}

    def work_on_third_start(ctx: ToolContext):
        keys[ctx.tool].append(ctx.idempotency_key)
        return "worked" if len(keys[ctx.tool]) == 3 else 1 / 0

    for name, count in retries.items():
        world.app.tool(work_on_third_start, name=name, retries=count, local=local)
    await world.agent("a", [call(name) for name in retries], report, tools=list(retries))
    never, once, often = heard(await world.run("a"))
    assert ("failed" in never, "failed" in once, often) == (True, True, "worked")
    assert [(len(used), len(set(used))) for used in keys.values()] == [(1, 1), (2, 1), (3, 1)]


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda: None, {}, "Pass name="),
        (lambda: None, {"name": "background_agents_x"}, "Retinue's own"),
        (lambda: None, {"name": "a", "timeout": 0}, "timeout"),
        (lambda: None, {"name": "a", "retries": -1}, "retries"),
        (lambda: None, {"name": "a", "approval": "yes"}, "approval"),
        (lambda: None, {"name": "taken"}, "two tools"),
    ],
)
def test_a_mistake_in_a_tool_is_refused_when_it_is_registered(function, options, words):
    app = Retinue()
    app.tool(name="taken")(lambda: None)
    with pytest.raises(RetinueError, match=words):
        app.tool(**options)(function)
