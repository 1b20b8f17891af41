"""Worker processes that are killed."""

import asyncio
from pathlib import Path

import pytest

from retinue.testing import call
from tests.support.processes import Cli
from tests.support.provider import TOKENS
from tests.support.scripts import heard
from tests.support.waiting import eventually

APP = """
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from temporalio import workflow
from retinue import Retinue
from retinue_activities import wire
from retinue_activities.runtime import implementing

# Temporal notices a killed worker only through these timeouts, so the tests shorten them.
wire.HEARTBEAT_TIMEOUT = timedelta(seconds=5)
implementing.HEARTBEAT_INTERVAL = timedelta(milliseconds=500)
workflow.start_child_workflow = partial(workflow.start_child_workflow, task_timeout=timedelta(seconds=6))

app = Retinue()

def log(line):
    with Path("tools.log").open("a") as file:
        print(line, file=file)

@app.tool
def quick(label: str):
    log(label)
    return label

def endless(label: str):
    log(label)
    while Path("first-worker").exists():
        time.sleep(0.02)
    return "finished"

app.tool(name="once", timeout="5m")(endless)
app.tool(name="once_local", timeout="5m", local=True)(endless)
app.tool(name="again", timeout="5m", retries=1)(endless)
"""


@pytest.fixture
async def world(make_world, tmp_path):
    world = await make_world(worker=False)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "first-worker").touch()
    (tmp_path / "tools.log").touch()
    for name in ("quick", "once", "once_local", "again"):
        world.app.tool(name=name)(lambda label: None)
    return world


def started():
    return sorted(Path("tools.log").read_text().split())


@pytest.mark.slow
async def test_a_tree_whose_worker_is_killed_finishes_on_another_and_repeats_nothing_that_had_finished(world, mode):
    first_worker = Path("first-worker")

    async def in_flight(request):
        while first_worker.exists():
            await asyncio.sleep(0.02)
        return "thought"

    await world.agent("finished", call("quick", label="finished"), "early", tools=["quick"])
    await world.agent("thinking", call("quick", label="thinking"), in_flight, tools=["quick"])
    for tool in ("once", "once_local", "again"):
        await world.tool_user(tool, tool, label=tool)
    await world.caller("middle", "thinking", "once", "once_local", "again", mode=mode)
    await world.caller("top", "finished", "middle", mode=mode)

    cli = Cli(world.folder, world.environment | {"RETINUE_APP": "app.py"})
    async with cli.serving("worker") as worker:
        handle = await world.start("top")
        await eventually(lambda: len(started()) == 5 and len(world.provider.requests_to("thinking")) == 2)
        callers_turns = {"tool": 1, "background": 2}[mode]
        await world.tree_when(
            handle,
            lambda run: (
                run.children[0].status == "completed"
                and run.usage.total_tokens == run.children[1].usage.total_tokens == callers_turns * TOKENS
            ),
        )
        worker.kill()
        await worker.wait()
    first_worker.unlink()
    async with cli.serving("worker"):
        run = await handle.result()

    tree = {found.name: found for found in run.walk()}
    assert {found.status for found in tree.values()} == {"completed"}
    assert (heard(run)[0], tree["thinking"].output, heard(tree["again"])) == ("early", "thought", ["finished"])
    for tool in ("once", "once_local"):
        assert heard(tree[tool]) == [
            f"The tool '{tool}' was interrupted. Its outcome is unknown: it may have had its effect."
        ]
    assert started() == ["again", "again", "finished", "once", "once_local", "thinking"]

    asked = [(request.model, request.turn) for request in world.provider.requests]
    assert {turn for turn in asked if asked.count(turn) > 1} == {("thinking", 2)}
    assert run.tree_usage.total_tokens == TOKENS * len(set(asked))
    assert sorted(await world.kinds(tree["middle"], "child.")) == ["child.completed"] * 4 + ["child.started"] * 4


@pytest.mark.slow
async def test_a_flow_whose_worker_is_killed_inside_parallel_finishes_on_another(world):
    await world.tool_user("again", "again", label="in-agent")
    branches = [
        {"name": "done", "tool": "quick", "args": {"label": "done"}},
        {"name": "tool", "tool": "once", "args": {"label": "step"}, "retries": 1},
        {"name": "agent", "agent": "again"},
    ]
    await world.flow("f", {"name": "all", "parallel": branches})

    cli = Cli(world.folder, world.environment | {"RETINUE_APP": "app.py"})
    async with cli.serving("worker"):
        handle = await world.start("f")
        await eventually(lambda: len(started()) == 3)
        await eventually(lambda: world.events(handle, "step.completed"))
    Path("first-worker").unlink()
    async with cli.serving("worker"):
        run = await handle.result()

    assert run.output == {"done": "done", "tool": "finished", "agent": '["finished"]'}
    assert started() == ["done", "in-agent", "in-agent", "step", "step"]
