"""Which version runs: a pin wins, then the tree's label, then the current version."""

import re

import pytest
from temporalio.worker import Worker

from retinue import CallableAgentReference, FlowDefinition, RetinuePlugin
from retinue.testing import call
from tests.support.provider import fail
from tests.support.refusals import refused
from tests.support.scripts import delegation, heard, report
from tests.support.sources import agent
from tests.support.waiting import eventually

# Each row has a reference, the tree's label, and the version that runs. Version 2 is current, and the label holds 3.
TABLE = [("leaf", None, 2), ("leaf", "next", 3), ("leaf@1", None, 1), ("leaf@1", "next", 1), ("leaf@2", "next", 2)]

# A caller can list a name only once, so three agents with the same history cover the three kinds of reference.
CALLEES = ["leaf", "older@1", "current@2"]
VERSIONS_OF_CALLEES = {None: [2, 1, 2], "next": [3, 1, 2]}


@pytest.fixture
async def world(world):
    await save_three_versions(world, "leaf")
    return world


async def save_three_versions(world, *names):
    for version, label in [(1, None), (2, None), (3, "next")]:
        definitions = [world.define(name, f"answer {version}", description=f"{name} v{version}") for name in names]
        await world.app.agents.apply(definitions, label=label)


def assert_callees_resolved(run, label):
    callees = {found.name: (found.version, found.output, found.label) for found in run.walk()}
    assert [callees[name] for name in ("leaf", "older", "current")] == [
        (version, f"answer {version}", label) for version in VERSIONS_OF_CALLEES[label]
    ]


@pytest.mark.database
@pytest.mark.parametrize(("reference", "label", "version"), TABLE)
async def test_the_catalog_gives_a_references_version_and_its_description(app, reference, label, version):
    for number, saved_under in [(1, None), (2, None), (3, "next")]:
        await app.agents.apply([agent("leaf", description=f"v{number}")], label=saved_under)
    catalog = app._engine.installation.registry.catalog_under(label and (await app.labels.get(label)).versions)
    callee = CallableAgentReference.model_validate(reference)

    assert (await catalog.resolve_callee(callee)).version == version
    assert await catalog.description(callee) == f"v{version}"


async def test_a_root(world):
    for reference, label, version in [*TABLE, ("leaf@next", None, 3)]:
        run = await world.run(reference, label=label)
        assert (run.version, run.output) == (version, f"answer {version}")
        assert run.label == ("next" if label or reference == "leaf@next" else None)


@pytest.mark.slow
async def test_a_callee_at_depth_3_and_the_description_that_its_caller_reads(world, mode):
    await save_three_versions(world, "older", "current")
    await world.caller("second", *CALLEES, mode=mode)
    await world.caller("first", "second@1", mode=mode)
    await world.caller("top", "first", mode=mode)

    assert_callees_resolved(await world.run("top", label="next"), "next")
    sent = str(world.provider.requests_to("second")[0].body)
    assert set(re.findall(r"(?:leaf|older|current) v\d", sent)) == {"leaf v3", "older v1", "current v2"}


@pytest.mark.slow
async def test_a_flows_step(world):
    await save_three_versions(world, "older", "current")
    await world.flow("f", *({"name": f"step{at}", "agent": callee} for at, callee in enumerate(CALLEES)))
    for label in VERSIONS_OF_CALLEES:
        assert_callees_resolved(await world.run("f", label=label), label)


@pytest.mark.slow
async def test_run_agent_in_a_users_workflow(world, workflows):
    client, queue = await world.app._engine.client(), world.id("own")
    async with Worker(client, task_queue=queue, workflows=[workflows.Triage], plugins=[RetinuePlugin()]):
        for at, (reference, label, version) in enumerate([*TABLE, ("leaf@next", None, 3)]):
            options = {"label": label, "id": world.id(at), "task_queue": world.settings["task_queue"]}
            await client.execute_workflow(
                "Triage", args=["agent", reference, options], id=f"{queue}{at}", task_queue=queue
            )
            assert (await world.app.runs.get(world.id(at)).show()).version == version


