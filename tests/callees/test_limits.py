from itertools import accumulate

import pytest
from cryptography.fernet import Fernet

from retinue.testing import call
from retinue_workflows import supervisor
from tests.support.refusals import refused
from tests.support.scripts import heard, report, task
from tests.support.steps import each

WIDEST = "\U0001f642" * 85  # This is the longest text that is sent through Temporal, and not by reference.


@pytest.mark.slow
async def test_a_turn_of_500_calls_with_the_widest_texts_fits_temporals_payloads_even_encrypted(make_world):
    world = await make_world(encryption_keys=[Fernet.generate_key().decode()])
    world.app.tool(name="echo", local=True)(lambda t: WIDEST)
    await world.agent(
        "a", [call("echo", t=WIDEST[:70])] * 500, lambda request: str(len(request.results)), tools=["echo"]
    )
    assert (await world.run("a")).output == "500"


async def test_a_wide_turn_starts_its_children_a_few_at_a_time(world, mode, monkeypatch):
    assert supervisor._STARTS_AT_ONCE == 32
    monkeypatch.setattr(supervisor, "_STARTS_AT_ONCE", 2)
    await world.agent("callee", "done")
    await world.caller("a", "callee", mode=mode, times=3)
    run = await world.run("a")
    assert heard(run) == ["done"] * 3
    starting = accumulate(
        event.HasField("start_child_workflow_execution_initiated_event_attributes")
        - event.HasField("child_workflow_execution_started_event_attributes")
        for history in await world.histories(run)
        for event in history.events
    )
    assert max(starting) == 2


async def test_the_tasks_are_listed_once_in_a_turn(world):
    await world.agent("callee", "done")
    await world.agent("a", [task("get_all_tasks")] * 2, report, callable_agents=["callee"])
    assert heard(await world.run("a")) == ["[]", "The tasks can be listed once in a turn."]


async def test_a_flow_or_a_list_past_its_limit_is_refused(world):
    ask = {"name": "q", "ask": "Well?"}
    await refused("limit_exceeded", world.flow("long", *({**ask, "name": f"q{number}"} for number in range(201))))
    await refused(
        "limit_exceeded", world.flow("wide", each("a", [1], each("b", [1], ask, concurrency=30), concurrency=30))
    )
    await world.flow("f", each("all", "{{ input }}", ask))
    assert (await world.run("f", [0] * 100_001)).steps[0].error.code == "limit_exceeded"
