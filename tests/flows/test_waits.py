"""`sleep`, `wait_for`, and items that give up their slots while they wait."""

import asyncio
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet

from retinue.cli.terminal.tree import tree_view
from retinue_activities.flows import event_choice, interpreter
from retinue_registry.common.system import now
from retinue_registry.records.runs import count_finished_items
from retinue_registry.store.queries import at_rest
from retinue_registry.store.tree import sent_events
from tests.support.dumps import dump
from tests.support.processes import Cli
from tests.support.refusals import refused
from tests.support.resources import accounting_for_sql
from tests.support.steps import each, echo, publish, wait_for
from tests.support.waiting import eventually
from tests.support.web import client_as, refusal

PAID = wait_for("paid", "paid")


def twice(*steps):
    return {"name": "both", "parallel": list(steps)}


@pytest.mark.database
@pytest.mark.parametrize("length", ["1h", 3600, "{{ input }}"])
async def test_a_sleep_lasts_its_time(flows, clock, length):
    await flows.flow("f", {"name": "pause", "sleep": length}, {"name": "past", "sleep": "2020-01-01"})
    run = await flows.run("f", (now() + timedelta(hours=1)).isoformat())
    assert flows.timer_of(run) == run.steps[0].wakes_at
    clock.advance(minutes=55)
    assert (await flows.proceed(run)).status == "running"
    clock.advance(minutes=5)
    run = await flows.proceed(run)
    assert (run.status, run.output, run.ended_at >= run.steps[0].wakes_at) == ("completed", None, True)


async def test_the_workflows_timer_ends_a_sleep(world):
    await world.flow("f", {"name": "pause", "sleep": "200ms"})
    run = await world.run("f")
    assert run.status == "completed"
    assert run.ended_at >= run.steps[0].wakes_at > run.created_at + timedelta(milliseconds=200)


@pytest.mark.database
async def test_the_time_that_a_flow_only_waits_is_no_part_of_max_duration(flows, clock):
    await flows.flow("sub", {"name": "pause", "sleep": "3d"})
    await flows.flow("f", twice(PAID, {"name": "call", "flow": "sub"}), echo("after", 1), budget={"max_duration": "1h"})
    handle = await flows.start("f")
    await flows.proceed(handle)
    used = (await handle.context()).duration
    clock.advance(days=3)
    assert (await handle.context()).duration == used

    await flows.app.events.send("paid")
    run = await flows.proceed(handle)
    assert (run.error, run.output) == (None, 1)


async def test_the_time_that_a_flow_works_counts_toward_max_duration_even_if_a_branch_waits(flows, clock):
    flows.app.tool(name="work")(lambda: clock.advance(hours=2))
    branches = twice({"name": "pause", "sleep": "1h"}, {"name": "work", "tool": "work"})
    await flows.flow("f", branches, echo("after", 1), budget={"max_duration": "1h"})
    run = await flows.run("f")
    assert (run.error.code, "max_duration" in run.error.message) == ("run_budget_exceeded", True)


@pytest.mark.database
async def test_a_resume_keeps_the_time_at_which_a_sleep_wakes(flows):
    await flows.flow("f", {"name": "pause", "sleep": "3d"})
    await flows.cancel(first := await flows.run("f"))
    resumed = await flows.resume(first)
    assert (resumed.steps[0].wakes_at, resumed.steps[0].status) == (first.steps[0].wakes_at, "running")


@pytest.mark.database
async def test_an_event_wakes_every_run_that_waits_and_a_run_takes_it_once(world):
    await world.flow(
        "f",
        twice(PAID, wait_for("too", "paid")),
        wait_for("again", "paid"),
        output=["{{ steps.both.output }}", "{{ steps.again.output }}"],
    )
    handles = [await world.start("f") for _ in range(2)]
    await world.waiting(4)
    assert (await world.app.events.send("paid", 1, id="first")).woke == 2
    await world.app.events.send("paid", 3)
    await eventually(lambda: all_wait_in(world, "again"))
    assert (await world.app.events.send("paid", 9, id="first")).duplicate
    await world.app.events.send(" paid\n", 2)
    assert [(await handle.result()).output for handle in handles] == [[{"paid": 1, "too": 3}, 2]] * 2