@pytest.mark.parametrize("label", VERSIONS_OF_CALLEES)
async def test_a_resumed_run_keeps_what_its_label_held_at_the_start(world, label):
    await save_three_versions(world, "older", "current")
    await world.agent("top", fail(400), model="top", callable_agents=CALLEES, sub_agents={"call_mode": "tool"})
    failed = await world.run("top", label=label)
    await world.app.agents.apply([world.define("leaf", "answer 4")], label="next")
    await world.app.labels.delete("next")
    world.provider.script("top", *delegation("tool", ["leaf", "older", "current"]))

    assert_callees_resolved(await world.resume(failed), label)


@pytest.mark.parametrize("released_first", [False, True], ids=["release", "rollback"])
async def test_a_run_that_waits_across_a_change_keeps_its_definition_and_its_pins(world, released_first):
    world.app.tool(name="sign", approval=True)(lambda: "signed")
    await world.agent("other", "other 1")
    steps = [call("sign"), [call("leaf", query="go"), call("other", query="go")], report]
    waiting = {"tools": ["sign"], "callable_agents": ["leaf", "other@1"], "sub_agents": {"call_mode": "tool"}}
    own, changed = world.define("top", *steps, **waiting), world.define("top", "another definition")
    await world.app.agents.save(changed if released_first else own)
    await world.app.agents.apply([own if released_first else changed, world.define("other", "other 2")], label="next")
    if released_first:
        await world.app.labels.release("next")

    handle = await world.start("top")
    [approval] = await world.pending(handle)
    await (world.app.labels.rollback if released_first else world.app.labels.release)("next")
    await world.app.approvals.approve(approval.id)
    assert heard(await handle.result()) == ["answer 2" if released_first else "answer 3", "other 1"]


async def test_an_agent_that_only_the_label_has_runs_only_under_it(world):
    await world.app.agents.apply([world.define("new", "hello")], label="next")
    assert (await world.run("new@next")).output == "hello"
    await refused("unknown_agent", world.run("new"))
    assert [agent.name for agent in await world.app.agents.list()] == ["leaf"]


@pytest.mark.database
async def test_runs_are_found_by_their_label_here_and_in_temporal(world):
    await world.caller("top", "leaf")
    labelled, _ = await world.run("top", label="next"), await world.run("top")
    assert [run.id for run in await world.app.runs.list(label="next")] == [labelled.id]
    assert await world.app.runs.list(label="nex") == await world.app.runs.list(label="NEXT") == []

    client, query = await world.app._engine.client(), f"RetinueLabel = 'next' AND RetinueRoot = '{labelled.id}'"

    async def both_are_found():
        return {found.id async for found in client.list_workflows(query)} == {run.id for run in labelled.walk()}

    await eventually(both_are_found)


async def test_a_start_with_a_wrong_label_starts_nothing(world):
    await world.app.agents.apply([(await world.app.agents.get("leaf")).definition], label="same")
    await refused("unknown_label", world.run("leaf", label="nope"))
    await refused("unknown_label", world.run("leaf@nope"))
    await refused("empty_label", world.run("leaf", label="same"))
    await refused("invalid_input", world.run("leaf@next", label="same"))
    await refused("invalid_input", world.run("leaf", label=" "))
    assert await world.app.runs.list() == []

    await world.run("leaf", id=world.id("taken"))
    await refused("run_id_conflict", world.run("leaf", id=world.id("taken"), label="next"))


async def test_a_flow_that_is_resumed_on_its_latest_version_keeps_its_label(world):
    await world.agent("broken", fail(400))
    await world.flow("f", {"name": "one", "agent": "leaf"})
    await world.app.agents.apply([FlowDefinition(name="f", steps=[{"name": "one", "agent": "broken"}])], label="flow")
    failed = await world.run("f", label="flow")
    assert (await (await world.app.runs.resume(failed.id, version="latest")).result()).version == 2


async def test_a_run_and_its_approval_give_their_release_as_label_and_their_version_as_reference(world):
    world.app.tool(name="sign", approval=True)(lambda: "signed")
    await world.app.agents.apply([world.define("leaf", call("sign"), report, tools=["sign"])], label="next")
    handle = await world.start("leaf", label="next")

    [approval] = await world.pending(handle)
    for record in (approval, await handle.show()):
        assert (record.label, record.model_dump()["label"], record.reference) == ("next", "next", "leaf@4")
