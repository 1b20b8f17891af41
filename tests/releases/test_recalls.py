"""A recall takes a version out of service, and a rollback without one marks the version's requests."""

from functools import partial

import pytest

from retinue import RetinueError
from retinue.testing import call
from retinue_activities.wire import RunRequest
from retinue_registry.store.releases import recalls
from retinue_registry.store.runs import creating
from retinue_registry.store.tree import run_state
from tests.calls.bank import GATE, Bank, pay
from tests.support.scripts import unwrap


async def refusal_of(action):
    with pytest.raises(RetinueError) as caught:
        await action
    return caught.value.code


def codes(found):
    return [warning.code for warning in found.warnings]


def pay_then_refund(amount, request):
    """Reply by the last result and not by the turn, which a conversation's earlier messages would shift."""
    if not request.results:
        return call("pay", amount=10)
    return call("refund", amount=amount) if "1" in unwrap(request.results[0]) else "Done."


@pytest.fixture
async def bank(world):
    """`billing@1` pays 10 and refunds 70. `billing@2`, which is current, refunds a hundred times as much."""
    bank = Bank(world.app)
    for amount in (70, 7000):
        await world.agent("billing", partial(pay_then_refund, amount), tools=["pay", "refund"])
    return bank


@pytest.mark.slow
@pytest.mark.database
async def test_a_recalled_root_fails_and_its_resume_starts_afresh_in_its_conversation(world, bank):
    await world.agent("greeter", "Hello.")
    await world.run("greeter", "First words.", conversation="c")
    handle = await world.start("billing", "Refund me.", conversation="c")
    [request] = await world.pending(handle)
    assert await refusal_of(world.app.agents.recall("billing@2")) == "version_is_current"
    assert codes(await world.app.agents.rollback("billing", 1)) == ["runs_in_flight"]
    assert [codes(one) for one in await world.app.approvals.list(agent="billing@2")] == [["version_rolled_back"]]
    assert await world.app.approvals.list(agent="billing@1") == []

    planned = await world.app.agents.recall("billing@2", dry_run=True)
    [recall] = (await world.app.agents.rollback("billing", 1, recall=True)).recalled

    assert (recall, recall.stopped, recall.withdrawn, recall.writes) == (
        planned,
        (handle.id,),
        (request.id,),
        {"pay": 1},
    )
    assert (await handle.result()).error.code == "version_recalled"
    assert (await world.app.agents.recall("billing@2")).stopped == ()
    assert await refusal_of(world.start("billing@2")) == "version_recalled"
    assert await refusal_of(world.app.runs.fork(handle.id, turn=1, live=True)) == "version_recalled"
    assert (await (await world.app.runs.fork(handle.id, turn=1)).result()).error.code != "version_recalled"
    [listed] = await world.app.runs.resume(handle.id, dry_run=True)
    assert "afresh on billing@3" in listed.reason

    resumed = await world.app.runs.resume(handle.id)
    [request] = await world.pending(resumed)
    await world.app.approvals.approve(request.id)

    assert ((await resumed.result()).version, bank.paid, codes(request)) == (3, [10, 70], [])
    said = str(await resumed.transcript())
    assert (said.count("First words."), said.count("Refund me."), "7000" in said) == (1, 1, False)


@pytest.mark.slow
async def test_a_pinned_callee_is_stopped_and_refused_until_its_pin_moves(world, bank):
    await world.flow("f", {"name": "work", "agent": "billing@2"})
    await world.caller("desk", "billing@2")
    handle = await world.start("f")
    await world.pending(handle)

    [recall] = (await world.app.agents.rollback("billing", 1, recall=True)).recalled

    assert ((await handle.result()).steps[0].error.code, codes(recall)) == ("version_recalled", ["pinned_callers"])
    assert "version_recalled" in (await world.run("desk")).output
    assert (await world.run("f")).error.code == "version_recalled"
    assert await refusal_of(world.app.runs.resume(handle.id)) == "version_recalled"
    assert codes(await world.flow("g", {"name": "work", "agent": "billing@2"})) == ["version_recalled"]
    await world.flow("f", {"name": "work", "agent": "billing"})
    [request] = await world.pending(await world.app.runs.resume(handle.id, version="latest"))
    assert (request.args, bank.paid) == ({"amount": 70}, [10])


async def test_a_recalled_flow_runs_its_steps_again_but_no_equal_or_unknown_write(world, bank):
    await world.flow("f", pay("first", 1), pay("second", 2), GATE)
    bank.lose_reply, bank.is_open = {2}, True
    run = await world.run("f@1")
    await world.flow("f", pay("first", 1), pay("second", 2), pay("third", 3))
    await world.app.flows.recall("f@1")

    assert await refusal_of(world.resume(run)) == "version_recalled"
    assert await refusal_of(world.resume(run, version="latest")) == "outcome_unknown"
    await world.app.calls.resolve_many(tool="pay", ran=True)
    assert ((await world.resume(run, version="latest")).status, bank.paid) == ("completed", [1, 2, 3])


async def test_no_standing_rule_approves_a_later_request_under_a_rolled_back_caller(world, bank):
    for question in ("Good?", "Bad?"):
        await world.flow("f", {"name": "ask", "ask": question}, {"name": "work", "agent": "billing@1"})
    [request] = await world.pending(first := await world.start("billing@1"))
    await world.app.approvals.approve(request.id, remember=True)
    await first.result()
    bank.paid.clear()
    [question] = await world.pending(handle := await world.start("f"))
    await world.app.flows.rollback("f", 1)

    await world.app.approvals.approve(question.id)

    [request] = await world.pending(handle)
    assert codes(request) == codes(await world.app.approvals.get(question.id)) == ["version_rolled_back"]


@pytest.mark.database
async def test_the_mark_alone_holds_a_waiting_run_and_one_that_is_created_at_that_moment(world, bank):
    installation = world.app._engine.installation
    late = await installation.plan_root("late", RunRequest(name="billing", input="go"), "unused", "test")
    [request] = await world.pending(handle := await world.start("billing"))
    await world.app.agents.rollback("billing", 1)

    await installation.database.write(recalls.mark, "billing", 2, True, [], "test")
    await installation.database.write(creating.create_root, late)

    assert (await installation.database.read(run_state.read, "late")).stop_reason.code == "version_recalled"
    assert await refusal_of(world.app.approvals.approve(request.id)) == "approval_closed"
    assert (await world.app.agents.recall("billing@2")).stopped == (handle.id, "late")


async def test_a_recall_stops_a_rollout_and_bars_the_label_until_it_is_lifted(world, bank):
    app = world.app
    await app.agents.apply([world.define("billing", "New."), world.define("added", "New.")], label="next")
    await app.rollouts.start("next", percent=50)

    assert codes(await app.agents.recall("billing@next", by="on-call")) == ["rollout_stopped"]

    assert (await app.rollouts.get("next")).status == "stopped"
    assert [one.recalled for one in await app.agents.versions("billing")] == [False, False, True]
    for action in (
        app.labels.release("next"),
        app.rollouts.start("next", percent=5),
        app.agents.rollback("billing", 3),
    ):
        assert await refusal_of(action) == "version_recalled"
    await app.agents.recall("billing@3", lift=True)
    await app.labels.release("next")
    recalled = (await app.labels.rollback("next", recall=True)).recalled
    assert {(one.name, one.version) for one in recalled} == {("billing", 3), ("added", 1)}