async def all_wait_in(world, step):
    return [wait.step for wait in await world.app.events.waits()] == [step] * 2


@pytest.mark.database
async def test_events_that_come_before_the_wait_are_taken_in_order_for_seven_days(flows, clock):
    await flows.app.events.send("paid", "too old")
    clock.advance(hours=1)
    for number in range(3):
        await flows.app.events.send("paid", number)
    clock.advance(days=6, hours=23, minutes=1)
    await flows.flow("f", each("all", [1, 2, 3], PAID))
    assert (await flows.run("f")).output == [0, 1, 2]


@pytest.mark.database
@pytest.mark.sweeper
async def test_the_sweeper_removes_only_the_events_that_have_expired(make_world, clock):
    world = await make_world(worker=False)
    clock.advance(days=-7, minutes=-1)
    await world.app.events.send("paid", "too old")
    clock.advance(days=7, minutes=1)
    await world.app.events.send("paid", "new")

    async def only_the_new_event_is_left():
        return ["new" in repr(row) for row in (await dump(world.app))["retinue_sent_events"]] == [True]

    async with world.worker():
        await eventually(only_the_new_event_is_left)


@pytest.mark.database
async def test_with_no_worker_up_an_event_counts_by_when_it_was_sent(flows, clock, tmp_path, database_url):
    await flows.flow("f", wait_for("paid", "{{ input }}", timeout="1h", on_timeout="continue"))
    clock.advance(hours=-2)  # The command below runs in another process, on the real clock.
    in_time, late = await flows.run("f", "in time"), await flows.run("f", "late")
    await flows.app.events.send("in time", "came")
    clock.advance(hours=2)
    cli = Cli(tmp_path, {"RETINUE_DATABASE_URL": database_url})
    assert (await cli.ok("events", "send", "late", '"came"')).out == "late is sent. It wakes 1 step.\n"
    assert await flows.app._engine.database.read(sent_events.expired, now() + timedelta(days=8)) == []
    assert [(await flows.proceed(run)).output for run in (in_time, late)] == ["came", None]
    assert (await flows.run("f", "late")).output == "came"


@pytest.mark.slow
@pytest.mark.database
async def test_at_the_moment_of_the_timeout_an_event_is_taken_by_that_step_or_by_the_next(world):
    first = wait_for("first", "paid:{{ item }}", timeout="1s", on_timeout="continue")
    second = wait_for("second", "paid:{{ item }}", when="{{ steps.first.timed_out }}")
    pair = {"name": "got", "tool": "pair", "args": {"a": "{{ steps.first.output }}", "b": "{{ steps.second.output }}"}}
    world.app.tool(name="pair", local=True)(lambda a, b: [a, b])
    await world.flow("f", each("all", list(range(10)), first, second, pair, concurrency=5, max_waiting=10))
    handle = await world.start("f")
    waits = await world.waiting(10)

    async def send(number, wait):
        await asyncio.sleep(((wait.times_out_at or now()) - now()).total_seconds() + (number - 5) / 100)
        await world.app.events.send(wait.key, wait.key)

    await asyncio.gather(*(send(*one) for one in enumerate(waits)))
    assert [set(both) for both in (await handle.result()).output] == [{None, f"paid:{at}"} for at in range(10)]


@pytest.mark.database
async def test_a_step_passes_over_an_earlier_event_that_does_not_fit_and_its_timeout_says_so(flows, clock):
    await flows.flow("f", wait_for("paid", "paid", timeout="1h", data_schema={"type": "number"}))
    await flows.app.events.send("paid", "four")
    run = await flows.run("f")
    [wait] = await flows.app.events.waits()
    assert (wait.data_schema, wait.passed_over) == ({"type": "number"}, '"four" is not of type "number"')
    clock.advance(hours=1)
    run = await flows.proceed(run)
    assert (run.steps[0].error.code, wait.passed_over in run.error.message) == ("event_timed_out", True)
    for data in ("five", 5):
        await flows.app.events.send("paid", data)
    assert (await flows.resume(run)).output == 5


