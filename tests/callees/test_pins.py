"""Which version a call runs."""

import pytest

from retinue import AgentGraphOptions, CompilationError, Retinue, RetinueError
from retinue.testing import call
from tests.support.scripts import heard, report
from tests.support.sources import Source, VersionedSource, agent

TOOL_MODE = {"call_mode": "tool"}
ASK = call("callee", query="go")


async def save_callee(world, number):
    await world.agent("callee", f"answer {number}", description=f"description {number}")


async def answers_to(direct, caller):
    return [await callee.answer() for callee in await (await direct.open(caller)).delegate()]


def after(edit, reply):
    """Return a scripted step that changes something while the run is waiting for its model."""

    async def step(request):
        await edit()
        return reply

    return step


@pytest.mark.database
@pytest.mark.parametrize(("reference", "second"), [("callee", 2), ("callee@1", 1)], ids=["unpinned", "pinned"])
async def test_an_edit_between_two_calls_of_one_run_reaches_only_an_unpinned_callee(direct, reference, second):
    await save_callee(direct, 1)
    steps = [ASK, after(lambda: save_callee(direct, 2), ASK), report]
    await direct.agent("caller", *steps, callable_agents=[reference], sub_agents=TOOL_MODE)
    caller = await direct.open("caller")
    [first_callee] = await caller.delegate()
    [second_callee] = await caller.delegate(await first_callee.answer())
    await caller.answer(await second_callee.answer())
    run = await caller.show()
    assert [(child.version, child.output) for child in run.children] == [(1, "answer 1"), (second, f"answer {second}")]
    assert {child.pinned for child in run.children} == {"@" in reference}
    assert direct.provider.requests_to("caller")[-1].tools == {"callee": f"description {second}"}


async def test_a_caller_started_at_an_old_version_uses_that_versions_callees(direct, mode):
    await save_callee(direct, 1)
    await direct.agent("follower", "old")
    await direct.caller("caller", "callee@1", "follower", mode=mode)
    await save_callee(direct, 2)
    await direct.agent("follower", "new")
    await direct.caller("caller", "callee@2", mode=mode)
    assert await answers_to(direct, "caller@1") == ["answer 1", "new"]
    assert await answers_to(direct, "caller") == ["answer 2"]


async def test_a_run_reads_its_own_definition_once_and_history_records_it(world):
    await save_callee(world, 1)
    edit = after(lambda: world.agent("caller", "edited", instructions="second"), ASK)
    await world.agent("caller", edit, report, instructions="first", callable_agents=["callee"], sub_agents=TOOL_MODE)
    run = await world.run("caller")
    assert (run.version, heard(run)) == (1, ["answer 1"])
    assert [request.instructions for request in world.provider.requests_to("caller")] == ["first", "first"]
    [history] = await world.histories(run)
    assert any(b'"instructions":"first"' in event.SerializeToString() for event in history.events)


async def test_a_run_of_a_code_agent_keeps_its_definition_in_sql(make_world):
    world = await make_world(worker=False)
    world.app.add_agent(world.define("coded", "as it was started"))
    handle = await world.start("coded")
    successor = Retinue(**world.settings)
    successor.add_agent(world.define("coded", "as the worker has it"))
    async with successor, successor.worker():
        run = await handle.result()
    assert (run.version, run.output) == (None, "as it was started")


async def test_a_pin_on_a_custom_source_runs_that_version_under_the_current_description(direct):
    versions = [direct.define("callee", f"answer {number}", description=f"description {number}") for number in (1, 2)]
    direct.app.add_source(VersionedSource(*versions))
    await direct.caller("caller", "callee@1")
    assert await answers_to(direct, "caller") == ["answer 1"]
    assert direct.provider.requests[0].tools == {"callee": "description 2"}


@pytest.mark.parametrize("source", [Source, VersionedSource])
async def test_a_version_that_a_custom_source_lacks_never_falls_back(direct, source):
    direct.app.add_source(source(direct.define("callee", "current")))
    await direct.caller("caller", "callee@7")
    caller = await direct.open("caller")
    assert "'callee@7' does not exist" in (await caller.delegate())[0]
    assert (await caller.show()).children == ()


async def test_a_source_that_fails_does_not_fail_the_caller(direct):
    direct.app.add_source(source := Source(direct.define("callee", "fine")))
    await direct.caller("caller", "callee")

    async def broken(name):
        raise ConnectionError("password=hunter2")

    source.get = broken
    [text] = await (await direct.open("caller")).delegate()
    assert "'callee' was refused" in text
    assert "hunter2" not in text


@pytest.mark.parametrize("reference", ["callee", "callee@1"])
async def test_a_call_to_a_deleted_callee_fails_as_text(direct, mode, reference):
    await save_callee(direct, 1)
    await direct.caller("caller", reference, mode=mode)
    await direct.app.agents.delete("callee", force=True)
    caller = await direct.open("caller")
    assert f"'{reference}' does not exist" in (await caller.delegate())[0]
    assert await direct.kinds(caller, "child.") == ["child.refused"]


async def test_a_deleted_version_is_neither_started_nor_replaced_by_another(direct):
    await save_callee(direct, 1)
    await direct.caller("caller", "callee@1")
    await direct.app.agents.delete("callee", force=True)
    await save_callee(direct, 2)
    assert "'callee@1' does not exist" in (await (await direct.open("caller")).delegate())[0]
    with pytest.raises(RetinueError, match="has no version 1"):
        await direct.start("callee@1")


async def test_a_run_in_flight_finishes_after_its_agent_is_deleted(world):
    await save_callee(world, 1)
    steps = [after(lambda: world.app.agents.delete("caller"), ASK), report]
    await world.agent("caller", *steps, callable_agents=["callee"], sub_agents=TOOL_MODE)
    assert heard(await world.run("caller")) == ["answer 1"]


async def test_a_pin_on_a_code_agent_is_refused_on_compile(direct):
    await save_callee(direct, 1)
    await direct.caller("caller", "callee@1")
    direct.app.add_agent(direct.define("callee", "from code"))
    with pytest.raises(CompilationError) as refusal:
        await direct.start("caller")
    assert refusal.value.code == "callable_agent_version_invalid"
    assert (await direct.app.runs.list(), direct.provider.requests) == ([], [])


async def test_wait_limits_that_this_installation_makes_invalid_fail_compilation(make_direct):
    await make_direct().agent("a", "fine", sub_agents={"child_deadline": "1m"})
    with pytest.raises(CompilationError) as refusal:
        await make_direct(graph=AgentGraphOptions(child_deadline="1s")).start("a")
    assert refusal.value.code == "sub_agent_wait_limits_invalid"


async def test_code_agents_are_validated_in_full_at_worker_start(make_world):
    world = await make_world(worker=False)
    world.app.add_agent(agent("a", "b"))
    world.app.add_agent(agent("b", "a", "missing"))
    with pytest.raises(CompilationError) as refusal:
        await world.app.worker().__aenter__()
    assert [finding.code for finding in refusal.value.findings] == ["unknown_agent", "cycle"]
