"""The transcript is in the database, so Temporal's history stays small however long the messages or the run are."""

import json

import pytest

from retinue.testing import call
from tests.support.provider import TOKENS
from tests.support.scripts import heard, report, start, task


def size(histories):
    return sum(event.ByteSize() for history in histories for event in history.events)


async def test_the_transcript_is_what_the_model_was_sent_and_what_it_answered(world):
    world.app.tool(name="double")(lambda number: number * 2)
    await world.agent("a", call("double", number=4), "It is 8.", tools=["double"])
    run = await world.run("a", "Double 4.")
    transcript = await world.app.runs.get(run.id).transcript()
    assert [(message.role, message.text) for message in transcript] == [
        ("user", "Double 4."),
        ("assistant", ""),
        ("tool", "8"),
        ("assistant", "It is 8."),
    ]
    [made] = transcript[1].tool_calls
    assert (made.name, made.args, made.id) == ("double", {"number": 4}, transcript[2].tool_call_id)


@pytest.mark.slow
async def test_text_larger_than_a_temporal_payload_passes_through_every_step_by_reference(world, mode):
    large = "é" * 1_100_000
    world.app.tool(name="echo")(lambda text: text)
    await world.agent(
        "callee", lambda request: call("echo", text=request.input), lambda request: request.results[0], tools=["echo"]
    )
    await world.caller("caller", "callee", mode=mode)
    run = await world.run("caller", large)
    assert heard(run) == [large]
    assert size([*await world.histories(run), *await world.histories(run.children[0])]) < 60_000


@pytest.mark.database
async def test_text_that_is_awkward_to_store_does_not_fail_a_run(world):
    world.app.tool(name="echo")(lambda text: f"{text} \x00 \udc80")
    await world.agent("a", call("echo", text="\x00"), lambda request: f"{request.results[0]} \ud800", tools=["echo"])
    assert (await world.run("a")).output == "\x00 \x00 ? ?"


@pytest.mark.slow
async def test_a_long_run_continues_as_new_with_its_transcript_tasks_and_spend(world):
    turns = 45
    world.app.tool(name="page")(lambda number: f"{number:04}" * 1024)
    await world.agent("callee", "early answer")
    await world.agent(
        "caller",
        start("callee"),
        *[lambda request: call("page", number=request.turn)] * turns,
        [task("get_task_results", task_id=1), start("callee")],
        report,
        tools=["page"],
        callable_agents=["callee"],
    )
    run = await world.run("caller")
    answer, started = heard(run)
    assert (answer, json.loads(started)["task_id"], run.usage.total_tokens) == ("early answer", 2, (turns + 3) * TOKENS)
    last = world.provider.requests_to("caller")[-1]
    assert [last.results_of_turn(turn) for turn in range(2, turns + 2)] == [
        [f"{turn:04}" * 1024] for turn in range(2, turns + 2)
    ]
    histories = await world.histories(run)
    assert len(histories) >= 3
    assert size(histories) < turns * 4096
    assert await world.kinds(run, "run.") == ["run.started", "run.ended"]


@pytest.mark.slow
async def test_a_callee_that_continues_as_new_keeps_its_deadline_and_its_caller(world, clock):
    def pass_the_deadline(request):
        clock.advance(hours=2)
        return call("nothing")

    await world.agent("callee", *[call("nothing")] * 40, pass_the_deadline, "Too late.")
    await world.caller("caller", "callee", child_deadline="1h", wait_timeout="3h")
    run = await world.run("caller")
    assert "stopped at its child_deadline" in heard(run)[0]
    deadlines = [
        event.event_time.ToDatetime() + event.timer_started_event_attributes.start_to_fire_timeout.ToTimedelta()
        for history in await world.histories(run.children[0])
        for event in history.events
        if event.HasField("timer_started_event_attributes")
    ]
    assert len(deadlines) >= 2
    assert (max(deadlines) - min(deadlines)).total_seconds() < 1
