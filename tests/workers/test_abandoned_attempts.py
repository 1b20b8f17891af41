"""A stalled worker recovers, and continues an attempt that Temporal has already replaced.

The old attempt can still write to the database, but the workflow never receives its reply. No signal follows such a
write either, so the tests in which the workflow must learn of the write need the sweeper.
"""

import asyncio
import contextvars
from contextlib import suppress

import pytest
from temporalio.exceptions import ApplicationError

from retinue_activities import wire
from retinue_activities.flows.activities import FlowActivities
from retinue_activities.runs import activities as lifecycle
from retinue_activities.tool_calls.activities import ToolActivities
from retinue_activities.tool_calls.screening import Screening
from retinue_registry.records.approvals import Actor, Decision
from retinue_registry.records.events import NewEvent
from retinue_registry.records.runs import ALREADY_ENDED
from retinue_registry.store.approvals import approvals
from retinue_registry.store.runs import tool_calls
from retinue_registry.store.sql.tables import ApprovalRow, RunRow
from retinue_registry.store.tree import run_state, sent_events
from tests.support.scripts import heard, held, start
from tests.support.steps import each, wait_for
from tests.support.waiting import eventually

PAID = wait_for("paid", "paid")


@pytest.fixture
def repeat_first_advance(monkeypatch):
    """Repeats the first advance of the first flow, in the given transaction."""
    advance, advances = FlowActivities._advance, []

    def remembered(self, session, request):
        advances.append((contextvars.copy_context(), self, request))
        return advance(self, session, request)

    def repeat(session):
        context, activities, request = advances[0]
        context.run(advance, activities, session, request)

    monkeypatch.setattr(FlowActivities, "_advance", remembered)
    return repeat


@pytest.fixture
def repeat_first_call(monkeypatch):
    """Repeats the first attempt of the first tool call."""
    screen, attempts = Screening.run, []

    async def remembered(self):
        attempts.append((contextvars.copy_context(), self._installation, self._call))
        return await screen(self)

    async def repeat():
        context, installation, call = attempts[0]
        with suppress(ApplicationError):
            await asyncio.create_task(ToolActivities(installation).call_tool(wire.plain(call)), context=context)

    monkeypatch.setattr(Screening, "run", remembered)
    return repeat


@pytest.fixture
def repeat_first_task(monkeypatch, world):
    """Does what the first workflow task of the first run does when it finds that the run is no longer its own."""
    open_run, contexts = lifecycle._open, []

    def remembered(*args):
        contexts.append(contextvars.copy_context())
        return open_run(*args)

    async def stop_and_close():
        activities = lifecycle.LifecycleActivities(world.app._engine.installation, None)
        await activities.close_run(await activities.stop_run(wire.plain(ALREADY_ENDED)))

    monkeypatch.setattr(lifecycle, "_open", remembered)
    return lambda: asyncio.create_task(stop_and_close(), context=contexts[0])


async def start_payer(world, paid):
    @world.app.tool(approval=True)
    def pay(amount: int):
        paid.append(amount)
        return f"paid {amount}"

    await world.tool_user("payer", "pay", amount=300)
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    row = await world.app._engine.database.read(lambda session: session.get_one(ApprovalRow, approval.id))
    return handle, approval.id, row.call_key


@pytest.mark.sweeper
async def test_a_run_continues_when_the_attempt_has_acted_on_its_decision(world):
    handle, approval_id, key = await start_payer(world, paid := [])

    def decide_and_finish(session):
        approvals.decide(session, approval_id, Decision(approved=True), Actor(name="dana"))
        tool_calls.finish(session, handle.id, key, "pay", tool_calls.ToolOutcome("paid late"), asked=True)

    await world.app._engine.database.write(decide_and_finish)
    assert (heard(await handle.result()), paid) == (["paid late"], [])


@pytest.mark.database
async def test_an_edit_holds_when_two_attempts_supersede_its_approval(world):
    handle, approval_id, key = await start_payer(world, paid := [])
    again = approvals.Request(key, None, "pay", {"amount": 5}, None, None, None, None, False, False)

    def decide_and_supersede(session):
        approvals.decide(session, approval_id, Decision(approved=True, args=again.args), Actor(name="dana"))
        for _attempt in range(2):
            approvals.supersede(session, handle.id, key, approval_id)
            state = run_state.lock(session, handle.id)
            second = approvals.request(session, state, approvals.draft(state, again))
        return second.id

    await world.app.approvals.approve(await world.app._engine.database.write(decide_and_supersede))
    await handle.result()
    assert paid == [5]


@pytest.mark.parametrize(("retries", "late_rule"), [(0, False), (1, True)], ids=["refuses", "asks"])
async def test_an_old_attempt_neither_refuses_nor_asks_about_a_call_whose_body_runs(
    world, repeat_first_call, retries, late_rule
):
    started, may_end = asyncio.Event(), asyncio.Event()

    @world.app.tool(retries=retries, approval=lambda context, args: late_rule and started.is_set())
    async def pay():
        started.set()
        await may_end.wait()
        return "paid"

    await world.tool_user("payer", "pay")
    handle = await world.start("payer")
    await started.wait()
    await repeat_first_call()
    may_end.set()
    assert (heard(await handle.result()), list(await world.app.approvals.list())) == (["paid"], [])


@pytest.mark.sweeper
@pytest.mark.parametrize("sent", ["before the advance", "during the advance"])
async def test_a_flow_continues_when_the_advance_takes_an_event_that_sent_no_signal(
    world, monkeypatch, repeat_first_advance, sent
):
    def send_and_take(session):
        sent_events.send(session, NewEvent(key="paid"), "1")
        repeat_first_advance(session)

    if sent == "during the advance":
        monkeypatch.setattr(sent_events, "unflag", lambda session, run: [])
    await world.flow("f", PAID)
    handle = await world.start("f")
    await eventually(world.app.events.waits)
    await world.app._engine.database.write(send_and_take)
    assert (await handle.result()).output == 1


@pytest.mark.sweeper
async def test_a_flow_that_waits_for_its_sub_flow_is_idle_again_after_the_advance(world, repeat_first_advance):
    await world.flow("sub", PAID)
    await world.flow("f", {"name": "call", "flow": "sub"})
    handle, database = await world.start("f"), world.app._engine.database

    def is_only_waiting(session):
        run = session.get_one(RunRow, handle.id)
        return run.is_idle and not run.wake_requested_at

    def repeat(session):
        repeat_first_advance(session)
        return session.get_one(RunRow, handle.id)

    await eventually(lambda: database.read(is_only_waiting))
    assert (await database.write(repeat)).wake_requested_at
    await eventually(lambda: database.read(is_only_waiting))


async def test_the_workflow_task_leaves_the_background_tasks_of_a_completed_run_alone(world, repeat_first_task):
    await world.agent("callee", held(gate := asyncio.Event(), "late answer"))
    await world.agent("caller", start("callee"), "done", callable_agents=["callee"])
    run = await world.run("caller")
    await repeat_first_task()
    gate.set()
    assert (await world.settled(run)).children[0].output == "late answer"


@pytest.mark.slow
async def test_the_workflow_task_leaves_a_run_alone_that_has_continued_as_new(world, repeat_first_task):
    world.app.tool(name="nothing")(lambda: None)
    await world.flow("f", each("items", list(range(60)), {"name": "idle", "tool": "nothing"}), PAID)
    handle = await world.start("f")
    await eventually(world.app.events.waits)
    assert len(await world.histories(handle)) > 1
    await repeat_first_task()
    await world.app.events.send("paid", 1)
    assert (await handle.result()).output == 1
