"""A resume reaches down the tree: nothing that had finished runs again."""

import asyncio
import random
from collections import Counter
from itertools import count

import pytest

from retinue import ToolError
from retinue.testing import call
from tests.support.processes import Cli
from tests.support.provider import TOKENS
from tests.support.refusals import refused
from tests.support.scripts import report
from tests.support.steps import each, echo, wait_for
from tests.support.waiting import eventually
from tests.support.web import client_of


@pytest.fixture
def effects(world, published):
    """What the tool `act` was given, and how often. It fails for what is in `world.failing`."""
    effects, world.failing = Counter(), set()

    @world.app.tool
    async def act(what: str):
        if what in world.failing:
            raise ToolError("Not now.")
        effects[what] += 1
        return what

    return effects


def act(name, what, **fields):
    return {"name": name, "tool": "act", "args": {"what": what}, **fields}


@pytest.fixture
async def gate(world, effects):
    """`quick` has its effect and ends. `slow` has its own, and answers only once this is set."""
    gate = asyncio.Event()

    async def answer(request):
        await gate.wait()
        return "slow is done"

    await world.agent("quick", call("act", what="quick"), "quick is done", tools=["act"])
    await world.agent("slow", call("act", what="slow"), answer, tools=["act"])
    yield gate
    gate.set()


async def cancelled_in_the_middle(world, name, stops=1):
    handle = await world.start(name)
    for stop in range(stops):
        await eventually(lambda: len(world.provider.requests_to("slow")) == 2 + stop)  # noqa: B023
        await world.tree_when(handle, lambda run: all(one.status.ended for one in run.walk() if one.name == "quick"))
        await eventually(lambda: len(world.provider.requests_to("quick")) == 2)
        await world.cancel(handle)
        handle = await world.app.runs.resume(handle.id) if stop + 1 < stops else handle
    return handle


@pytest.mark.slow
@pytest.mark.parametrize("root", ["top", "flow"])
async def test_a_callee_goes_on_from_its_last_turn_at_any_depth(world, effects, gate, mode, root):
    await world.caller("middle", "quick", "slow", mode=mode)
    await world.caller("top", "middle", mode=mode)
    await world.flow("sub", act("first", "sub"), {"name": "then", "agent": "top"})
    await world.flow("flow", {"name": "call", "flow": "sub"})
    stopped = await cancelled_in_the_middle(world, root, stops=2)
    assert await world.app.runs.resume(stopped.id, dry_run=True) == []
    gate.set()

    run = await world.resume(stopped)

    assert (set(effects.values()), len(world.provider.requests_to("quick"))) == ({1}, 2)
    assert ("quick is done" in run.output, "slow is done" in run.output) == (True, True)
    assert all(one.resumed_from for one in run.walk())
    assert run.output == (await world.run(root)).output


@pytest.mark.slow
async def test_a_callee_whose_version_has_changed_starts_afresh_and_a_dry_run_says_what_may_run_again(
    world, effects, gate, mode
):
    await world.caller("middle", "quick", "slow", mode=mode)
    await world.caller("top", "middle", mode=mode)
    stopped = await cancelled_in_the_middle(world, "top")
    await world.caller("middle", "slow", "quick", mode=mode)

    calls = await world.app.runs.resume(stopped.id, dry_run=True)
    assert sorted((one.agent, one.args["what"]) for one in calls) == [("quick", "quick"), ("slow", "slow")]
    printed = (await Cli(world.folder, world.environment).ok("runs", "resume", stopped.id, "--dry-run")).out
    assert "2 finished tool calls may run again.\n'middle' is now middle@2, so it starts afresh.\n" in printed
    async with client_of(world.app) as api:
        assert len((await api.post(f"/api/runs/{stopped.id}/resume", json={"dry_run": True})).json()) == 2
    assert (await stopped.show()).resumed_as is None

    gate.set()
    assert ((await world.resume(stopped)).status, effects) == ("completed", {"quick": 2, "slow": 2})


