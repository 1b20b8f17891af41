"""An agent that is resumed or retried repeats no write and no request by accident."""

import pytest

from retinue.testing import call
from tests.calls.bank import GATE, Bank, pay
from tests.support.provider import fail
from tests.support.scripts import heard, report, unwrap
from tests.support.waiting import eventually

OUTAGE = fail(400)


@pytest.fixture
def bank(world):
    return Bank(world.app)


@pytest.mark.slow
async def test_a_mended_agent_gets_the_outcomes_of_its_earlier_calls(world, bank):
    calls = [call("pay", amount=10), call("pay", amount=20), call("refund", amount=30), call("refund", amount=40)]
    await world.agent("payer", calls, OUTAGE, tools=["pay", "refund"])
    await world.flow("f", {"name": "work", "agent": "payer"})
    bank.lose_reply = {20}
    handle = await world.start("f")
    requests = {request.args["amount"]: request.id for request in await world.pending(handle, 2)}
    await world.app.approvals.reject(requests[30], reason="Fraud.")
    await world.app.approvals.approve(requests[40], args={"amount": 4})
    run = await handle.result()
    await world.agent("payer", [*calls, call("pay", amount=50)], report, tools=["pay", "refund"])

    listed = await world.app.runs.resume(run.id, dry_run=True)
    paid, unknown, rejected, edited, _ = heard(await world.resume(run))

    assert (sorted(one.args["amount"] for one in listed), sorted(bank.paid)) == ([4, 10], [4, 10, 20, 50])
    assert ("receipt" in paid, "outcome is unknown" in unknown, "Fraud." in rejected) == (True, True, True)
    assert edited.startswith('A person changed the arguments to {"amount": 4}')


async def test_the_retry_of_an_agent_step_does_not_repeat_its_writes(world, bank):
    answers = iter([OUTAGE, "done"])
    await world.agent("payer", call("pay", amount=10), lambda request: next(answers), tools=["pay"])
    await world.flow("f", {"name": "work", "agent": "payer", "retries": 1})

    assert ((await world.run("f")).output, bank.paid) == ("done", [10])


@pytest.mark.parametrize(
    ("resolution", "told", "paid"),
    [
        (None, "outcome is unknown", [10]),
        ({"ran": True, "result": "Paid by hand."}, "Paid by hand.", [10]),
        ({"ran": False}, '"receipt"', [10, 10]),
    ],
)
async def test_a_resumed_agent_reads_what_a_person_found_out(world, bank, resolution, told, paid):
    answers = iter([lambda request: OUTAGE, lambda request: unwrap(request.results[0])])
    await world.agent("payer", call("pay", amount=10), lambda request: next(answers)(request), tools=["pay"])
    bank.lose_reply = {10}
    run = await world.run("payer")
    if resolution:
        await world.app.calls.resolve_many(tool="pay", **resolution)

    assert (told in (await world.resume(run)).output, bank.paid) == (True, paid)


@pytest.mark.database
async def test_a_cancel_leaves_a_running_write_unknown_and_fires_the_hook(make_world):
    world, started, events = await make_world(worker=False), [], []
    world.app.on("call.unknown")(events.append)

    @world.app.tool
    def pay_slowly(ctx, amount: int):
        started.append(amount)
        ctx.wait_cancelled()
        raise TimeoutError

    Bank(world.app)
    await world.flow("f", pay("charge", 10, "pay_slowly"), GATE)
    async with world.worker():
        handle = await world.start("f", tenant="acme")
        await eventually(lambda: started)
        await world.cancel(handle)
        [event] = await eventually(lambda: events)

    assert (event.call.status, event.call.args, event.tenant) == ("unknown", {"amount": 10}, "acme")
    assert [one.blocks for one in await handle.repeated_calls()] == [True]


@pytest.mark.slow
async def test_a_call_that_runs_after_the_call_it_reused_was_resolved_gets_its_own_record(world, bank):
    await world.agent("payer", call("pay", amount=10), OUTAGE, tools=["pay"])
    await world.flow("f", {"name": "work", "agent": "payer"})
    bank.lose_reply = {10}
    run = await world.run("f")
    answers = iter([OUTAGE, "done"])
    await world.agent("payer", call("pay", amount=10), lambda request: next(answers), tools=["pay"])
    run = await world.resume(run)
    await world.app.calls.resolve_many(tool="pay", ran=False)
    await world.resume(run)

    assert [one.status for one in await world.app.calls.list()] == ["completed", "refused"]


async def test_the_calls_of_a_run_that_started_afresh_include_those_of_the_recalled_run(world, bank):
    await world.flow("f", pay("charge", 10))
    await world.flow("f", pay("charge", 10), pay("refund", 7000, "refund"))
    await world.pending(handle := await world.start("f"))
    await world.app.flows.rollback("f", 1, recall=True)
    run = await world.resume(await handle.result())

    assert ([one.tool for one in await world.app.calls.list(run_id=run.id)], bank.paid) == (["refund", "pay"], [10])
    assert run.resumed_from == handle.id
