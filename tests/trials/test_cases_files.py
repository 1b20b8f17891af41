"""Cases files: saving them, reading files that users wrote, and running their evaluators."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains, Evaluator

from retinue import AgentDefinition, CompilationError, Retinue, RetinueError
from retinue._operations.evals.cases import load_cases
from retinue.evals import MaxCost
from retinue.testing import call
from tests.support.refusals import refused
from tests.support.sources import agent
from tests.support.stored_trees import store_tree

BY_HAND = """\
evaluators:
  - CalleesCalled: leaf
  - ToolsNotCalled: [pay]
cases:
  - name: café
    inputs: A-17
    metadata:
      difficulty: easy
      recording:
        calls:
          - {agent: leaf, tool: look_up, args: {order: A-17}, result: {status: lost}}
          - {agent: leaf, tool: number, result: seven}
    evaluators:
      - Contains: lost
      - ToolsCalled: [look_up, number]
      - MaxCost: 0.5
      - MaxModelRequests: 4
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cases.yaml", "cases.json"])
async def test_a_saved_file_is_a_dataset_that_outlives_pruning_and_says_what_it_holds(shop, name):
    odd = ["no", " two\n\tlines \u2028 é: # '\"\n", "1e3"]
    for input in odd:
        await shop.run("top", input, conversation="c", user="ann")
        await shop.run("top", input)

    assert await shop.app.evals.save("top", name, from_runs=10) == 6
    await shop.app.runs.prune(0)

    assert "holds users' data" in Path(name).read_text()[:200]
    assert Path(name).stat().st_mode & 0o777 == 0o600
    assert [case.inputs for case in Dataset[object, object, object].from_file(name).cases[::-2]] == odd
    assert {(case.outcome, case.changed) for case in (await shop.app.eval("top", cases=name)).cases} == {
        ("passed", False)
    }


async def test_a_save_that_fails_leaves_the_old_file(app):
    await app.agents.save(agent("top"))
    await store_tree(app, "top")
    Path("cases.yaml").write_text("mine")
    await refused("no_cases", app.evals.save("top", "cases.yaml", from_runs=1, user="nobody"))
    await refused("invalid_file", app.evals.save("top", "missing/cases.yaml", from_runs=1))
    await refused("invalid_input", app.evals.save("top", "cases.csv", from_runs=1))
    assert Path("cases.yaml").read_text() == "mine"


async def test_a_file_that_is_written_by_hand_passes(shop, touched):
    Path("cases.yaml").write_text(BY_HAND, "utf-16", newline="\r\n")
    [case] = (await shop.app.eval("top", cases="cases.yaml")).cases
    assert (case.name, case.outcome, len(case.checks), touched) == ("café", "passed", 6, [])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_gives_the_same_cases_however_it_was_saved(encoding, newline):
    Path("cases.yaml").write_text(BY_HAND, encoding, newline=newline)
    dataset, _ = load_cases(Path("cases.yaml"))
    assert dataset == yaml.safe_load(BY_HAND)


async def test_each_evaluator_can_fail_a_case(shop):
    changes = {
        "lost\n": "found\n",
        "number]": "pay]",
        "0.5": "0.3",
        "[pay]": "[number]",
        ": leaf\n": ": other\n",
        ": 4": ": 3",
    }
    text = BY_HAND
    for old, new in changes.items():
        text = text.replace(old, new)
    Path("cases.yaml").write_text(text)

    [case] = (await shop.app.eval("top", cases="cases.yaml")).cases

    assert (case.outcome, [check.value for check in case.checks.values()]) == ("failed", [False] * 6)
    assert "ToolsCalled: Not called: pay." in case.reason


