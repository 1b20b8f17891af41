"""When a worker takes a task."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from temporalio.client import Client
from temporalio.worker import SlotPermit, Worker

from retinue import Retinue, RetinueError, RetinuePlugin
from retinue.testing import call
from retinue_activities import wire
from retinue_activities.capacity import intake as intake_module
from retinue_activities.capacity import tuner
from retinue_activities.capacity.intake import Intake
from tests.support.scripts import heard, report
from tests.support.waiting import eventually


async def _passes(gate):
    task = asyncio.create_task(gate())
    await asyncio.wait([task], timeout=0.1)
    return not task.cancel()


@pytest.fixture
def _no_exceptions(monkeypatch):
    """A worker that stays behind takes a task now and then, and a slow machine is behind. Both are turned off."""
    for name in ("_TASK_GAP_SECONDS", "_ROOT_GAP_SECONDS", "_LONGEST_ROOT_WAIT_SECONDS", "_LATE_SECONDS"):
        monkeypatch.setattr(intake_module, name, 3600)


@pytest.mark.usefixtures("_no_exceptions")
@pytest.mark.parametrize("backlog", ["transactions", "activities", "workflow tasks"])
async def test_a_worker_that_is_behind_only_continues_cached_workflows(backlog):
    queued = []
    intake = Intake(lambda: len(queued) if backlog == "transactions" else 0, lambda: True)
    gates = (intake.before_activity, intake.before_new_workflow, intake.before_cached_workflow)
    for gate in gates:
        await gate()

    queued.extend(SlotPermit() for _ in range(20))
    if backlog != "transactions":
        (intake.activities.not_begun if backlog == "activities" else intake.workflow_tasks.running).update(queued)
    assert [await _passes(gate) for gate in gates] == [False, False, True]

    queued.clear()  # This is also how the SDK forgets a permit.
    for gate in gates:
        await gate()


@pytest.mark.parametrize(("gate", "limit"), [("before_new_workflow", 16), ("before_cached_workflow", 24)])
async def test_each_workflow_task_too_many_lengthens_the_wait_for_the_next(monkeypatch, gate, limit):
    clock = SimpleNamespace(monotonic=lambda: seconds)
    for module in (intake_module, tuner):
        monkeypatch.setattr(module, "time", clock)
    intake, seconds = Intake(lambda: 0, lambda: True), 0
    poll, supplier = getattr(intake, gate), tuner.tuner_for(intake, 1, 1)._get_workflow_task_slot_supplier()

    def begin(count, workflow_type=wire.WORKFLOW_OF["agent"]):
        info = SimpleNamespace(workflow_type=workflow_type)
        tasks = [SimpleNamespace(permit=SlotPermit(), slot_info=info) for _ in range(count)]
        for task in tasks:
            supplier.mark_slot_used(task)
        return tasks

    tasks = begin(limit + 30) + begin(40, "UsersOwn")
    await poll()
    seconds = 2.9
    assert not await _passes(poll)
    seconds = 3.1
    await poll()

    for task in tasks[:20]:
        supplier.release_slot(task)
    seconds = 4.2
    await poll()

    seconds = 9.9
    await poll()
    seconds = 10.1  # The tasks that are left have outlasted their timeout, so they only wait.
    await poll()


@pytest.mark.usefixtures("_no_exceptions")
async def test_while_slots_are_scarce_a_new_root_delays_the_next_and_no_other_work():
    has_free_slots = False
    intake = Intake(lambda: 0, lambda: has_free_slots)
    intake.note_new_root()
    await intake.before_activity()
    assert not await _passes(intake.before_new_workflow)
    has_free_slots = True
    await intake.before_new_workflow()


async def test_a_worker_that_never_catches_up_still_finishes_runs(world, monkeypatch):
    monkeypatch.setattr(intake_module, "_DATABASE_BACKLOG", -1)
    await world.agent("callee", "answer")
    await world.caller("caller", "callee")
    runs = await asyncio.gather(*(world.run("caller") for _ in range(3)))
    assert [heard(run) for run in runs] == [["answer"]] * 3


async def test_the_plugin_keeps_the_limits_of_a_users_worker(make_world):
    world, running, most = await make_world(worker=False), [], []

    @world.app.tool
    async def work():
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.05)
        running.pop()

    await world.agent("wide", [call("work")] * 3, report, tools=["work"])
    client = await Client.connect(world.settings["temporal"], plugins=[RetinuePlugin(world.app)])
    limits = {"max_concurrent_activities": 1, "max_concurrent_workflow_tasks": 2}
    async with Worker(client, task_queue=world.settings["task_queue"], build_id="test", **limits):
        runs = [await world.run("wide") for _ in range(2)]
    assert ([heard(run) for run in runs], max(most)) == ([["null"] * 3] * 2, 1)


@pytest.mark.usefixtures("_no_exceptions")
@pytest.mark.parametrize(("workers", "options"), [(6, {}), (1, {"max_concurrent_activity_task_polls": 20})])
async def test_idle_polls_are_no_backlog_however_many_a_process_has(make_world, workers, options):
    world = await make_world(worker=False)
    client = await Client.connect(world.settings["temporal"], plugins=[RetinuePlugin(world.app)])
    async with AsyncExitStack() as stack:
        for number in range(workers):
            task_queue = f"{world.settings['task_queue']}-{number}"
            await stack.enter_async_context(Worker(client, task_queue=task_queue, build_id="test", **options))
        intake = world.app._engine.installation.capacity.intake
        await eventually(lambda: len(intake.activities.not_begun) >= 20)
        async with asyncio.timeout(30):
            await intake.before_activity()


@pytest.mark.parametrize("slots", ["many", "0", "1e3", "100001"])
async def test_a_bad_number_of_slots_is_refused_with_the_range(monkeypatch, tmp_path, slots):
    monkeypatch.setenv("RETINUE_WORKER_SLOTS", slots)
    with pytest.raises(RetinueError, match="from 10 to 100000"):
        async with Retinue(state_dir=tmp_path):
            pass
