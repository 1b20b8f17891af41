"""What a run does while a tool call waits for approval, and after the approval has closed."""

import asyncio
from datetime import timedelta

import pytest

from retinue import Retinue
from retinue.testing import Call, call
from retinue_registry.common.system import now
from tests.approvals.test_deciding import accepted
from tests.support.provider import TOKENS
from tests.support.refusals import refused
from tests.support.scripts import heard, report
from tests.support.waiting import eventually


@pytest.mark.database
@pytest.mark.parametrize("local", [False, True])
async def test_a_run_waits_in_the_inbox_and_continues_when_approved(world, payer, local):
    paid = await payer(local=local)
    handle = await world.start("payer", user="u1")

    assert (await handle.result(until="paused")).status == "awaiting_approval"
    [approval] = await world.app.approvals.list()
    assert (approval.run_id, approval.reference, approval.tool, approval.args, approval.user, paid) == (
        *(handle.id, "payer@1", "pay", {"amount": 300}, "u1", []),
    )
    assert abs(approval.expires_at - approval.created_at - timedelta(days=7)) < timedelta(seconds=1)

    decided = await world.app.approvals.approve(approval.id, by="dana")

    assert heard(await handle.result(until="paused")) == ["paid 300"]
    assert (await world.app.approvals.approve(approval.id, by="dana"), paid) == (decided, [300])
    assert "approved by dana" in await refused("approval_closed", world.app.approvals.reject(approval.id))
    assert await world.app.approvals.list() == []
    assert [(entry.action, entry.actor) for entry in await world.app.approvals.audit()] == [
        *(("approval.approved", "dana"), ("approval.requested", "payer@1"))
    ]


async def test_a_waiting_run_has_no_activity_and_no_timer_but_its_expiry(world, payer):
    await payer(expires=None)
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    await world.until_idle(handle)
    [history] = await world.histories(handle)
    assert approval.expires_at is None
    assert not any(event.HasField("timer_started_event_attributes") for event in history.events)


async def test_the_model_reads_the_reason_for_a_rejection(world, payer):
    paid = await payer()
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    await world.app.approvals.reject(approval.id, reason="Too much.")
    assert heard(await handle.result()) == ["The call to 'pay' did not run. A person rejected it: Too much."]
    assert paid == []


async def test_the_model_reads_the_arguments_that_a_person_edited(world, payer):
    paid = await payer()
    handle = await world.start("payer")
    [approval] = await world.pending(handle)
    await world.app.approvals.approve(approval.id, args={"amount": 50})
    assert heard(await handle.result()) == ['A person changed the arguments to {"amount": 50}. With those: paid 50']
    assert paid == [50]


@pytest.mark.slow
async def test_the_calls_that_run_are_those_whose_approval_won_the_race_against_a_rejection(world):
    paid = []
    world.app.tool(name="pay", approval=True)(lambda number: paid.append(number))
    await world.agent("a", [call("pay", number=number) for number in range(20)], report, tools=["pay"])
    handle = await world.start("a")
    one, other = (Retinue(**world.settings).approvals for _ in range(2))

    async def race(approval):
        approving, rejecting = accepted(one.approve(approval.id)), accepted(other.reject(approval.id))
        approved, rejected = await asyncio.gather(approving, rejecting)
        assert approved != rejected
        return [approval.args["number"]] * approved

    winners = [number for approval in await world.pending(handle, 20) for number in await race(approval)]
    await handle.result()
    assert sorted(paid) == sorted(winners)


@pytest.mark.database
@pytest.mark.slow
async def test_a_decision_racing_expiry_has_one_winner_and_the_effect_agrees(world):
    paid = []
    for name, expires in {"pay": "3s", "pay_later": "1h"}.items():
        world.app.tool(name=name, approval=True, expires=expires)(lambda number: paid.append(number))
    calls = [*(call("pay", number=number) for number in range(19)), call("pay_later", number=19)]
    await world.agent("a", calls, report, tools=["pay", "pay_later"])
    handle = await world.start("a")
    approvals = Retinue(**world.settings).approvals

    async def all_asked():
        found = await approvals.list(status=None)
        return len(found) == 20 and found

    async def race(approval, head_start):
        await asyncio.sleep((approval.expires_at - now()).total_seconds() - head_start)
        sent_at = now()
        won = await accepted(approvals.approve(approval.id))
        assert sent_at < approval.expires_at if won else now() >= approval.expires_at
        return [approval.args["number"]] * won

    # Decisions are sent from just after expiry to well before it. The last one has an hour, so it always wins.
    head_starts = [*((index - 3) ** 3 / 5000 for index in range(19)), 3600]
    asked = sorted(await eventually(all_asked), key=lambda approval: approval.expires_at)
    winners = sorted(number for won in await asyncio.gather(*map(race, asked, head_starts)) for number in won)
    await handle.result()
    assert sorted(paid) == winners == sorted(one.args["number"] for one in await approvals.list(status="approved"))
    assert len(await approvals.list(status="expired")) == 20 - len(winners) > 0
    assert winners


async def test_an_expired_approval_acts_as_a_rejection(world, payer):
    paid = await payer(expires="100ms")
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
    await payer(approval=lambda ctx, args: world.release.wait() and False if hangs else 1 / 0, timeout=0.1)
    assert (await (await world.start("payer")).result(until="paused")).status == "awaiting_approval"


async def test_no_spelling_of_nan_or_infinity_slips_past_a_threshold(world):
    @world.app.tool(approval=lambda ctx, args: args["amount"] > 200)
    def pay(amount: float): ...

    calls = [Call("pay", f'{{"amount": {amount}}}') for amount in ("NaN", '"NaN"', "-1e999", '"-inf"')]
    await world.agent("a", calls, report, tools=["pay"])
    assert ["are invalid" in result for result in heard(await world.run("a"))] == [True] * 4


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


@pytest.mark.parametrize("how", ["cancel", pytest.param("terminate", marks=pytest.mark.sweeper)])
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
    await world.run("payer", budget={"max_tokens": TOKENS})  # The first run also loads the provider's SDK.
    handle = await world.start("payer", budget={"max_duration": "3s", "max_tokens": 2 * TOKENS})
    [approval] = await world.pending(handle)
    before = (await handle.show()).tree_usage
    await eventually(lambda: now() > approval.created_at + timedelta(seconds=3))
    await world.app.approvals.approve(approval.id)
    assert (before.total_tokens, (await handle.result()).tree_usage.total_tokens) == (TOKENS, 2 * TOKENS)
