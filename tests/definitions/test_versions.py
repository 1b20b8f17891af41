import asyncio
from datetime import UTC, datetime

import pytest

from retinue import CompilationError, Retinue, RetinueError
from tests.support.sources import Source, VersionedSource, agent

pytestmark = pytest.mark.database


async def save_versions(app, name, count):
    for number in range(1, count + 1):
        await app.agents.save(agent(name, instructions=f"v{number}"))


def outcomes(saved):
    return {found.name: (found.version, found.changed) for found in saved}


async def callees_of(app, name):
    return list(map(str, (await app.agents.get(name)).definition.callable_agents))


async def test_a_save_appends_an_immutable_version_from_1(app):
    await save_versions(app, "a", 3)
    versions = await app.agents.versions("a")
    assert [(found.version, found.definition.instructions) for found in versions] == [(1, "v1"), (2, "v2"), (3, "v3")]
    assert await app.agents.get("a") == versions[2]
    assert await app.agents.get("a", 1) == await app.agents.get("a@1") == versions[0]


async def test_saving_content_equal_to_the_current_version_adds_none(app):
    await app.agents.save(agent("a", sub_agents={"child_deadline": "60s"}))
    again = await app.agents.save(agent("a", sub_agents={"child_deadline": "1m"}))
    assert (again.version, again.changed, len(await app.agents.versions("a"))) == (1, False, 1)


async def test_names_are_case_sensitive(app):
    assert outcomes(await app.agents.apply([agent("a"), agent("A")])) == {"a": (1, True), "A": (1, True)}


async def test_8_concurrent_saves_get_distinct_numbers(database_url):
    # Each app has its own connections. On SQLite the file is new, so the apps also race to create the tables.
    apps = [Retinue(database_url=database_url) for _ in range(8)]
    saved = await asyncio.gather(*(app.agents.save(agent("a", instructions=str(at))) for at, app in enumerate(apps)))
    assert sorted(found.version for found in saved) == list(range(1, 9))
    stored = {found.version: found.definition for found in await apps[0].agents.versions("a")}
    assert stored == {found.version: found.definition for found in saved}


async def test_concurrent_saves_cannot_each_add_half_of_a_cycle(app):
    await app.agents.apply([agent("a"), agent("b")])
    results = await asyncio.gather(
        app.agents.save(agent("a", "b")), app.agents.save(agent("b", "a")), return_exceptions=True
    )
    assert sorted(getattr(result, "code", "saved") for result in results) == ["cycle", "saved"]


async def test_expected_version_makes_a_save_fail_on_a_lost_update(app):
    await app.agents.save(agent("a"), expected_version=0)
    edits = [app.agents.save(agent("a", instructions=text), expected_version=1) for text in "xyz"]
    results = await asyncio.gather(*edits, return_exceptions=True)
    assert sorted(getattr(result, "code", "saved") for result in results) == ["saved", *["version_conflict"] * 2]
    assert (await app.agents.get("a")).version == 2


async def test_a_version_records_time_author_and_note(app, monkeypatch):
    monkeypatch.setenv("LOGNAME", "operator")
    before = datetime.now(UTC)
    await app.agents.save(agent("a"), author="release-bot", note="first")
    await app.agents.save(agent("a", instructions="x"))
    first, second = await app.agents.versions("a")
    assert [(first.author, first.note), (second.author, second.note)] == [("release-bot", "first"), ("operator", None)]
    assert before <= first.created_at <= second.created_at <= datetime.now(UTC)


async def test_rollback_appends_the_old_content_as_a_new_version(app):
    await save_versions(app, "a", 2)
    saved = await app.agents.rollback("a", 1)
    assert (saved.version, (await app.agents.get("a")).definition.instructions) == (3, "v1")


async def test_rollback_is_validated_like_a_save(app):
    await app.agents.apply([agent("a", "b"), agent("b")])
    await app.agents.save(agent("a"))
    await app.agents.save(agent("b", "a"))
    with pytest.raises(CompilationError, match="a@3 -> b@2 -> a@3"):
        await app.agents.rollback("a", 1)


async def test_diff_compares_two_versions(app):
    await save_versions(app, "a", 3)
    assert "-instructions: v2\n+instructions: v3\n" in await app.agents.diff("a")
    assert (await app.agents.diff("a", 1, 2)).startswith("--- a@1\n+++ a@2\n")
    assert await app.agents.diff("a", 3) == ""