@pytest.mark.slow
async def test_a_callee_that_the_budget_stopped_goes_on_when_it_is_raised(world, effects):
    await world.agent("long", *(call("act", what=str(number)) for number in range(3)), report, tools=["act"])
    await world.caller("middle", "long")
    await world.caller("top", "middle")
    stopped = await world.run("top", budget={"max_tokens": 4 * TOKENS})
    assert (stopped.error.code, len(effects)) == ("run_budget_exceeded", 1)
    run = await world.resume(stopped, budget={"max_tokens": None})
    assert (effects, "budget" in run.output, run.tree_usage.total_tokens) == (Counter("012"), False, 8 * TOKENS)


@pytest.mark.slow
async def test_failed_items_run_again_with_the_steps_after_their_loop_and_no_others(world, effects):
    inner = each(
        "inner",
        ["{{ input }}1", "{{ input }}2"],
        act("a", "{{ item }} a"),
        act("b", "{{ item }} b"),
        on_error="continue",
    )
    await world.flow("sub", inner, act("sum", "{{ input }} sum"), output="{{ steps.inner.output }}")
    outer = each("outer", ["x", "y"], {"name": "call", "flow": "sub", "input": "{{ item }}"})
    both = {"name": "both", "parallel": [outer, act("beside", "beside")]}
    await world.flow("f", act("before", "before"), both, act("after", "after"), output="{{ steps.outer.output }}")
    world.failing.add("x2 b")
    first = await world.run("f")
    assert first.output == [["x1 b", None], ["y1 b", "y2 b"]]
    world.failing.clear()

    calls = await world.app.runs.resume(first.id, failed_items=True, dry_run=True)
    run = await world.resume(first, failed_items=True)

    assert run.output == [["x1 b", "x2 b"], ["y1 b", "y2 b"]]
    assert {what for what, times in effects.items() if times > 1} == {"x sum", "after"}
    assert {one.args["what"] for one in calls} == {"x sum", "after"}
    assert "none of its items failed" in await refused("not_resumable", world.resume(run, failed_items=True))


class RandomFlow:
    """Builds steps of every kind inside each other. Each effect and event has a text of its own: its place."""

    def __init__(self, seed):
        self.random, self.numbers, self.flows = random.Random(seed), count(), {}

    def steps(self, place, depth):
        return [self.step(place, depth) for _ in range(2 if depth else self.random.randint(1, 2))]

    def step(self, place, depth):
        name, choice = f"s{next(self.numbers)}", self.random.choice
        own = f"{place}/{name}"
        nesting = ["group", "parallel", "for_each", "switch", "repeat", "flow"]
        match choice(nesting if depth and self.random.random() < 0.8 else ["act", "act", "agent", "sleep", "wait_for"]):
            case "act":
                return act(name, own)
            case "agent":
                return {"name": name, "agent": choice(["by-tool", "by-background"]), "input": own}
            case "sleep":
                return {"name": name, "steps": [{"name": f"{name}z", "sleep": "100ms"}, act(f"{name}a", own)]}
            case "wait_for":
                return {
                    "name": name,
                    "steps": [wait_for(f"{name}w", own), act(f"{name}a", f"{{{{ steps.{name}w.output }}}}")],
                }
            case "group":
                return {"name": name, "steps": self.steps(place, depth - 1)}
            case "parallel":
                return {"name": name, "parallel": self.steps(place, depth - 1)}
            case "for_each":
                marker = echo(f"{name}p", "{{ item }}")
                inner = self.steps(f"{{{{ steps.{name}p.output }}}}", depth - 1)
                return each(
                    name, [f"{own}a", f"{own}b"], marker, *inner, concurrency=choice([1, 2]), max_waiting=choice([0, 1])
                )
            case "switch":
                return {
                    "name": name,
                    "switch": f"{{{{ {choice([1, 2])} }}}}",
                    "cases": {1: self.steps(place, depth - 1)},
                    "default": self.steps(place, depth - 1),
                }
            case "repeat":
                inner = self.steps(f"{{{{ steps.{name}p.output }}}}", depth - 1)
                return {
                    "name": name,
                    "repeat": [echo(f"{name}p", own + "{{ round }}"), *inner],
                    "until": "{{ round == 1 }}",
                    "max": 3,
                }
            case "flow":
                self.flows[name] = self.steps("{{ input }}", depth - 1)
                return {"name": name, "flow": name, "input": own}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
