from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from retinue import (
    AgentDefinition,
    AgentGraphOptions,
    Budget,
    CallableAgentReference,
    ModelBinding,
    SubAgentCallMode,
    SubAgentSettings,
)
from retinue_registry.common.durations import format_duration, parse_duration
from retinue_registry.common.names import tool_name_for
from retinue_registry.definitions.agents import wait_limits
from retinue_registry.definitions.budget import merge_budgets
from tests.support.sources import agent


def test_definitions_are_equal_and_hashable_by_value():
    long = AgentDefinition(
        name="writer",
        model=ModelBinding(provider="openai", model="gpt-5"),
        callable_agents=[
            CallableAgentReference(name="researcher", version=3),
            CallableAgentReference.from_name("editor"),
        ],
        sub_agents=SubAgentSettings(child_deadline=timedelta(seconds=10)),
    )
    short = agent("writer", "researcher@3", "editor", sub_agents={"child_deadline": "10s"})
    assert long == short
    assert len({long, short, agent("writer", "researcher@4", "editor")}) == 2


def test_definitions_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        agent("a").name = "b"


def test_unknown_fields_are_refused():
    with pytest.raises(ValidationError, match="instruction"):
        agent("a", instruction="x")


def test_background_is_the_default_call_mode():
    assert agent("a").sub_agents.call_mode is SubAgentCallMode.BACKGROUND


@pytest.mark.parametrize("name", ["a", "x" * 64, "研究者", "café bot", "نامه\u200cنویس", "a.b:c"])
def test_names_may_be_in_any_script(name):
    assert agent(name).name == name


@pytest.mark.parametrize("name", ["", "x" * 65, "a@1", "a/b", " a", "a ", "a\nb", "a\x00", "a\x1b[0m", "a\u202eb"])
def test_bad_names_are_refused(name):
    with pytest.raises(ValidationError):
        agent(name)


@pytest.mark.parametrize("reference", ["a@", "a@latest", "a@1@2", "a@1.5", "@1", {"name": "a", "version": True}])
def test_bad_pins_are_refused(reference):
    with pytest.raises(ValidationError):
        agent("caller", reference)


def test_the_models_accept_any_duration_and_version_number():
    definition = agent("a", "b@0", "c@-1", sub_agents={"child_deadline": "-5s", "wait_timeout": "999d"})
    assert [callee.version for callee in definition.callable_agents] == [0, -1]
    assert definition.sub_agents.child_deadline == timedelta(seconds=-5)


@pytest.mark.parametrize(
    "model",
    [
        {"provider": "openai", "model": "gpt-5", "api_key": "k"},
        {"provider": "openai", "model": "gpt-5", "base_url": "http://127.0.0.1"},
        {"provider": "openai", "model": "gpt-5", "settings": {"extra_headers": {"a": "b"}}},
        {"provider": "openai", "model": "gpt-5", "settings": {"extra_body": {}}},
        "huggingface:http://127.0.0.1/model",
    ],
)
def test_a_definition_never_holds_a_key_a_url_or_a_header(model):
    with pytest.raises(ValidationError):
        agent("a", model=model)


def test_a_models_name_may_contain_colons():
    assert agent("a", model="ollama:llama3:8b").model == ModelBinding(provider="ollama", model="llama3:8b")


@pytest.mark.parametrize("limit", [None, 25, 7])
def test_a_limit_that_is_set_differs_from_an_inherited_one_and_survives_storing(limit):
    definition = agent("a", budget={"max_runs": limit, "max_duration": "1m"})
    assert definition != agent("a", budget={"max_duration": "1m"})
    assert AgentDefinition.model_validate_json(definition.model_dump_json()) == definition
    assert AgentDefinition.model_validate(definition.to_document()) == definition
    assert merge_budgets(definition.budget, Budget(max_runs=99, max_tokens=5)) == Budget(
        max_depth=3, max_runs=limit, max_tokens=5, max_cost=None, max_duration=60
    )


@pytest.mark.parametrize(
    ("installation", "own", "expected"),
    [
        ({}, {}, (120, 150)),
        ({}, {"child_deadline": 10}, (10, 150)),
        ({}, {"wait_timeout": 500}, (120, 500)),
        ({"child_deadline": 5}, {}, (5, 35)),
        ({"child_deadline": 5}, {"child_deadline": 20}, (20, 35)),
        ({"wait_timeout": 600}, {"child_deadline": 20}, (20, 600)),
    ],
)
def test_wait_limits_fall_back_separately_to_the_installation(installation, own, expected):
    limits = wait_limits(AgentGraphOptions(**installation), SubAgentSettings(**own))
    assert tuple(limit.total_seconds() for limit in limits) == expected


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (timedelta(seconds=3), 3),
        (10, 10),
        (0.25, 0.25),
        ("10", 10),
        ("500ms", 0.5),
        ("10s", 10),
        ("10 s", 10),
        (" 10 Seconds ", 10),
        ("1h30m", 5400),
        ("1h 30min", 5400),
        ("1.5h", 5400),
        ("3d", 259_200),
        ("PT10S", 10),
        ("P1DT1M", 86_460),
        ("00:00:10", 10),
        ("36:00:00.5", 129_600.5),
    ],
)
def test_durations_in_every_form(written, seconds):
    assert parse_duration(written) == timedelta(seconds=seconds)


@pytest.mark.parametrize("written", ["", "s", "1:30", "10 parsecs", "1h30", "1,5s", True, None, "9" * 20 + "d", 1e300])
def test_what_is_not_a_duration_is_refused(written):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(written)


@given(st.timedeltas(min_value=timedelta(days=-(10**8)), max_value=timedelta(days=10**8)))
def test_any_duration_is_read_back_exactly(duration):
    assert parse_duration(format_duration(duration)) == duration


@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 59))
def test_all_spellings_of_a_duration_agree(hours, minutes, seconds):
    spellings = [
        f"{hours}h{minutes}m{seconds}s",
        f"PT{hours}H{minutes}M{seconds}S",
        f"{hours:02}:{minutes:02}:{seconds:02}",
    ]
    assert set(map(parse_duration, spellings)) == {timedelta(hours=hours, minutes=minutes, seconds=seconds)}


@pytest.mark.parametrize(
    ("name", "tool"),
    [("support-agent", "support_agent"), ("a--b  c", "a_b_c"), ("café-bot", "caf_bot"), ("a__b", "a_b")],
)
def test_a_callees_tool_name(name, tool):
    assert tool_name_for(name) == tool


@given(st.text(min_size=1, max_size=64))
def test_a_tool_name_keeps_ascii_letters_and_digits_and_joins_the_rest(name):
    expected = ""
    for character in name:
        if character.isascii() and character.isalnum():
            expected += character
        elif not expected.endswith("_"):
            expected += "_"
    assert tool_name_for(name) == expected