@pytest.mark.database
async def test_an_event_that_a_step_passes_over_stays_for_a_later_step(flows):
    number, text = (wait_for(kind, "paid", data_schema={"type": kind}) for kind in ("number", "string"))
    await flows.flow("f", number, text, output=["{{ steps.number.output }}", "{{ steps.string.output }}"])
    for data in [*[None] * 45, "early"]:  # More than one check reads.
        await flows.app.events.send("paid", data)
    run = await flows.run("f")
    await refused("invalid_event", flows.app.events.send("paid", "no step waits for this"))
    await flows.app.events.send("paid", 5)
    assert (await flows.proceed(run)).output == [5, "early"]


@pytest.mark.database
@pytest.mark.parametrize("is_early", [True, False])
async def test_each_event_goes_to_the_longest_waiting_step_that_it_fits(flows, is_early):
    number, text = (wait_for(kind, "paid", data_schema={"type": kind}) for kind in ("number", "string"))
    await flows.flow("f", twice(number, text, wait_for("any", "paid")))
    run = None if is_early else await flows.run("f")
    for data in ("first", "second", 5):
        await flows.app.events.send("paid", data)
        run = run and await flows.proceed(run)
    assert (run or await flows.run("f")).output == {"number": 5, "string": "first", "any": "second"}


@pytest.fixture
def checks(monkeypatch):
    """Every check of events' data that is made."""
    made, run = [], event_choice.DataCheck.run
    monkeypatch.setattr(event_choice.DataCheck, "run", lambda check, *args: made.append(check) or run(check, *args))
    return made


@pytest.mark.database
async def test_waiting_items_do_not_check_again_an_event_that_fits_none_of_them(flows, checks):
    paid = wait_for("paid", "paid", data_schema={"type": "number"})
    await flows.flow("f", each("all", list(range(6)), paid, concurrency=1, max_waiting=6))
    await flows.app.events.send("paid", "fits none")
    run = await flows.run("f")
    for number in range(6):
        await flows.app.events.send("paid", number)
        run = await flows.proceed(run)
    assert (run.output, len(checks)) == (list(range(6)), 2 * 6)


async def test_the_checks_of_a_step_are_linear_in_the_events_that_it_passes_over(flows, checks):
    await flows.flow("f", wait_for("paid", "paid", data_schema={"type": "number"}))
    for data in [*[None] * 200, 5]:
        await flows.app.events.send("paid", data)
    assert (await flows.run("f")).output == 5
    assert sum(len(check.events) for check in checks) < 3 * 200


@pytest.mark.database
async def test_a_resume_with_a_mended_schema_gets_the_event_that_was_passed_over(flows):
    await flows.flow("f", wait_for("paid", "paid", data_schema={"type": "number"}))
    await flows.app.events.send("paid", "five")
    await flows.cancel(run := await flows.run("f"))
    await flows.flow("f", wait_for("paid", "paid", data_schema={"type": "string"}))
    assert (await flows.resume(run, version="latest")).output == "five"


@pytest.mark.database
async def test_an_event_is_refused_only_if_it_fits_none_of_the_steps_that_would_get_it(flows):
    number, text = (wait_for(kind, "paid", data_schema={"type": kind}) for kind in ("number", "string"))
    await flows.flow("both", number, text)
    await flows.flow("text", text)
    both, send = await flows.run("both"), flows.app.events.send
    assert 'Send data that fits {"type": "number"}' in await refused("invalid_event", send("paid", "five"))
    async with client_as(flows.app, "bank", role="operator") as api:
        assert refusal(await api.post("/api/events", json={"key": "paid"}))[1] == "invalid_event"

    only_text = await flows.run("text")
    assert (await send("paid", 5, id="first")).woke == 1
    await flows.proceed(only_text)
    assert (await send("paid", None, id="first")).duplicate
    await send("paid", "six")
    assert [(await flows.proceed(run)).output for run in (both, only_text)] == ["six", "six"]

    await flows.flow("quick", {**number, "wait_for": "sent"}, {**text, "wait_for": "sent"})
    quick = await flows.run("quick")
    for data in (7, "for the second step, before the first has woken"):
        await send("sent", data)
    assert (await flows.proceed(quick)).output == data


