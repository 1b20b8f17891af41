import pytest

from retinue import AgentGraphOptions, Budget, Retinue
from retinue.testing import call
from tests.runs.direct import DirectRun, stopped_by
from tests.support.provider import INPUT_TOKENS, OUTPUT_TOKENS, TOKENS, fail
from tests.support.scripts import delegation, heard

PRICED = "gpt-4o"
PRICE = (INPUT_TOKENS * 2.5 + OUTPUT_TOKENS * 10) / 1e6  # OpenAI's list price, in dollars per million tokens


@pytest.fixture
def ticks(direct):
    ticks = []

    @direct.app.tool
    async def tick():
        ticks.append(1)

    return ticks


async def use_tool_forever(run):
    results = []
    while True:
        results = [await run.use_tool(*results)]


async def test_a_call_that_would_pass_the_default_depth_of_3_is_refused(direct, mode):
    await direct.agent("depth4", "too deep")
    for depth in (3, 2, 1, 0):
        await direct.caller(f"depth{depth}", f"depth{depth + 1}", mode=mode)
    root = deepest = await direct.open("depth0")
    for _ in range(3):
        [deepest] = await deepest.delegate()
    [refusal] = await deepest.delegate()
    assert "'depth4' was refused. The call would be at depth 4, and max_depth is 3." in refusal
    assert [(run.depth, run.status) for run in (await root.show()).walk()] == [(depth, "running") for depth in range(4)]
    assert await direct.kinds(deepest, "child.") == ["child.refused"]


async def test_a_max_depth_of_0_forbids_all_calls_and_the_refused_caller_completes(world, mode):
    await world.agent("callee", "done")
    await world.caller("caller", "callee", mode=mode)
    run = await world.run("caller", budget={"max_depth": 0})
    assert ("max_depth is 0" in heard(run)[0], run.children) == (True, ())


@pytest.mark.slow
async def test_max_runs_is_exact_so_200_concurrent_calls_against_10_start_10(world, mode):
    await world.agent("callee", "done")
    await world.caller("caller", "callee", mode=mode, times=200, budget={"max_runs": 10})
    run = await world.run("caller")
    answers = heard(run)
    assert (len(run.children), answers[:10]) == (10, ["done"] * 10)
    assert sum("has started 10 runs, and max_runs is 10" in answer for answer in answers) == 190
    assert len(await world.events(run, "child.refused")) == 190


@pytest.mark.database
@pytest.mark.slow
async def test_max_runs_is_one_count_for_the_whole_tree_across_workers(world, mode):
    await world.agent("leaf", "done")
    await world.caller("middle", "leaf", mode=mode, times=3)
    await world.caller("top", "middle", mode=mode, times=3, budget={"max_runs": 6})
    other = Retinue(**world.settings)
    async with other, other.worker():
        assert len([*(await world.run("top")).walk()]) == 1 + 6


@pytest.mark.parametrize(
    ("definition", "options", "started"),
    [
        ({}, {}, 1),
        ({"max_runs": 2}, {"max_depth": 1}, 2),
        ({"max_runs": 2}, {"max_runs": 3}, 3),
        ({"max_runs": None}, {}, 4),
        ({"max_runs": 2}, {"max_runs": None}, 4),
    ],
)
async def test_the_runs_options_win_over_the_definition_which_wins_over_the_installation(
    make_direct, mode, definition, options, started
):
    direct = make_direct(graph=AgentGraphOptions(max_runs=1))
    await direct.agent("callee", "done")
    await direct.caller("caller", "callee", mode=mode, times=4, budget=definition)
    caller = await direct.open("caller", budget=Budget(**options))
    assert sum(isinstance(reply, DirectRun) for reply in await caller.delegate()) == started


async def test_a_callees_own_budget_does_not_count(direct, mode):
    await direct.agent("callee", "done", budget={"max_tokens": 0})
    await direct.caller("caller", "callee", mode=mode)
    [callee] = await (await direct.open("caller")).delegate()
    assert await callee.answer() == "done"


async def test_the_budget_is_checked_before_a_model_call(direct):
    await direct.agent("a", "done")
    error = await stopped_by((await direct.open("a", budget={"max_tokens": 0})).turn())
    assert (error.code, direct.provider.requests) == ("run_budget_exceeded", [])


