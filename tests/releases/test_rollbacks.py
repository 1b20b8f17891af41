"""Rollbacks that reach callers, and an apply that keeps the database in step with the files."""

import pytest

from retinue import FlowDefinition
from tests.support.refusals import refused
from tests.support.sources import agent

pytestmark = pytest.mark.database

BAD = agent("leaf", instructions="Bad.")


@pytest.fixture
async def app(app):
    """`middle`, `top` and `flow` all reach the bad `leaf@2` through pins. `top` reaches it by two paths."""
    flow = FlowDefinition(name="flow", steps=[{"name": "one", "agent": "top"}])
    await app.agents.save(agent("leaf"))
    await app.agents.apply([BAD, agent("middle", "leaf"), agent("top", "leaf", "middle"), flow], lock=True)
    await app.agents.save(agent("unpinned", "leaf"))
    return app


async def pins(app):
    everything = await app._engine.installation.registry.catalog.all()
    return {str(one): list(map(str, one.definition.references().values())) for one in everything}


async def test_a_rollback_warns_of_the_callers_that_it_does_not_reach(app):
    [warning] = (await app.agents.rollback("leaf", 1)).warnings
    assert warning.code == "pinned_callers"
    assert "flow@1 -> top@1 -> leaf@2; middle@1 -> leaf@2; top@1 -> leaf@2." in warning.message


@pytest.mark.parametrize("afterwards", [False, True])
async def test_repin_moves_the_pins_bottom_up(app, afterwards):
    if afterwards:
        await app.agents.rollback("leaf", 1)
    saved = await app.agents.rollback("leaf", 1, repin=True)
    assert (saved.warnings, {one.name for one in saved.repinned}) == ((), {"middle", "top", "flow"})
    assert await pins(app) == {
        "flow@2": ["top@2"],
        "leaf@3": [],
        "middle@2": ["leaf@3"],
        "top@2": ["leaf@3", "middle@2"],
        "unpinned@1": ["leaf"],
    }


async def test_a_caller_whose_pin_cannot_be_moved_is_still_warned_of(app):
    app.add_agent(agent("coded", "leaf@2"))
    [warning] = (await app.agents.rollback("leaf", 1, repin=True)).warnings
    assert ": coded -> leaf@2." in warning.message


async def test_an_apply_that_brings_back_what_was_rolled_back_warns(app):
    await app.agents.rollback("leaf", 1)
    assert [found.code for found in await app.agents.validate([BAD])] == ["rolled_back_content"]
    assert await app.agents.validate([agent("leaf", instructions="Fixed.")]) == []

    await app.agents.apply([worse := agent("leaf", instructions="Worse.")], label="next")
    await app.labels.release("next")
    await app.labels.rollback("next")
    assert [found.code for found in await app.agents.validate([worse])] == ["rolled_back_content"]


async def test_prune_deletes_what_the_files_lack_unless_it_is_still_called(app):
    before = await pins(app)
    await refused("agent_in_use", app.agents.apply([agent("middle", "leaf")], prune=True))
    await refused("invalid_input", app.agents.apply([], prune=True))
    planned = await app.agents.apply([BAD], prune=True, dry_run=True)
    assert {one.name for one in planned if one.deleted} == {"middle", "top", "flow", "unpinned"}
    assert await pins(app) == before

    await app.agents.apply([BAD], prune=True)
    assert await pins(app) == {"leaf@2": []}