async def test_a_principal_reads_a_waits_schema_only_if_its_list_has_the_flow(flows):
    await flows.flow("f", {**wait_for("wait", "paid"), "data_schema": {"type": "number", "title": "In cents"}})
    await flows.run("f")
    for name, listed in [("ann", "f"), ("bo", "other")]:
        async with client_as(flows.app, name, role="operator", agents=[listed]) as api:
            refused_event = await api.post("/api/events", json={"key": "paid", "data": "five"})
            assert refusal(refused_event)[1] == "invalid_event"
            answers = [refused_event, await api.get("/api/events/waits"), await api.get("/events?key=paid")]
        assert ["In cents" in one.text for one in answers] == [listed == "f"] * 3


@pytest.mark.database
async def test_an_event_that_comes_between_a_cancel_and_its_resume_reaches_the_steps_that_were_waiting(flows):
    await flows.flow("f", wait_for("early", "paid"), twice(PAID, wait_for("too", "paid")))
    await flows.app.events.send("paid", 1)
    run = await flows.run("f")
    assert len(await flows.app.events.waits()) == 2
    await flows.cancel(run)
    await flows.app.events.send("paid", 2)
    await flows.app.events.send("paid", 3)
    assert (await flows.resume(run)).output == {"paid": 2, "too": 3}


async def test_events_come_over_http_under_their_tenant_and_are_encrypted(make_world):
    world = await make_world(encryption_keys=[Fernet.generate_key().decode()])
    await world.flow("f", wait_for("paid", "secret-key"))
    handles = {tenant: await world.start("f", tenant=tenant) for tenant in ("acme", "globex", None)}
    first, *others = await world.waiting(3)
    assert await world.app.events.waits(search=" CRET-K ", after=first.id, limit=1) == others[:1]
    assert await world.app.events.waits(search="other") == []
    async with client_as(world.app, "bank", role="operator", tenant="acme") as api:
        found = (await api.get("/api/events/waits?search=Secret")).json()["items"]
        assert [wait["tenant"] for wait in found] == ["acme"]
        sent = await api.post("/api/events", json={"key": "secret-key", "data": "secret-data", "id": 7})
        assert (sent.status_code, sent.json()["woke"], sent.json()["id"]) == (202, 1, "7")
        assert refusal(await api.post("/api/events", json={"key": "a", "tenant": "globex"})) == (403, "forbidden")
    assert (await handles["acme"].result()).output == "secret-data"
    assert {wait.tenant for wait in await world.waiting(2)} == {"globex", None}
    assert "secret-" not in repr(await dump(world.app))


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"key": ""}, "invalid_input"),
        ({"key": "a\x1b"}, "invalid_input"),
        ({"key": "a", "data": float("nan")}, "invalid_input"),
        ({"key": "a", "data": "x" * 2**20}, "limit_exceeded"),
    ],
)
async def test_an_invalid_event_is_refused(app, fields, code):
    await refused(code, app.events.send(**fields))


WAITS = {
    "an event": wait_for("wait", "paid:{{ item }}"),
    "a question": {"name": "wait", "ask": "Pay {{ item }}?"},
    "an approval": {"name": "wait", "tool": "pay"},
    "a sub-flow's event": {"name": "wait", "flow": "sub", "input": "{{ item }}"},
    "an inner loop's event": each("inner", ["{{ item }}"], wait_for("wait", "paid:{{ item }}"), max_waiting=1),
}


def items_that_wait(wait):
    """Return a loop over 8 items, of which 2 can work and another 4 can wait."""
    steps = [publish("start", "{{ item }}"), wait, echo("end", "{{ item }}")]
    return each("all", list(range(8)), *steps, concurrency=2, max_waiting=4)


@pytest.mark.database
@pytest.mark.parametrize("what", WAITS)
async def test_items_that_wait_give_up_their_slots_up_to_max_waiting(flows, what):
    flows.app.tool(name="pay", approval=True)(lambda: "paid")
    await flows.flow("sub", wait_for("wait", "paid:{{ input }}"))
    await flows.flow("f", items_that_wait(WAITS[what]))

    async def end_waits():
        sent = [await flows.app.events.send(wait.key) for wait in await flows.app.events.waits()]
        approved = [await flows.app.approvals.approve(approval.id) for approval in await flows.app.approvals.list()]
        return len(sent + approved)

    run = await flows.run("f")
    assert (len(flows.published), await end_waits()) == (6, 6)
    run = await flows.proceed(run)
    assert (len(flows.published), count_finished_items(run.steps[0]), await end_waits()) == (8, 6, 2)
    assert (await flows.proceed(run)).output == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("wait", [{"tool": "pay"}, {"agent": "payer", "input": "go"}], ids=["tool", "agent"])
