"""What the model reads about a tool call that gave no result."""

from retinue import ToolError
from retinue.testing import call
from retinue_activities.tools.context import NotStarted
from tests.support.scripts import heard, report
from tests.support.waiting import eventually


async def test_a_denied_retry_does_not_say_that_nothing_ran(world):
    starts = []
    world.app.authorize(lambda ctx, call: not starts)

    @world.app.tool(retries=1, timeout="1s")
    def pay():
        starts.append(1)
        world.release.wait()

    await world.tool_user("a", "pay")
    [text] = heard(run := await world.run("a"))
    assert ("outcome is unknown" in text, "denied" in text, starts) == (True, False, [1])
    assert "was denied" in (await world.events(run, "tool.failed"))[0].error


async def test_only_a_call_with_no_earlier_attempt_is_said_not_to_have_run(world):
    errors = {
        "down": [NotStarted("It is down.")],
        "down on retry": [TimeoutError(), NotStarted("It is down.")],
        "fails twice": [TimeoutError(), KeyError()],
    }

    @world.app.tool(retries=1)
    def pay(case: str):
        raise errors[case].pop(0)

    await world.agent("a", [call("pay", case=case) for case in errors], report, tools=["pay"])
    down, down_on_retry, failed_twice = heard(await world.run("a"))
    assert down == "The call to 'pay' did not run. It is down."
    assert ("outcome is unknown" in down_on_retry, "did not run" in down_on_retry) == (True, False)
    assert failed_twice == "The tool 'pay' failed. An earlier attempt at this call may have had its effect."
    assert not any(errors.values())


async def test_a_step_whose_tool_ran_is_not_retried_for_its_result(world):
    starts = []
    world.app.tool(name="dump", retries=2)(lambda: starts.append(1) or "x" * (4 * 2**20 + 1))
    await world.flow("f", {"name": "one", "tool": "dump", "retries": 2})
    assert ((await world.run("f")).steps[0].error.code, starts) == ("result_too_large", [1])


async def test_a_tool_whose_lazy_result_fails_or_takes_too_long_to_read_is_not_run_again(world):
    closed, starts = [], []

    def slow():
        try:
            while not world.release.wait(0.05):
                yield 1
        finally:
            closed.append(1)

    def refusing():
        raise ToolError("No page 2.")
        yield

    results = {
        "failing": (1 / n for n in [1, 0]),
        "slow": slow(),
        "stuck": (world.release.wait() for _ in range(1)),
        "refusing": refusing(),
    }

    @world.app.tool(retries=2, timeout="1s")
    def pay(case: str):
        starts.append(case)
        return results[case]

    await world.agent("a", [call("pay", case=case) for case in results], report, tools=["pay"])
    assert heard(await world.run("a")) == ["The tool 'pay' ran, but the result could not be read."] * 3 + ["No page 2."]
    assert sorted(starts) == sorted(results)
    await eventually(lambda: closed)
