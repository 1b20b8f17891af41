import asyncio

import pytest

from retinue import Retinue
from retinue.testing import call
from retinue_activities.requests.live_text import TextWriter
from tests.support.provider import TOKENS, in_pieces
from tests.support.waiting import eventually


def text_of(events):
    text = ""
    for event in events:
        text = {"text.reset": "", "text.delta": text + event.details.get("text", "")}.get(event.kind, text)
    return text


async def until_text(events, text):
    seen = []
    async for event in events:
        seen.append(event)
        if text_of(seen) == text:
            return seen
    raise AssertionError(seen)


@pytest.mark.database
async def test_a_watcher_elsewhere_gets_text_as_it_is_generated_and_can_pick_up_from_an_offset(world):
    gate = asyncio.Event()
    world.app.tool(name="look")(lambda: "seen")
    await world.agent("a", call("look"), in_pieces("The ", "tide ", gate.wait, "turns."), tools=["look"])
    run_id = (await world.start("a")).id
    await eventually(lambda: len(world.provider.requests) == 2)
    handle = Retinue(**world.settings).runs.get(run_id)

    early = await until_text(handle.events(), "The tide ")
    gate.set()
    run = await handle.result()
    late = [event async for event in handle.events(after=early[-1].id)]

    assert (text_of(early + late), run.output, run.usage.total_tokens) == ("The tide turns.",) * 2 + (2 * TOKENS,)
    assert "tool.completed" in [event.kind for event in early]
    assert not any(b'"The tide "' in event.SerializeToString() for event in (await world.histories(run))[0].events)


async def test_a_watcher_ends_with_exactly_the_final_answer_when_a_call_is_retried_halfway(world, monkeypatch):
    monkeypatch.setattr("retinue_activities.requests.attempts._OUTAGE_PAUSES", [0.01])
    gate = asyncio.Event()
    attempts = iter([in_pieces("A false ", gate.wait, ends=False), in_pieces("The true ", "answer.")])
    await world.agent("a", lambda request: next(attempts)(request))
    handle = await world.start("a")
    events = handle.events()
    seen = await until_text(events, "A false ")
    gate.set()
    seen += [event async for event in events]
    assert (text_of(seen), (await handle.result()).output) == ("The true answer.",) * 2


async def test_with_nobody_watching_the_text_is_written_once(direct, monkeypatch):
    tried, write = asyncio.Event(), TextWriter._write

    async def write_and_tell(writer, batch):
        await write(writer, batch)
        tried.set()

    monkeypatch.setattr(TextWriter, "_write", write_and_tell)
    await direct.agent("a", in_pieces("One ", tried.wait, "piece."))
    run = await direct.run("a", stream=True)
    assert [event.text for event in await direct.events(run, "text.")] == ["One piece."]


@pytest.mark.parametrize("opt_out", [False, True])
async def test_a_provider_is_not_asked_to_stream_for_a_callee_or_a_plain_run_or_against_its_settings(world, opt_out):
    await world.agent("callee", "done")
    caller = (await world.caller("caller", "callee")).definition
    if opt_out:
        model = caller.model.model_copy(update={"settings": {"stream": False}})
        await world.app.agents.save(caller.model_copy(update={"model": model}))
    await world.run("caller")
    await (await world.start("caller")).result()
    streamed = [bool(request.body.get("stream")) for request in world.provider.requests]
    assert streamed == [False, False, False, not opt_out, False, not opt_out]
