"""`runs request` must show what the provider received, so these tests compare it with the provider's log."""

import asyncio

import pytest

from retinue.testing import call
from tests.support.dumps import dump
from tests.support.provider import fail, hang
from tests.support.refusals import refused
from tests.support.scripts import unwrap
from tests.support.waiting import eventually


def as_shown(sent):
    messages = [(one.role, one.text, [call.id for call in one.tool_calls], one.tool_call_id) for one in sent.messages]
    return (
        sent.model.partition(":")[2],
        sent.instructions,
        {tool.name: tool.description for tool in sent.tools},
        messages,
    )


def as_received(request):
    messages = [
        (one.role, unwrap(one.text or ""), [call.id for call in one.calls], one.answers) for one in request.messages
    ]
    return request.model, request.instructions, {name: text or "" for name, text in request.tools.items()}, messages


async def shown(world, run, turns):
    return [as_shown(await world.app.runs.request(run.id, turn)) for turn in range(1, turns + 1)]


async def test_each_turn_shows_what_the_provider_got_within_the_history_limit(world, protocol):
    world.app.tool(name="echo")(lambda text: text)
    steps = [call("echo", text="one"), [call("echo", text="two"), call("no such tool")], call("echo", text=""), "done"]
    fields = {"instructions": "Serve {{ user }}.", "tools": ["echo"], "history_limit": {"messages": 4}}
    await world.agent("a", lambda request: steps.pop(0), protocol=protocol, **fields)
    run = await world.run("a", user="ann")

    assert await shown(world, run, 4) == list(map(as_received, world.provider.requests))
    last = await world.app.runs.request(run.id)
    assert (last.turn, last.instructions, len(last.messages), last.note) == (4, "Serve ann.", 3, None)
    assert last.tools[0].parameters["required"] == ["text"]


async def test_after_an_overflow_it_shows_what_was_left(world):
    world.provider.windows["a"] = 12_000
    await world.agent("a", "Noted.")
    for number in range(7):
        run = await world.run("a", f"Message {number} {'x' * 2500}", conversation="c")
        assert await shown(world, run, 1) == [as_received(world.provider.requests[-1])]
    assert len((await world.app.runs.request(run.id)).messages) == 5


async def test_a_fallback_and_a_description_that_changes_in_mid_run_are_shown_on_their_turns(world):
    async def redescribe(request):
        await world.agent("leaf", "hi", description="The new one.")
        return call("leaf", query="go")

    await world.agent("leaf", "hi", description="The old one.")
    world.provider.script("spare", "Answered.")
    spare = {"provider": "openai-chat", "model": "spare", "settings": {"temperature": 0.5}}
    fields = {"callable_agents": ["leaf"], "sub_agents": {"call_mode": "tool"}, "fallback_models": [spare]}
    await world.agent("a", redescribe, call("leaf", query="again"), fail(401), **fields)
    run = await world.run("a")

    received = [*world.provider.requests_to("a")[:2], *world.provider.requests_to("spare")]
    assert await shown(world, run, 3) == list(map(as_received, received))
    assert [request.tools["leaf"] for request in received] == ["The old one.", "The new one.", "The new one."]
    assert (await world.app.runs.request(run.id)).settings == {"temperature": 0.5}


@pytest.mark.database
async def test_what_has_not_changed_is_stored_once_and_goes_with_the_last_run(world):
    world.app.tool(name="echo")(lambda text: text)
    await world.agent("a", *[call("echo", text="x")] * 3, "done", tools=["echo"], instructions="Echo.")
    await asyncio.gather(world.run("a", user="ann"), world.run("a", user="bob"))

    async def counts():
        tables = await dump(world.app)
        return len(tables["retinue_requests"]), len(tables["retinue_offers"])

    assert await counts() == (2, 1)
    await world.app.runs.prune(user="ann")
    assert await counts() == (1, 1)
    await world.app.runs.prune(0)
    assert await counts() == (0, 0)


async def test_a_request_with_no_answer_is_shown_and_one_that_was_never_sent_is_not(world):
    await world.agent("a", hang, instructions="Wait.")
    await world.agent("short", call("nothing"), max_turns=1)
    await world.flow("f", {"name": "one", "agent": "short", "input": "go"})
    waiting, flow = await world.start("a"), await world.run("f")
    await eventually(lambda: world.provider.requests_to("a"))

    assert (await waiting.request()).instructions == "Wait."
    assert (await world.app.runs.request(flow.children[0].id)).turn == 1
    for turn in (0, 2, 10**30):
        assert "has only turn 1" in await refused("unknown_turn", world.app.runs.request(flow.children[0].id, turn))
    await refused("wrong_kind", world.app.runs.request(flow.id))
