import asyncio
import graphlib
from importlib.util import find_spec
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue import AgentGraphOptions, CompilationError, FlowDefinition, Retinue, RetinueError
from retinue_registry.checks.cycles import find_cycles
from retinue_registry.expressions.templates import render
from tests.support.refusals import refused
from tests.support.sources import Source, VersionedSource, agent

TOOL_MODE = {"call_mode": "tool"}


@pytest.fixture
async def app(app):
    @app.tool
    def word_count(text: str): ...

    @app.tool(approval=True)
    def refund(): ...

    app.add_agent(agent("coded"))
    await app.agents.apply([agent(name) for name in ["editor", "word-count", "a-b", "a b"]])
    return app


async def findings(app, *definitions):
    before = await app.agents.list()
    with pytest.raises(CompilationError) as refusal:
        await app.agents.apply(definitions)
    assert await app.agents.list() == before
    return refusal.value.findings


@pytest.mark.database
@pytest.mark.parametrize(
    ("definition", "code", "path", "words"),
    [
        (agent("x", "editr"), "unknown_agent", "callable_agents[0]", "Did you mean 'editor'?"),
        (agent("x", tools=["wordcount"]), "unknown_tool", "tools[0]", "Did you mean 'word_count'?"),
        (agent("x", model="antropic:m"), "unknown_provider", "model.provider", "Did you mean 'anthropic'?"),
        (agent("x", "editor@0"), "callable_agent_version_invalid", "callable_agents[0].version", "from 1"),
        (agent("x", "editor", "coded@1"), "callable_agent_version_invalid", "callable_agents[1].version", "code"),
        (agent("x", "editor@2"), "callable_agent_version_not_found", "callable_agents[0].version", "version is 1"),
        (
            agent("x", f"editor@{10**30}"),
            "callable_agent_version_not_found",
            "callable_agents[0].version",
            "no version",
        ),
        (
            agent("x", "editor", "editor@1", sub_agents=TOOL_MODE),
            "callable_agent_duplicate",
            "callable_agents[1]",
            "twice",
        ),
        (agent("x", "x"), "cycle", "callable_agents[0]", "x -> x"),
        (agent("editor", "editor@1"), "cycle", "callable_agents[0]", "editor -> editor@1"),
        (
            agent("x", "word-count", tools=["word_count"], sub_agents=TOOL_MODE),
            "sub_agent_tool_name_conflict",
            "callable_agents[0]",
            "the tool 'word_count' and the agent 'word-count' as 'word_count'. Rename one of them, or use",
        ),
        (
            agent("x", "a-b", "a b", sub_agents=TOOL_MODE),
            "sub_agent_tool_name_conflict",
            "callable_agents[1]",
            "the agent 'a-b' and the agent 'a b'",
        ),
        (agent("coded"), "agent_read_only", "name", "comes from code"),
        (agent("x", tools=["refund", "refund"]), "invalid_field", "tools[1]", "twice"),
        (agent("x", budget={"max_duration": "-1s"}), "invalid_field", "budget.max_duration", "greater than zero"),
        (agent("x", instructions="x" * 600_000), "limit_exceeded", "", "512 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and "_" in value and " " not in value else "",
)
async def test_each_finding_has_a_code_a_path_and_the_fix(app, definition, code, path, words):
    [finding] = await findings(app, definition)
    assert (finding.code, finding.path, finding.agent) == (code, path, definition.name)
    assert words in finding.message


async def test_every_finding_is_reported(app):
    found = await findings(app, agent("x", "nobody", "editor@9", tools=["nothing"]), agent("y", "y"), agent("y"))
    assert sorted(finding.code for finding in found) == [
        "callable_agent_version_not_found",
        "cycle",
        "duplicate_agent",
        "unknown_agent",
        "unknown_tool",
    ]


async def test_a_finding_in_a_file_points_at_its_line(app, tmp_path):
    (tmp_path / "x.yaml").write_text("name: x\nmodel: openai:gpt-5\ncallable_agents:\n  - coded\n  - editor@7\n")
    [finding] = await findings(app, "x.yaml")
    assert str(finding).startswith("x.yaml:5:5: callable_agents[1].version: 'editor' has no version 7.")


@pytest.mark.skipif(bool(find_spec("groq")), reason="needs an extra that is not installed")
async def test_a_missing_provider_extra_says_what_to_install(app):
    [finding] = await findings(app, agent("x", model="groq:m"))
    assert (finding.code, "pip install '.[groq]'" in finding.message) == ("provider_not_installed", True)


async def test_tool_names_conflict_in_tool_mode_only(app):
    assert await app.agents.validate(agent("x", "a-b", "a b", "word-count", tools=["word_count"])) == []


@pytest.mark.parametrize(
    ("limits", "field"),
    [
        ({"child_deadline": 0}, "child_deadline"),
        ({"child_deadline": "999us"}, "child_deadline"),
        ({"child_deadline": "-1s"}, "child_deadline"),
        ({"wait_timeout": 0}, "wait_timeout"),
        ({"wait_timeout": "4294967295ms"}, "wait_timeout"),
        ({"child_deadline": "10s", "wait_timeout": "10s"}, "wait_timeout"),
        ({"child_deadline": "150s"}, "wait_timeout"),
        ({"wait_timeout": "1m"}, "wait_timeout"),
    ],
)
async def test_wait_limits_out_of_range_are_refused_even_with_no_callees(app, limits, field):
    [finding] = await findings(app, agent("x", sub_agents=limits))
    assert (finding.code, finding.path) == ("sub_agent_wait_limits_invalid", f"sub_agents.{field}")


async def test_wait_limits_at_the_ends_of_the_range_are_accepted(app):
    assert (
        await app.agents.save(agent("x", sub_agents={"child_deadline": "1ms", "wait_timeout": "4294967294ms"}))
    ).changed


async def test_the_installations_wait_limits_are_validated_too(tmp_path):
    app = Retinue(state_dir=tmp_path, graph=AgentGraphOptions(child_deadline="1m", wait_timeout="30s"))
    [finding] = await findings(app, agent("x"))
    assert "wait_timeout (30s, from the installation)" in finding.message


async def test_a_warning_does_not_stop_a_save(app):
    saved = await app.agents.apply([agent("router", "billing"), agent("billing", tools=["refund"])])
    assert [[warning.code for warning in found.warnings] for found in saved] == [["sub_agent_needs_approval"], []]
    assert (await app.agents.get("router")).version == 1


async def test_a_callees_tool_that_may_outlast_its_deadline_is_warned_of(app):
    app.tool(name="export", timeout="5m")(lambda: None)
    await app.agents.apply([agent("quick", tools=["word_count"]), agent("slow", tools=["word_count", "export"])])

    def flow(**step):
        return FlowDefinition(name="x", steps=[{"name": "a", "agent": "slow", **step}])

    async def warnings(caller):
        return [(warning.code, warning.path) for warning in await app.agents.validate(caller)]

    code = "tool_timeout_exceeds_deadline"
    assert await warnings(agent("x", "quick", "slow")) == [(code, "callable_agents[1]")]
    assert await warnings(agent("x", "slow", sub_agents={"child_deadline": "5m", "wait_timeout": "6m"})) == []
    assert await warnings(flow(timeout="1m")) == [(code, "steps[0].agent")]
    assert await warnings(flow()) == []


@pytest.mark.parametrize("text", ["{{name}}", '{{"a": {"b": 1}}}', "{{ f(x) }}", "{{ a | b }}", "{{}}", "{{#each x}}"])
async def test_a_refusal_of_braces_says_how_to_write_them_and_that_works(app, text):
    [finding] = await findings(app, agent("x", instructions=f"Write {text}."))
    assert "{{ '{{name}}' }}, or write {{ '{{' }}" in finding.message
    for escaped in ("{{ '" + text + "' }}", text.replace("{{", "{{ '{{' }}")):
        assert await app.agents.validate(agent("x", instructions=escaped)) == []
        assert render(escaped, {}, 0) == text


async def test_a_pin_on_a_custom_source_is_left_to_the_source(app):
    app.add_source(VersionedSource(agent("supplied")))
    assert await app.agents.validate(agent("x", "supplied@99")) == []


async def test_a_cycle_shows_its_path_across_sources(app):
    app.add_source(Source(agent("supplied", "editor")))
    await app.agents.save(agent("x", "supplied"))
    [finding] = await findings(app, agent("editor", "coded", "x"))
    assert (finding.code, finding.path) == ("cycle", "callable_agents[1]")
    assert "editor@2 -> x@1 -> supplied -> editor@2" in finding.message


async def test_a_loop_is_over_versions_so_a_pin_to_an_older_one_makes_none(app):
    await app.agents.save(agent("x", "editor@1"))
    assert (await app.agents.save(agent("editor", "x"))).version == 2


async def test_a_loop_through_a_pinned_old_version_is_found(app):
    await app.agents.save(agent("x", "editor"))
    await app.agents.save(agent("x"))
    [finding] = await findings(app, agent("editor", "x@1"))
    assert "editor@2 -> x@1 -> editor@2" in finding.message


async def test_diamonds_are_fine(app):
    levels = [[f"left{level}", f"right{level}"] for level in range(40)]
    definitions = [agent(name, *below) for level, below in pairwise([*levels, []]) for name in level]
    assert len(await app.agents.apply(definitions)) == 80


@pytest.mark.slow
async def test_a_chain_of_20000_is_fine_and_closing_it_is_a_cycle(app):
    chain = [agent(f"n{at}", f"n{at + 1}") for at in range(19_999)]
    assert len(await app.agents.apply([*chain, agent("n19999")])) == 20_000
    with pytest.raises(CompilationError, match=r"n19999@2 -> n0@1 .* \(19989 more\) -> n19998@1 -> n19999@2"):
        await app.agents.save(agent("n19999", "n0"))


@given(st.dictionaries(st.integers(0, 9), st.lists(st.integers(0, 11), max_size=3)))
def test_cycle_detection_agrees_with_a_topological_sort(graph):
    cycles = list(find_cycles(graph))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        assert cycles
    else:
        assert not cycles
    for cycle in cycles:
        assert len(cycle) > 1
        assert cycle[0] == cycle[-1]
        assert all(callee in graph[caller] for caller, callee in pairwise(cycle))


def test_a_copy_with_changes_is_validated():
    assert agent("a").model_copy(update={"model": "openai:other"}).model.model == "other"
    for update in ({"description": None}, {"instrutcions": "Hello"}):
        with pytest.raises(ValueError, match=next(iter(update))):
            agent("a").model_copy(update=update)


async def test_an_unreadable_definition_hides_no_finding_of_another(app, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "{name: a, model: 'openai:x', color: red}\n---\n{name: b, model: 'openai:x', tools: [t], callable_agents: [a]}"
    )
    with pytest.raises(CompilationError) as refusal:
        await app.agents.apply("a.yaml")
    assert [finding.code for finding in refusal.value.findings] == ["invalid_field", "unknown_tool"]


async def test_a_source_that_hangs_is_an_error(app, monkeypatch):
    monkeypatch.setattr("retinue_registry.sources.SOURCE_SECONDS", 0.01)
    source = Source()
    source.get = lambda name: asyncio.Event().wait()
    app.add_source(source)
    await refused("source_error", app.agents.get("a"))


@pytest.mark.database
@pytest.mark.parametrize("text", ["\udcff", "\0"])
async def test_text_that_no_id_can_hold_is_refused_cleanly(app, text):
    with pytest.raises(RetinueError):
        await app.runs.get(text).show()