@pytest.mark.parametrize(("limit", "tool_calls"), [(2 * TOKENS, 1), (2 * TOKENS + 1, 2)])
async def test_a_limit_is_spent_at_used_equal_to_limit_and_is_checked_before_a_tool_call(
    direct, ticks, limit, tool_calls
):
    await direct.agent("a", call("tick"), tools=["tick"])
    error = await stopped_by(use_tool_forever(await direct.open("a", budget={"max_tokens": limit})))
    assert (error.code, len(ticks)) == ("run_budget_exceeded", tool_calls)
    assert f"has used {(tool_calls + 1) * TOKENS} tokens, and max_tokens is {limit}" in error.message


async def test_the_budget_is_checked_before_a_child_starts(world, mode):
    await world.agent("callee", "done")
    await world.caller("caller", "callee", mode=mode)
    run = await world.run("caller", budget={"max_tokens": TOKENS})
    assert (run.status, run.error.code, run.children) == ("failed", "run_budget_exceeded", ())
    assert await world.closed_as(run) == "FAILED"


@pytest.mark.database
async def test_a_callee_spends_the_roots_tokens(direct, mode, ticks):
    await direct.agent("callee", call("tick"), tools=["tick"])
    await direct.caller("caller", "callee", mode=mode)
    caller = await direct.open("caller", budget={"max_tokens": 3 * TOKENS})
    [callee] = await caller.delegate()
    errors = [await stopped_by(use_tool_forever(callee)), await stopped_by(caller.turn(await caller.result_of(callee)))]
    assert [error.code for error in errors] == ["run_budget_exceeded"] * 2
    assert (await caller.show()).tree_usage.total_tokens == TOKENS * len(direct.provider.requests) == 3 * TOKENS


@pytest.mark.database
async def test_max_cost_counts_dollars_across_the_tree(direct, mode, ticks):
    await direct.agent("callee", call("tick"), tools=["tick"], model=PRICED)
    steps = delegation(mode, ["callee"])
    await direct.agent(
        "caller", *steps, model=f"{PRICED}-mini", callable_agents=["callee"], sub_agents={"call_mode": mode}
    )
    caller = await direct.open("caller", budget={"max_cost": 3 * PRICE})
    [callee] = await caller.delegate()
    await stopped_by(use_tool_forever(callee))
    error = await stopped_by(caller.turn(await caller.result_of(callee)))
    assert (error.code, "max_cost is $0.001425" in error.message) == ("run_budget_exceeded", True)
    run = await caller.show()
    assert run.children[0].usage.cost == pytest.approx(3 * PRICE)
    assert run.tree_usage.cost == pytest.approx(3 * PRICE + run.usage.cost)


async def test_with_max_cost_a_model_with_no_known_price_is_an_error_and_never_free(direct):
    await direct.agent("a", "done")
    error = await stopped_by((await direct.open("a", budget={"max_cost": 5})).turn())
    assert (error.code, direct.provider.requests) == ("model_price_unknown", [])
    unlimited = await direct.open("a")
    await unlimited.answer()
    assert (await unlimited.show()).usage.cost is None


async def test_max_duration_fails_the_tree_at_its_next_step(direct, mode, clock):
    await direct.agent("callee", "done")
    await direct.caller("caller", "callee", mode=mode)
    caller = await direct.open("caller", budget={"max_duration": "1h"})
    [callee] = await caller.delegate()
    answer = await callee.answer()
    clock.advance(hours=1)
    error = await stopped_by(caller.turn(answer))
    assert (error.code, "max_duration is 1h" in error.message) == ("run_budget_exceeded", True)


async def test_the_responses_of_a_run_that_failed_are_charged_and_refused_requests_are_not(direct, mode, ticks):
    await direct.agent("callee", call("tick"), call("tick"), fail(400), tools=["tick"])
    await direct.caller("caller", "callee", mode=mode)
    caller = await direct.open("caller")
    [callee] = await caller.delegate()
    await stopped_by(use_tool_forever(callee))
    run = await caller.show()
    assert (run.children[0].status, run.children[0].usage.total_tokens) == ("failed", 2 * TOKENS)
    assert run.tree_usage.total_tokens == TOKENS * (len(direct.provider.requests) - 1)
