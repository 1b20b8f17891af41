import re
from contextlib import contextmanager

import pytest
from sqlalchemy import event

from retinue import Actor, FlowDefinition, Retinue
from retinue_registry.store.sql.tables import RuleRow, VersionRow
from tests.support.sources import Source, agent
from tests.support.web import client_of

pytestmark = pytest.mark.database


def flow(name):
    return FlowDefinition(name=name, steps=[{"name": "ask", "ask": "Well?"}])


@contextmanager
def loading(table):
    loaded = []

    def record(row, _):
        loaded.append(row)

    event.listen(table, "load", record)
    try:
        yield loaded
    finally:
        event.remove(table, "load", record)


async def add_rules(app, count):
    author = Actor(name="lee")
    rows = [
        RuleRow(id=f"rule-{number:03}", tenant="", agent="a", tool="t", author=author) for number in range(count, 0, -1)
    ]
    await app._engine.database.write(lambda session: session.add_all(rows))


@pytest.mark.parametrize("keys", [None, ["a" * 43 + "="]], ids=["clear", "encrypted"])
@pytest.mark.parametrize("priority", [50, 200])
async def test_pages_add_up_to_the_whole_list_across_sources_and_kinds(migrated_database_url, keys, priority):
    app = Retinue(database_url=migrated_database_url, encryption_keys=keys)
    await app.agents.apply([*map(agent, ["B", "a", "a-b", "ab", "c", "é"]), *map(flow, ["b", "d", "z"])])
    app.add_agent(agent("d"))
    app.add_source(Source(flow("c"), agent("b"), agent("Z")), priority=priority)
    expected = {50: ("B Z a a-b ab b d é", "c z"), 200: ("B Z a a-b ab c d é", "b z")}[priority]

    for registry, names in zip((app.agents, app.flows), expected, strict=True):
        assert [found.name for found in await registry.list()] == names.split()
        for limit in (1, 3):
            seen = []
            while page := await registry.list(after=seen[-1] if seen else None, limit=limit):
                assert len(page) == min(limit, len(names.split()) - len(seen))
                seen += [found.name for found in page]
            assert seen == names.split()
    app._engine.database.close()


@pytest.mark.slow
async def test_a_first_page_loads_only_its_own_rows(app):
    await app.agents.apply([*(agent(f"a{number:03}") for number in range(150)), flow("z")])
    for number in range(29):
        await app.agents.save(agent("a000", instructions=f"v{number}"))
    await add_rules(app, 30)

    async with client_of(app) as api:
        for path, table in [
            ("agents", VersionRow),
            ("flows", VersionRow),
            ("agents/a000/versions", VersionRow),
            ("rules", RuleRow),
        ]:
            with loading(table) as loaded:
                assert (await api.get(f"/api/{path}", params={"limit": 2})).json()["items"]
            assert len(loaded) <= 4, path
        with loading(VersionRow) as loaded:
            assert "Did you mean" in (await api.get("/api/agents/a1000")).text
            first = (await api.get("/agents")).text
        assert len(loaded) == 101

        async def following(page, label):
            return (await api.get(re.search(f'href="([^"]+)">{label}<', page)[1].replace("&amp;", "&"))).text

        assert len(re.findall("data-row", first + await following(first, "More"))) == 151
        newest = (await api.get("/agents/a000")).text
        versions = re.findall(r"<strong>Version (\d+)", newest + await following(newest, "Older"))
        assert list(map(int, versions)) == list(range(30, 0, -1))


async def test_paging_through_rules_survives_revoking_them(app):
    await add_rules(app, 3)
    assert [rule.id for rule in await app.approvals.rules()] == ["rule-003", "rule-002", "rule-001"]
    [first] = await app.approvals.rules(limit=1)
    await app.approvals.revoke(first.id)
    assert [rule.id for rule in await app.approvals.rules(after=first.id)] == ["rule-002", "rule-003"]


async def test_the_command_line_pages_for_people_and_gives_programs_everything(app, cli, database_url):
    await app.agents.apply([agent(f"a{number:03}") for number in range(101)])
    await app.agents.save(agent("a000", instructions="v2"))
    await add_rules(app, 2)
    cli.environment["RETINUE_DATABASE_URL"] = database_url

    assert "--after a099" in (await cli.ok("agents", "list")).err
    assert len((await cli.ok("agents", "list", "--json")).json) == 101
    assert [one["version"] for one in (await cli.ok("agents", "versions", "a000", "--after", 1, "--json")).json] == [2]
    assert "--after rule-001" in (await cli.ok("approvals", "rules", "--limit", 1)).err