async def test_nested_flows_that_are_stopped_anywhere_and_resumed_do_what_a_plain_run_does(world, effects, seed):
    await world.agent("actor", lambda request: call("act", what=request.input), report, tools=["act"])
    for mode in ("tool", "background"):
        await world.caller(f"by-{mode}", "actor", mode=mode)
    built = RandomFlow(seed)
    built.flows["top"] = built.steps("", 3)
    for name, steps in built.flows.items():
        await world.flow(
            name, *steps, output=[f"{{{{ steps.{step['name']}.output }}}}" for step in steps], budget={"max_runs": None}
        )

    async def send_events():
        while True:
            for wait in await world.app.events.waits():
                await world.app.events.send(wait.key, wait.key, id="once", tenant=wait.tenant)
            await asyncio.sleep(0.2)

    sending = asyncio.create_task(send_events())
    plain, expected = await world.run("top", tenant="plain"), Counter(effects)
    assert (plain.status, set(expected.values())) == ("completed", {1})
    effects.clear()

    handle, stops = await world.start("top", tenant="stopped"), 0
    for after in sorted(built.random.sample(range(len(expected) - 1), min(4, len(expected) - 1))):
        await eventually(lambda: effects.total() >= after)  # noqa: B023
        await asyncio.sleep(built.random.random() / 5)
        if (await world.cancel(handle)).status == "cancelled":
            handle, stops = await world.app.runs.resume(handle.id), stops + 1
    run = await handle.result()
    sending.cancel()

    assert (run.output, effects, stops > 0) == (plain.output, expected, True)


async def test_a_resume_needs_no_pin_of_a_step_that_has_finished(world, effects):
    await world.agent("gone", "done")
    await world.flow("f", {"name": "group", "steps": [{"name": "first", "agent": "gone@1"}, act("second", "b")]})
    world.failing.add("b")
    run = await world.run("f")
    world.failing.clear()
    await world.app.agents.delete("gone", force=True)
    assert (await world.resume(run)).output == "b"


@pytest.mark.slow
async def test_what_a_resume_was_to_do_outlasts_its_being_cancelled_at_once(make_world):
    world, failing = await make_world(worker=False), {"b"}

    @world.app.tool(name="act")
    def flaky(what: str):
        if what in failing:
            raise ToolError("Not now.")
        return what

    await world.flow("sub", each("all", ["a", "b"], act("one", "{{ item }}"), on_error="continue"))
    await world.flow("f", {"name": "call", "flow": "sub"})
    await world.agent("slow", call("act", what="slow"), lambda request: asyncio.Event().wait(), tools=["act"])
    await world.caller("top", "slow")
    async with world.worker():
        flow, agent = await world.run("f"), await world.start("top")
        await eventually(lambda: len(world.provider.requests_to("slow")) == 2)
        await world.cancel(agent)
    failing.clear()
    flow, agent = await world.app.runs.resume(flow.id, failed_items=True), await world.app.runs.resume(agent.id)
    await flow.cancel()
    await agent.cancel()
    async with world.worker():
        await world.settled(flow)
        await world.settled(agent)
        assert (await world.resume(flow)).output == ["a", "b"]
    await world.agent("slow", "changed")
    assert [one.args for one in await world.app.runs.resume(agent.id, dry_run=True)] == [{"what": "slow"}]
