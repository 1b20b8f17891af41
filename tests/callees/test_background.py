import asyncio
import json

import pytest

from retinue.testing import call
from retinue_workflows import supervisor
from tests.support.provider import TOKENS, hang
from tests.support.scripts import heard, held, report, start, task, unwrap
from tests.support.waiting import eventually


def wait(*task_ids):
    return task("wait_for_first_completion", task_ids=task_ids)


def results(world, turn):
    return list(map(unwrap, world.provider.requests_to("caller")[-1].results_of_turn(turn)))


async def test_the_instructions_list_each_callee_and_the_model_gets_six_tools(direct):
    await direct.agent("callee", "done", description="Finds facts.")
    await direct.agent("caller", "no need", instructions="Be brief.", callable_agents=["callee"])
    await (await direct.open("caller")).answer()
    [request] = direct.provider.requests
    assert request.instructions.startswith("Be brief.\n\n")
    assert "- callee: Finds facts." in request.instructions
    offered = {
        tool["function"]["name"]: list(tool["function"]["parameters"]["properties"]) for tool in request.body["tools"]
    }
    assert offered == {
        "background_agents_start_task": ["agent_name", "input", "description"],
        "background_agents_wait_for_first_completion": ["task_ids"],
        "background_agents_get_task_results": ["task_id"],
        "background_agents_get_all_tasks": [],
        "background_agents_continue_task": ["task_id", "text"],
        "background_agents_clear_completed_task": ["task_id"],
    }


async def test_an_agent_with_no_callees_gets_no_task_tools_or_extra_instructions(direct):
    await direct.agent("alone", "done", instructions="Be brief.")
    await (await direct.open("alone")).answer()
    assert (direct.provider.requests[0].instructions, direct.provider.requests[0].tools) == ("Be brief.", {})


async def test_tasks_count_from_1_and_can_be_awaited_read_listed_and_cleared(world):
    await world.agent("slow", hang)
    await world.agent("quick", "the answer")
    await world.agent(
        "caller",
        [start("slow", "one"), start("quick", "two")],
        wait(1, 2),
        [task("get_task_results", task_id=1), task("get_task_results", task_id=2), task("get_all_tasks")],
        [task("clear_completed_task", task_id=2), task("get_all_tasks"), start("quick")],
        "done",
        callable_agents=["slow", "quick"],
    )
    await world.run("caller")
    assert [json.loads(result)["task_id"] for result in results(world, 1)] == [1, 2]
    assert json.loads(results(world, 2)[0]) == {"task_id": 2, "status": "completed"}
    running, answer, listing = results(world, 3)
    assert (running, answer) == ("Task 1 is still running.", "the answer")
    assert json.loads(listing) == [
        {"task_id": 1, "status": "running", "agent": "slow", "description": "about one"},
        {"task_id": 2, "status": "completed", "agent": "quick", "description": "about two"},
    ]
    _, listing, started = results(world, 4)
    assert ([found["task_id"] for found in json.loads(listing)], json.loads(started)["task_id"]) == ([1], 3)


async def test_more_starts_than_one_activity_admits_keep_their_order_and_a_later_call_sees_them(world, monkeypatch):
    monkeypatch.setattr(supervisor, "_LARGEST_BATCH", 2)
    await world.agent("callee", "done")
    starts = [start("callee", str(number)) for number in range(5)]
    await world.agent("caller", [*starts, task("get_all_tasks")], report, callable_agents=["callee"])
    *started, listing = heard(await world.run("caller", budget={"max_runs": 3}))
    assert [json.loads(text)["task_id"] for text in started[:3]] == [1, 2, 3]
    assert ["max_runs is 3" in text for text in started[3:]] == [True, True]
    assert [found["description"] for found in json.loads(listing)] == [f"about {number}" for number in range(3)]


async def test_a_wait_for_tasks_that_have_all_ended_gives_the_first_to_end(world):
    await world.agent("callee", "done")
    steps = [[start("callee"), wait(1)], [start("callee"), wait(2)], wait(2, 1), report]
    await world.agent("caller", *steps, callable_agents=["callee"])
    assert json.loads(heard(await world.run("caller"))[0])["task_id"] == 1