async def test_on_a_worker_items_give_up_their_slots_while_a_call_waits_for_approval(world, published, wait):
    world.app.tool(name="pay", approval=True)(lambda: "paid")
    await world.tool_user("payer", "pay")
    await world.flow("f", items_that_wait({"name": "wait", **wait}))
    handle = await world.start("f")

    async def approve(approvals):
        await asyncio.gather(*(world.app.approvals.approve(approval.id) for approval in approvals))

    first = await world.pending(handle, 6)
    await eventually(lambda: world.app._engine.database.read(at_rest.is_only_waiting, handle.id))
    assert len(published) == 6
    await approve(first)
    await eventually(lambda: len(published) == 8)
    await world.tree_when(handle, lambda run: count_finished_items(run.steps[0]) == 6)
    await approve(await world.pending(handle, 2))
    assert (await handle.result()).output == list(range(8))


@pytest.mark.slow
async def test_waiting_items_expire_and_wake_by_one_timer_and_then_wait_for_a_slot(world):
    working, most = set(), []

    @world.app.tool
    async def work(item):
        working.add(item)
        most.append(len(working))
        await asyncio.sleep(0.05)
        working.remove(item)

    steps = [
        {"name": "ask", "ask": "Well?", "expires": "500ms", "on_expire": "reject"},
        {"name": "pause", "sleep": "500ms"},
        {"name": "work", "tool": "work", "args": {"item": "{{ item }}"}},
    ]
    await world.flow("f", each("all", list(range(30)), *steps, concurrency=3, max_waiting=100))
    run = await world.run("f")
    assert (run.status, len(most), max(most) <= 3, len(await world.histories(run)) > 1) == ("completed", 30, True, True)


@pytest.mark.database
async def test_waking_one_item_takes_as_many_statements_however_many_items_wait(flows):
    await flows.flow("f", each("all", "{{ input }}", wait_for("paid", "paid:{{ item }}"), max_waiting=1000))
    counts = []
    for items in (range(5), range(5, 65)):
        run = await flows.run("f", list(items))
        with accounting_for_sql() as account:
            await flows.app.events.send(f"paid:{items[2]}")
            await flows.proceed(run)
        assert len(await flows.app.events.waits()) == len(items) - 1
        counts.append(sum("retinue_steps" in statement for statement in account.statements))
        await flows.cancel(run)
    assert 0 < counts[1] <= 2 * counts[0]


@pytest.mark.database
async def test_a_flow_and_its_sub_flows_take_an_event_once_between_them(flows):
    await flows.flow("sub", PAID)
    await flows.flow("f", each("all", [1, 2], {"name": "call", "flow": "sub"}))
    for number in range(2):
        await flows.app.events.send("paid", number)
    assert (await flows.run("f")).output == [0, 1]


async def test_items_that_have_no_room_beside_waiting_sub_flows_use_no_time(world, monkeypatch):
    monkeypatch.setattr(interpreter, "_MOST_IN_FLIGHT", 2)
    await world.flow("sub", PAID)
    await world.flow("f", each("all", [1, 2, 3], {"name": "call", "flow": "sub"}, max_waiting=100))
    handle = await world.start("f")
    await world.waiting(2)
    await eventually(lambda: world.app._engine.database.read(at_rest.is_only_waiting, handle.id))
    for number in range(3):
        await world.app.events.send("paid", number)
    assert sorted((await handle.result()).output) == [0, 1, 2]


@pytest.mark.database
async def test_an_item_that_failed_is_shown_first_while_the_others_wait(flows):
    await flows.flow("f", each("all", [*range(20), ""], wait_for("paid", "{{ item }}"), max_waiting=100))
    handle = await flows.start("f")
    await flows.proceed(handle)
    lines = tree_view(await handle.show(most_items=5)).plain.splitlines()
    assert ("an item failed, so no more start" in lines[1], "all[20]" in lines[2]) == (True, True)
