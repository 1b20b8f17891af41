import asyncio
import math
from datetime import timedelta

import pytest

from retinue import Actor, Retinue, RetinueError
from retinue.testing import Call, call
from retinue_registry.common.system import now
from tests.support.provider import TOKENS
from tests.support.refusals import refused
from tests.support.scripts import heard, report
from tests.support.waiting import eventually


@pytest.mark.slow
@pytest.mark.parametrize("local", [False, True])
async def test_a_run_waits_in_the_inbox_and_goes_on_when_approved(world, payer, local):
    paid = await payer(local=local)
    handle = await world.start("payer", user="u1")

    assert (await handle.result(until="paused")).status == "awaiting_approval"
    [approval] = await world.app.approvals.list()
    assert (approval.run_id, approval.reference, approval.tool, approval.args, approval.user, paid) == (
        *(handle.id, "payer@1", "pay", {"amount": 300}, "u1", []),
    )
    assert abs(approval.expires_at - approval.created_at - timedelta(days=7)) < timedelta(seconds=1)

    await world.app.approvals.approve(approval.id, by="dana")

    assert (heard(await handle.result(until="paused")), paid) == (["paid 300"], [300])
    assert await world.app.approvals.list() == []
    assert [(entry.action, entry.actor) for entry in await world.app.approvals.audit()] == [
        *(("approval.approved", "dana"), ("approval.requested", "payer@1"))
    ]


async def test_a_parked_run_has_no_activity_and_no_timer_but_its_expiry(world, payer):
    await payer(expires=None)
    handle = await world.start("payer")
    [approval] = await world.pending(handle)

    async def parked():
        description = (await (await world.workflow(handle)).describe()).raw_description
        return not description.pending_activities and not description.HasField("pending_workflow_task")

    await eventually(parked)
    [history] = await world.histories(handle)
    assert approval.expires_at is None
    assert not any(event.HasField("timer_started_event_attributes") for event in history.events)


@pytest.mark.slow
async def test_the_model_reads_the_reason_for_a_rejection(world, payer):
    paid = await payer()
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    await world.app.approvals.reject(approval.id, reason="Too much.")
    assert heard(await handle.result()) == ["The call to 'pay' did not run. A person rejected it: Too much."]
    assert paid == []


@pytest.mark.parametrize("has_the_tool", [True, False])
async def test_invalid_edits_leave_the_approval_pending_and_the_model_is_told_what_ran(world, payer, has_the_tool):
    paid = await payer()
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    approvals = (world.app if has_the_tool else Retinue(**world.settings)).approvals

    for args in ({"amount": "lots"}, {}, {"amount": 1, "extra": 2}):
        await refused("invalid_arguments", approvals.approve(approval.id, args=args))
    await refused("invalid_input", approvals.approve(approval.id, args={"amount": float("nan")}))
    await approvals.approve(approval.id, args={"amount": 50})

    assert heard(await handle.result()) == ['A person changed the arguments to {"amount": 50}. With those: paid 50']
    assert paid == [50]


async def test_a_repeated_decision_is_harmless_and_a_different_one_names_the_first(world, payer):
    paid = await payer()
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    approvals = world.app.approvals
    first = await approvals.approve(approval.id, by="dana")
    await handle.result()

    assert await approvals.approve(approval.id, by="dana") == first
    for late in (approvals.reject(approval.id), approvals.approve(approval.id, args={"amount": 1})):
        assert f"approved by dana at {first.decided_at:%Y-%m-%d %H:%M:%S}" in await refused("approval_closed", late)
    await refused("unknown_approval", approvals.approve("nothing"))
    assert (paid, len(await approvals.audit())) == ([300], 2)


async def fifty_requests(world, **options):
    paid = []
    world.app.tool(name="pay", approval=True, **options)(lambda number: paid.append(number))
    await world.agent("a", [call("pay", number=number) for number in range(50)], report, tools=["pay"])
    return await world.start("a"), paid


async def accepted(decision):
    try:
        await decision
    except RetinueError as error:
        if error.code != "approval_closed":
            raise
        return False
    return True


@pytest.mark.slow
async def test_approve_racing_reject_has_one_winner_and_the_effect_agrees(world):
    handle, paid = await fifty_requests(world)
    one, other = (Retinue(**world.settings).approvals for _ in range(2))

    async def race(approval):
        approving, rejecting = accepted(one.approve(approval.id)), accepted(other.reject(approval.id))
        approved, rejected = await asyncio.gather(approving, rejecting)
        assert approved != rejected
        assert (await one.get(approval.id)).status == ("approved" if approved else "rejected")
        return [approval.args["number"]] * approved

    winners = [number for approval in await world.pending(handle, 50) for number in await race(approval)]
    await handle.result()
    assert sorted(paid) == sorted(winners)


@pytest.mark.slow
async def test_a_decision_racing_expiry_has_one_winner_and_the_effect_agrees(world):
    handle, paid = await fifty_requests(world, expires="20s")
    approvals = Retinue(**world.settings).approvals

    async def all_asked():
        found = await approvals.list(status=None)
        return len(found) == 50 and found

    async def race(approval, head_start):
        await asyncio.sleep((approval.expires_at - now()).total_seconds() - head_start)
        sent_at = now()
        won = await accepted(approvals.approve(approval.id))
        assert sent_at < approval.expires_at if won else now() >= approval.expires_at
        return [approval.args["number"]] * won

    # From just after expiry to well before it. The last to expire is decided at once, so it wins even under load.
    head_starts = [*((place - 5) ** 3 / 50_000 for place in range(49)), math.inf]
    asked = sorted(await eventually(all_asked), key=lambda approval: approval.expires_at)
    winners = sorted(number for won in await asyncio.gather(*map(race, asked, head_starts)) for number in won)
    await handle.result()
    assert sorted(paid) == winners == sorted(one.args["number"] for one in await approvals.list(status="approved"))
    assert len(await approvals.list(status="expired")) == 50 - len(winners) > 0
    assert winners