async def test_a_dataset_from_python_takes_the_apps_own_evaluators_and_gives_a_report(shop):
    @shop.app.add_evaluator
    @dataclass
    class Length(Evaluator):
        def evaluate(self, ctx):
            return 1 / (len(ctx.inputs) - 1)

    await shop.app.agents.save(shop.priced("greeter", "Hello."))
    cases = [Case(inputs="Hey"), Case(inputs="?")]
    dataset = Dataset(name="greetings", cases=cases, evaluators=[Contains("Hello"), MaxCost(1), Length()])

    result = await shop.app.eval("greeter", cases=dataset)

    assert [(case.outcome, case.checks["Length"].value) for case in result.cases] == [
        ("passed", 0.5),
        ("failed", False),
    ]
    assert "ZeroDivisionError" in result.cases[1].reason
    report = await shop.app.evals.report(result.id)
    assert ([case.output for case in report.cases], report.averages().scores) == (["Hello."] * 2, {"Length": 0.5})


@pytest.mark.parametrize(
    ("old", "new", "position", "words"),
    [
        ("inputs: A-17", "input: A-17", ":6:5", "Did you mean 'inputs'?"),
        ("inputs: A-17", "inputs: 17", ":6:5", "must be text"),
        ("tool: number", "tol: number", ":12:27", "Did you mean 'tool'?"),
        ("Contains: lost", "Contain: lost", ":14:9", "Did you mean 'Contains'?"),
        ("MaxCost: 0.5", "MaxCost: cheap", ":16:9", "MaxCost has invalid arguments"),
        ("MaxCost: 0.5", "MaxCost", ":16:9", "MaxCost has invalid arguments"),
        ("MaxCost: 0.5", "[1]", ":16:9", "Write an evaluator as"),
        ("MaxCost: 0.5", "MaxToolCalls: 3", ":16:9", "reads spans"),
        ("MaxCost: 0.5", "LLMJudge: Is it kind?", ":16:9", "would miss its cost"),
        ("        calls:", "        name: other\n        calls:", ":10:9", "never ran 'top'"),
        ("  - name: café", "  - {name: café, inputs: B}\n  - name: café", ":6:5", "An earlier case has this name"),
        ("    metadata:", "   metadata:", ":7:4", "Not valid YAML"),
    ],
)
async def test_an_invalid_file_is_refused_with_its_position(app, old, new, position, words):
    app.tool(name="pay")(lambda: "paid")
    await app.agents.save(AgentDefinition(name="top", model="openai:any"))
    Path("cases.yaml").write_text(BY_HAND.replace(old, new))
    with pytest.raises(CompilationError) as refusal:
        await app.evals.start("top", cases="cases.yaml", max_cost=1)
    [finding] = refusal.value.findings
    assert (finding.location, words in finding.message) == (f"cases.yaml{position}", True), finding


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"evaluators": [{"ToolsNotCalled": ["lookup"]}]}, "'look_up'"),
        ({"metadata": {"recordings": {}}}, "'recording'"),
    ],
)
async def test_a_typo_that_would_go_unnoticed_is_refused(app, fields, advice):
    app.tool(name="look_up")(lambda: None)
    await app.agents.save(agent("leaf"))
    with pytest.raises(RetinueError, match=f"Did you mean {advice}"):
        await app.evals.start("leaf", cases={"cases": [{"inputs": "A", **fields}]})


@pytest.mark.slow
async def test_the_kit_runs_a_file_on_a_database_of_its_own(retinue_kit):
    app = Retinue(database_url="postgresql:///never-used")
    app.tool(name="look_up")(lambda order: pytest.fail("The tool ran."))
    recorded = {"agent": "a", "tool": "look_up", "args": {"order": "A"}, "result": "lost"}
    cases = [{"inputs": order, "metadata": {"recording": {"calls": [recorded]}}} for order in "AB"]
    Path("cases.json").write_text(json.dumps({"cases": cases}))
    async with retinue_kit(app) as kit:
        await kit.apply(AgentDefinition(name="a", model="openai:any", tools=["look_up"]))
        kit.script("a", lambda prompt: call("look_up", order=prompt.input), "Sorry.")

        assert (await kit.eval("a", "cases.json", allow=1)).passed == 1
        with pytest.raises(AssertionError, match="Case 2 diverged"):
            await kit.eval("a", "cases.json")
