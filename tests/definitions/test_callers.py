import pytest

from retinue import FlowDefinition
from tests.support.refusals import refused
from tests.support.sources import agent
from tests.support.web import client_of

pytestmark = pytest.mark.database


@pytest.fixture
async def registry(app):
    """`top` pins `mid@1`, which follows `leaf`. The current `mid` calls nothing."""
    flow = FlowDefinition(name="flow", steps=[{"name": "one", "agent": "frozen"}])
    await app.agents.apply(
        [agent("leaf"), agent("mid", "leaf"), agent("top", "mid@1"), agent("frozen", "leaf@1"), flow]
    )
    await app.agents.apply([agent("mid"), agent("leaf", description="edited"), agent("both", "leaf@1", "top")])
    return app.agents


async def test_callers_are_found_at_any_depth_and_through_old_versions(app, registry, cli, database_url):
    expected = [
        {"name": "both", "version": 1, "path": ["both@1", "top@1", "mid@1", "leaf@2"], "pinned": False},
        {"name": "flow", "version": 1, "path": ["flow@1", "frozen@1", "leaf@1"], "pinned": True},
        {"name": "frozen", "version": 1, "path": ["frozen@1", "leaf@1"], "pinned": True},
        {"name": "top", "version": 1, "path": ["top@1", "mid@1", "leaf@2"], "pinned": False},
    ]
    async with client_of(app) as api:
        assert (await api.get("/api/agents/leaf/callers")).json()["items"] == expected
    assert (await cli.ok("agents", "callers", "leaf", "--json", RETINUE_DATABASE_URL=database_url)).json == expected
    await refused("unknown_agent", registry.callers("nobody"))


async def test_an_agent_that_only_an_old_pinned_version_calls_is_not_deleted(registry):
    for name in ("both", "frozen"):
        await registry.delete(name, force=True)

    assert "top@1 -> mid@1 -> leaf@2" in await refused("agent_in_use", registry.delete("leaf"))
    await registry.save(agent("top", "mid"))
    await registry.delete("leaf")