async def test_an_expired_approval_acts_as_a_rejection(world, payer):
    paid = await payer(expires="300ms")
    run = await world.run("payer")
    [approval] = await world.app.approvals.list(status="expired")
    assert ("did not run. Nobody approved it in time" in heard(run)[0], paid) == (True, [])
    assert "expired at" in await refused("approval_closed", world.app.approvals.approve(approval.id))


async def test_each_call_of_a_turn_has_its_own_approval_and_one_that_needs_none_runs_at_once(world):
    paid = []
    world.app.tool(name="pay", approval=lambda ctx, args: args["n"] > 1)(lambda n: paid.append(n) or n)
    await world.agent("a", [Call("pay", {"n": n}, id="same") for n in (3, 1, 2)], report, tools=["pay"])
    handle = await world.start("a")
    by_number = {approval.args["n"]: approval.id for approval in await world.pending(handle, 2)}
    await eventually(lambda: paid == [1])

    await world.app.approvals.approve(by_number[2])
    await eventually(lambda: paid == [1, 2])
    assert (await handle.show()).status == "awaiting_approval"
    await world.app.approvals.reject(by_number[3])

    assert heard(await handle.result()) == ["The call to 'pay' did not run. A person rejected it.", "1", "2"]


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_predicate_that_raises_or_hangs_asks(world, payer, hangs):
    await payer(approval=lambda ctx, args: world.release.wait() and False if hangs else 1 / 0, timeout=1)
    assert (await (await world.start("payer")).result(until="paused")).status == "awaiting_approval"


async def test_no_spelling_of_nan_or_infinity_slips_past_a_threshold(world):
    @world.app.tool(approval=lambda ctx, args: args["amount"] > 200)
    def pay(amount: float): ...

    calls = [Call("pay", f'{{"amount": {amount}}}') for amount in ("NaN", '"NaN"', "-1e999", '"-inf"')]
    await world.agent("a", calls, report, tools=["pay"])
    assert ["are invalid" in result for result in heard(await world.run("a"))] == [True] * 4


async def test_only_approvers_whom_the_app_authorizes_may_decide(world, payer):
    paid = await payer(approvers="managers")
    world.app.authorize_decision(lambda approval, actor: {"u1": False, "dana": True}[actor.name])
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    approvals, manager = world.app.approvals, Actor(name="dana", groups=["managers"])

    assert "'managers'" in await refused("decision_forbidden", approvals.reject(approval.id, by="dana"))
    for name in ("u1", "the check raises"):
        await refused("decision_forbidden", approvals.approve(approval.id, by=Actor(name=name, groups=["managers"])))
    without_the_check = Retinue(**world.settings).approvals
    assert "RETINUE_APP" in await refused("decision_forbidden", without_the_check.approve(approval.id, by=manager))
    await approvals.approve(approval.id, by=manager)

    await handle.result()
    assert paid == [300]


async def test_authorize_is_asked_again_after_an_approval(world, payer):
    paid, asked = await payer(), []

    @world.app.authorize
    def authorize(ctx, call):
        asked.append((call.args, ctx.approval and ctx.approval.decided_by))
        return call.args["amount"] < 1000

    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    await world.app.approvals.approve(approval.id, by="dana", args={"amount": 5000})

    assert "was denied" in heard(await handle.result())[0]
    assert (asked, paid) == ([({"amount": 300}, None), ({"amount": 5000}, "dana")], [])


@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_an_approval_leaves_the_inbox_when_its_run_ends(world, payer, how):
    paid = await payer()
    handles = [await world.start("payer") for _ in range(2)]
    approvals = [(await world.pending(handle))[0] for handle in handles]
    for handle in handles:
        await (handle.cancel() if how == "cancel" else (await world.workflow(handle)).terminate())

    await refused("approval_closed", world.app.approvals.approve(approvals[0].id))

    async def withdrawn():
        return len(await world.app.approvals.list(status="withdrawn")) == 2

    await eventually(withdrawn)
    assert [(await handle.result()).status for handle in handles] == ["cancelled"] * 2
    assert paid == []


@pytest.mark.slow
async def test_waiting_resets_no_count_and_is_no_part_of_max_duration(world, payer):
    await payer()
    await world.run("payer", budget={"max_tokens": TOKENS})  # Also warms the worker up.
    handle = await world.start("payer", budget={"max_duration": "4s", "max_tokens": 2 * TOKENS})
    [approval] = await world.pending(handle)
    before = (await handle.show()).tree_usage
    await eventually(lambda: now() > approval.created_at + timedelta(seconds=4))
    await world.app.approvals.approve(approval.id)
    assert (before.total_tokens, (await handle.result()).tree_usage.total_tokens) == (TOKENS, 2 * TOKENS)


async def test_the_inbox_is_paged(world):
    handle, _ = await fifty_requests(world)
    everything = (await world.pending(handle, 50))[::-1]
    assert await world.app.approvals.list(after=everything[19].id, limit=20) == everything[20:40]