async def test_continue_task_is_a_new_run_that_continues_the_conversation(world):
    await world.agent("callee", "first answer", "second answer")
    await world.agent(
        "caller",
        [start("callee", "first question"), wait(1)],
        [task("continue_task", task_id=1, text="second question"), wait(1)],
        task("get_task_results", task_id=1),
        report,
        callable_agents=["callee"],
    )
    run = await world.run("caller")
    assert heard(run) == ["second answer"]
    assert [child.output for child in run.children] == ["first answer", "second answer"]
    sent = [message["content"] for message in world.provider.requests_to("callee")[-1].body["messages"]]
    assert sent == ["first question", "first answer", "second question"]


@pytest.mark.slow
async def test_a_task_stopped_in_mid_tool_continues_with_new_deadlines_and_no_unanswered_call(world):
    @world.app.tool
    async def slow():
        await asyncio.Event().wait()

    await world.agent("callee", call("slow"), report, tools=["slow"])
    await world.agent(
        "caller",
        [start("callee"), wait(1)],
        [task("continue_task", task_id=1, text="and now?"), wait(1)],
        "done",
        callable_agents=["callee"],
        sub_agents={"child_deadline": "3s"},
    )
    stopped, continued = (await world.run("caller")).children
    assert stopped.status == "cancelled"
    assert heard(continued) == ["The run ended before this call did. Its outcome is unknown."]


async def test_a_models_mistakes_with_tasks_go_back_to_it_as_text(world):
    await world.agent("slow", hang)
    await world.agent("unlisted", "done")
    mistakes = {
        "You cannot call 'unlisted'. Your agents are: 'slow'.": start("unlisted"),
        "it is blank": start("slow", " "),
        "There is no task 9.": task("get_task_results", task_id=9),
        "There is no task 8.": wait(1, 8),
        "Give from 1": wait(),
        "Task 1 is still running. Wait": task("continue_task", task_id=1, text="more"),
        "Task 1 is still running.": task("clear_completed_task", task_id=1),
    }
    await world.agent("caller", start("slow"), list(mistakes.values()), report, callable_agents=["slow"])
    run = await world.run("caller")
    for expected, text in zip(mistakes, heard(run), strict=True):
        assert expected in text
    assert len(run.children) == 1


async def test_open_tasks_outlive_a_completed_caller_and_count_toward_the_tree(world):
    gate = asyncio.Event()
    await world.agent("callee", held(gate, "late answer"))
    await world.agent("caller", start("callee"), "done", callable_agents=["callee"])
    run = await world.run("caller")
    assert (await world.closed_as(run), run.children[0].status) == ("COMPLETED", "running")
    gate.set()
    run = await world.settled(run)
    assert (run.children[0].output, run.tree_usage.total_tokens) == ("late answer", 3 * TOKENS)


async def test_a_task_that_outlives_its_caller_is_still_stopped_at_its_deadline(world, activity_clock):
    await world.agent("callee", hang)
    limits = {"child_deadline": "10m", "wait_timeout": "1h"}
    await world.agent("caller", start("callee"), "done", callable_agents=["callee"], sub_agents=limits)
    run = await world.run("caller")
    await eventually(lambda: world.provider.requests_to("callee"))
    activity_clock.advance(minutes=10)
    [child] = (await world.settled(run)).children
    assert (child.status, child.error.code) == ("cancelled", "child_deadline_exceeded")


@pytest.mark.sweeper
@pytest.mark.slow
async def test_a_task_that_outlives_its_caller_is_still_cut_off(world):
    @world.app.tool
    def stuck():
        world.release.wait()

    await world.tool_user("callee", "stuck")
    limits = {"child_deadline": "3s", "wait_timeout": "4s"}
    await world.agent("caller", start("callee"), "done", callable_agents=["callee"], sub_agents=limits)
    assert (await world.settled(await world.run("caller"))).children[0].status == "timed_out"


async def test_the_deadline_of_a_completed_caller_no_longer_binds_its_tasks(world, activity_clock):
    gate = asyncio.Event()

    async def answer_once_the_leaf_has_asked(request):
        await eventually(lambda: world.provider.requests_to("leaf"))
        return "done"

    await world.agent("leaf", held(gate, "late answer"))
    limits = {"child_deadline": "1h", "wait_timeout": "2h"}
    steps = [start("leaf"), answer_once_the_leaf_has_asked]
    await world.agent("middle", *steps, callable_agents=["leaf"], sub_agents=limits)
    await world.caller("top", "middle", child_deadline="10m", wait_timeout="20m")
    run = await world.run("top")
    activity_clock.advance(minutes=11)
    await asyncio.sleep(0.1)  # This gives the leaf's activity time to notice its caller's old deadline.
    gate.set()
    assert (await world.settled(run)).children[0].children[0].output == "late answer"