async def test_numbers_are_never_reused_and_deleted_ones_cannot_be_pinned(app):
    await save_versions(app, "a", 3)
    await app.agents.delete("a")
    assert await app.agents.list() == []
    assert (await app.agents.save(agent("a", instructions="v3"))).version == 4
    for version in (1, 2, 3):
        with pytest.raises(CompilationError) as refusal:
            await app.agents.save(agent("caller", f"a@{version}"))
        assert refusal.value.code == "callable_agent_version_not_found"


async def test_deleting_an_agent_that_a_current_definition_names_is_refused_unless_forced(app):
    await app.agents.apply([agent("callee"), agent("caller", "callee@1")])
    with pytest.raises(RetinueError, match="called by 'caller'"):
        await app.agents.delete("callee")
    await app.agents.delete("callee", force=True)
    assert [found.name for found in await app.agents.list()] == ["caller"]


async def test_apply_takes_its_definitions_in_any_order(app):
    saved = await app.agents.apply([agent("a", "b@1"), agent("b", "c"), agent("c")])
    assert outcomes(saved) == {"a": (1, True), "b": (1, True), "c": (1, True)}


async def test_apply_saves_all_or_nothing(app):
    with pytest.raises(CompilationError):
        await app.agents.apply([agent("good"), agent("bad", "missing")])
    assert await app.agents.list() == []


async def test_a_dry_run_shows_the_diff_and_saves_nothing(app):
    await save_versions(app, "a", 1)
    [planned] = await app.agents.apply([agent("a", instructions="new")], dry_run=True)
    assert "-instructions: v1\n+instructions: new\n" in planned.diff
    assert (planned.version, (await app.agents.get("a")).version) == (2, 1)


async def test_lock_pins_each_callee_to_the_version_that_this_apply_gives_it(app):
    await save_versions(app, "outside", 2)
    await save_versions(app, "held", 2)
    files = [agent("top", "middle", "outside", "held@1"), agent("middle", "leaf"), agent("leaf")]
    await app.agents.apply(files, lock=True)
    assert await callees_of(app, "top") == ["middle@1", "outside@2", "held@1"]

    files[2] = agent("leaf", instructions="edited")
    assert outcomes(await app.agents.apply(files, lock=True)) == dict.fromkeys(["top", "middle", "leaf"], (2, True))
    assert await callees_of(app, "top") == ["middle@2", "outside@2", "held@1"]
    assert await callees_of(app, "middle") == ["leaf@2"]


async def test_applying_the_same_files_with_lock_again_changes_nothing(app):
    files = [agent("top", "middle"), agent("middle", "leaf"), agent("leaf")]
    await app.agents.apply(files, lock=True)
    assert set(outcomes(await app.agents.apply(files, lock=True)).values()) == {(1, False)}


async def test_lock_names_the_callees_that_it_could_not_pin(app):
    app.add_agent(agent("coded"))
    app.add_source(VersionedSource(agent("supplied")))
    [saved] = await app.agents.apply([agent("a", "coded", "supplied")], lock=True)
    assert [(found.code, found.message.split()[0]) for found in saved.warnings] == [
        ("not_pinned", "'coded'"),
        ("not_pinned", "'supplied'"),
    ]
    assert await callees_of(app, "a") == ["coded", "supplied"]


async def test_lock_does_not_hide_a_cycle(app):
    with pytest.raises(CompilationError, match="loop"):
        await app.agents.apply([agent("a", "b"), agent("b", "a")], lock=True)


async def test_the_lowest_priority_number_wins_a_name(app):
    await app.agents.apply([agent("a"), agent("b"), agent("c")])
    app.add_agent(agent("a"))
    app.add_source(Source(agent("a"), agent("b")), priority=50, name="early")
    app.add_source(Source(agent("b"), agent("c"), agent("d")), priority=150, name="late")
    expected = {"a": ("code", None), "b": ("early", None), "c": ("database", 1), "d": ("late", None)}
    assert {found.name: (found.source, found.version) for found in await app.agents.list()} == expected
    assert [(await app.agents.get(name)).source for name in expected] == ["code", "early", "database", "late"]


@pytest.mark.parametrize("name", ["coded", "supplied"])
@pytest.mark.parametrize("write", ["save", "rollback", "delete"])
async def test_only_the_database_is_writable(app, name, write):
    app.add_agent(agent("coded"))
    app.add_source(Source(agent("supplied")))
    arguments = {"save": [agent(name)], "rollback": [name, 1], "delete": [name]}[write]
    with pytest.raises(CompilationError) as refusal:
        await getattr(app.agents, write)(*arguments)
    assert refusal.value.code == "agent_read_only"
