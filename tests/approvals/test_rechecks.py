"""An approved call's lookups are repeated just before its body runs."""

from datetime import timedelta
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet
from mcp.server.mcpserver import MCPServer
from temporalio import activity

from retinue import AgentDefinition, Approvers, Retinue, RetinueError, ToolError
from retinue.cli.terminal.views import approval_view
from retinue.testing import call
from retinue_activities.approvals import comparing
from retinue_activities.tool_calls import rechecks
from tests.approvals.shop import ESCALATE, LOOK, REFUND, TOOLS, Shop, codes
from tests.support.refusals import refused
from tests.support.scripts import heard, report
from tests.support.waiting import eventually
from tests.support.web import client_as


@pytest.fixture
def shop(world):
    return Shop(world.app, recheck=["order_status"])


async def approve(world, run, **options):
    """Approve the tree's only pending request, and return the next one, or `None` if the tree ends."""
    [request] = await world.pending(run)
    await world.app.approvals.approve(request.id, **options)

    async def check():
        return await world.app.approvals.list(run_id=run.id) or ((await run.show()).status.ended and [None])

    return (await eventually(check))[0]


async def waiting(world, *steps, **options):
    await world.agent("desk", *steps, report, tools=TOOLS)
    await world.pending(run := await world.start("desk", **options))
    return run


async def test_unchanged_evidence_lets_the_body_run_and_the_repeat_is_a_recorded_call(world, shop):
    run = await waiting(world, call("order_status", order="B"), LOOK, REFUND)
    shop.orders["B"] = {"refunded": True}
    assert await approve(world, run) is None

    repeat, refund, *_ = await world.app.calls.list(run_id=run.id)
    assert (shop.looked, shop.paid, heard(await run.result())) == (["B", "A", "A"], ["A"], ["Refunded 30."])
    assert (repeat.tool, repeat.status, repeat.recheck_for) == ("order_status", "completed", refund.id)


@pytest.mark.database
async def test_changed_evidence_asks_again_despite_a_rule_and_the_new_result_is_the_evidence(make_world):
    world = await make_world(encryption_keys=[Fernet.generate_key().decode()])
    shop = Shop(world.app, recheck=["order_status"])
    run = await waiting(world, LOOK, REFUND, tenant="acme", user="ann")
    shop.orders["A"] = {"refunded": True}
    again = await approve(world, run, remember="all")

    [changed] = [warning.evidence for warning in again.warnings]
    assert (codes(again), shop.paid) == (["evidence_changed"], [])
    assert (changed.tool, changed.before, changed.after) == ("order_status", {"refunded": False}, {"refunded": True})
    assert 'now:    {"refunded": true}' in approval_view(again).plain
    async with client_as(world.app, "vi") as client:
        page = (await client.get(f"/approvals/{again.id}")).text
    assert ("<del>false</del>" in page, "<ins>true</ins>" in page) == (True, True)

    assert (await approve(world, run), shop.paid) == (None, ["A"])


@pytest.mark.slow
async def test_each_lookup_keeps_its_newest_result_as_evidence_and_a_failed_repeat_never_runs_the_body(world, shop):
    run = await waiting(world, LOOK, call("order_status", order="B"), REFUND)
    shop.orders["A"] = {"refunded": "partly"}
    assert codes(await approve(world, run)) == ["evidence_changed"]
    shop.orders["B"] = ToolError("The shop is down.")
    for _ in range(2):
        again = await approve(world, run)
        assert [warning.evidence.error for warning in again.warnings] == [None, "The shop is down."]

    shop.orders["B"] = {"refunded": False}
    assert (await approve(world, run), shop.paid) == (None, ["A"])


async def test_a_user_who_confirms_reads_neither_the_context_nor_the_results(world):
    shop = Shop(world.app, recheck=["order_status"], approvers=Approvers(user=True))
    run = await waiting(world, LOOK, REFUND, user="ann")
    shop.orders["A"] = {"flagged": "secret"}
    again = await approve(world, run, by="ann")
    async with client_as(world.app, "ann", role="user") as client:
        own = await client.get(f"/api/approvals/{again.id}")
    assert own.json()["warning_codes"] == ["evidence_changed"]
    assert ("secret" in own.text, "order_status" in own.text) == (False, False)


async def test_only_the_named_fields_count(world):
    shop = Shop(world.app, recheck={"order_status": ["refunded"]})
    run = await waiting(world, LOOK, REFUND)
    shop.orders["A"] = {"refunded": False, "views": 2}
    assert (await approve(world, run), shop.paid) == (None, ["A"])


@pytest.mark.slow
async def test_a_callers_lookup_from_an_earlier_run_is_repeated_as_that_caller_and_passes_authorizers(world, shop):
    allowed = {"desk"}
    world.app.authorize(lambda ctx, made: made.name == "refund" or ctx.run.name in allowed)
    await world.agent("billing", REFUND, report, tools=TOOLS)
    steps = [LOOK, "Shall I?", call("billing", query="Refund A."), report]
    await world.agent("desk", *steps, tools=TOOLS, callable_agents=["billing"], sub_agents=ESCALATE)
    await world.run("desk", conversation="c")
    [first] = await world.pending(run := await world.start("desk", "Yes.", conversation="c"))
    allowed.clear()

    assert (codes(first), "was denied" in (await approve(world, run)).warnings[0].evidence.error) == ([], True)
    allowed.add("desk")
    assert (await approve(world, run), shop.looked, shop.paid) == (None, ["A", "A"], ["A"])


async def test_a_call_without_its_lookup_warns_and_no_rule_approves_it(world, shop):
    assert await approve(world, await waiting(world, REFUND), remember="all") is None
    [second] = await world.pending(await world.start("desk"))
    assert (codes(second), shop.looked, shop.paid) == (["evidence_missing"], [], ["A"])


async def test_a_call_that_a_rule_approves_is_rechecked_too(world, shop):
    await approve(world, await waiting(world, LOOK, REFUND), remember="all")
    assert (heard(await world.run("desk")), len(shop.looked)) == (["Refunded 30."], 4)


async def test_a_resume_repeats_the_lookup_of_the_run_that_it_resumes(world, shop):
    await world.cancel(run := await waiting(world, LOOK, REFUND))
    shop.orders["A"] = {"refunded": True}
    assert (codes(await approve(world, await world.app.runs.resume(run.id))), shop.paid) == (["evidence_changed"], [])


@pytest.mark.slow
@pytest.mark.parametrize("in_one_loop", [True, False])
async def test_each_item_of_a_loop_rechecks_its_own_lookup(world, shop, in_one_loop):
    look = {"name": "look", "tool": "order_status", "args": {"order": "{{ item }}"}}
    pay = {"name": "pay", "tool": "refund", "args": {"order": "{{ item }}", "amount": 1}}
    loop = {"for_each": "{{ input }}", "max_waiting": 5}
    apart = [{"name": "all", **loop, "steps": [look]}, {"name": "each", **loop, "steps": [pay]}]
    await world.flow("f", *([{"name": "each", **loop, "steps": [look, pay]}] if in_one_loop else apart))
    await world.pending(run := await world.start("f", ["A", "B", "C"]), 3)
    shop.orders["B"] = {"refunded": True}
    await world.app.approvals.approve_many(run_id=run.id)

    [again] = await world.pending(run)
    assert (again.args["order"], codes(again)) == ("B", ["evidence_changed"])
    assert (await approve(world, run), sorted(shop.paid)) == (None, ["A", "B", "C"])


@pytest.mark.slow
async def test_a_trial_makes_no_recheck_and_its_recording_has_none(world, shop):
    run = await waiting(world, LOOK, REFUND)
    shop.orders["A"] = {"refunded": True}
    await approve(world, run)
    await approve(world, run)

    [case] = (await world.app.eval("desk", from_runs=1)).cases
    assert (case.outcome, case.review, len(shop.looked), shop.paid) == ("passed", "kept", 3, ["A"])


@pytest.mark.parametrize("crash", ["during the repeat", "after the repeat"])
async def test_a_repeat_that_a_crash_has_lost_or_made_old_is_made_again(direct, monkeypatch, crash):
    shop = Shop(direct.app, recheck=["order_status"])
    await direct.agent("desk", LOOK, REFUND, tools=TOOLS)
    run = await direct.open("desk")
    [refund] = (await run.turn(await run.use_tool())).calls
    await direct.app.approvals.approve((await run.ask_approval(refund)).approval_id)
    [repeat] = (await run.ask_approval(refund)).repeats
    assert (await run.ask_approval(refund)).repeats == [repeat]

    with monkeypatch.context() as patch:
        if crash == "during the repeat":
            patch.setattr("retinue_activities.tool_calls.activities.execute", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await run.call_tool(repeat)
            patch.undo()
        else:
            patch.setattr(rechecks, "FRESH_FOR", timedelta())
        await run.call_tool(repeat)
        [second] = (await run.ask_approval(refund)).repeats
        await run.call_tool(second)
        patch.setattr(rechecks, "FRESH_FOR", timedelta(hours=1))
        assert (await run.call_tool(refund), shop.paid, second.key != repeat.key) == ("Refunded 30.", ["A"], True)


@pytest.mark.slow
async def test_mcp_and_activity_tools_recheck_each_other_in_the_test_kit(retinue_kit):
    app, server, state, paid = Retinue(), MCPServer("shop"), {"refunded": False, "stock": 1}, []
    server.tool(name="status")(lambda: {"refunded": state["refunded"]})
    server.tool(name="refund")(lambda: paid.append("refund"))

    @activity.defn
    async def stock() -> int:
        return state["stock"]

    @activity.defn
    async def ship() -> None:
        paid.append("ship")

    app.add_mcp_server(
        "shop", command=["unused"], approval=["refund"], read_only=["status"], recheck={"refund": ["stock"]}
    )
    app.add_activity_tool(stock, read_only=True)
    app.add_activity_tool(ship, approval=True, recheck={"shop.status": ["refunded"]})
    async with retinue_kit(app, mcp_servers={"shop": server}, activities=[stock, ship]) as kit:
        kit.script("a", [call("shop_status"), call("stock")], call("shop_refund"), call("ship"), "Done.")
        await kit.apply(AgentDefinition(name="a", model="openai:x", tools=["shop.*", "stock", "ship"]))
        await kit.run("a", "Send another.")
        state.update(refunded=True, stock=0)
        for after, done in [(0, []), ({"refunded": True}, ["refund"])]:
            await kit.approve()
            again = await kit.pending()
            assert (again.warnings[0].evidence.after, again.context.input, paid) == (after, "Send another.", done)
            run = await kit.approve(again)
    assert (run.output, paid) == ("Done.", ["refund", "ship"])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"recheck": "look"}, "must be a list"),
        ({"recheck": {"look": "refunded"}}, "must be a list"),
        ({"recheck": {"look": []}}, "must be a list"),
        ({"recheck": ["look"], "approval": False}, "never needs approval"),
        ({"recheck": ["write"]}, "not read_only"),
        ({"recheck": ["guarded"]}, "can need approval itself"),
    ],
)
def test_registration_refuses_a_recheck_that_cannot_work(options, problem):
    app = Retinue()
    for name, own in {
        "look": {"read_only": True},
        "write": {},
        "guarded": {"read_only": True, "approval": True},
    }.items():
        app.tool(lambda: None, name=name, **own)
    with pytest.raises(RetinueError, match=problem):
        app.tool(lambda: None, name="pay", **{"approval": True, **options})


async def test_a_worker_does_not_start_if_a_recheck_names_no_tool(make_world):
    world = await make_world(worker=False)
    Shop(world.app, recheck=["order_stats"])
    assert "Did you mean 'order_status'?" in await refused("invalid_tool", world.worker().__aenter__())
    await refused("invalid_tool", world.app.check())


@pytest.mark.parametrize(
    ("before", "after", "fields", "differs"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, None, False),
        ({"a": {"b": 1, "c": 1}}, {"a": {"b": 1, "c": 2}}, ["a.b"], False),
        ({"a": {"b": 1}}, {"a": {"b": 2}}, ["a.b"], True),
        ({"a": None}, {}, ["a"], True),
        ({"a": 1}, {"a": 2}, ["misspelt"], True),
        ("open", "refunded", ["a"], True),
        (Decimal("0.10000000000000000001"), Decimal("0.10000000000000000002"), None, True),
    ],
)
def test_what_counts_as_a_difference(before, after, fields, differs):
    assert bool(comparing.what_differs(before, after, fields)) is differs


def test_of_long_results_the_part_that_differs_is_shown():
    filler = "x" * 100_000
    assert comparing.parts_to_show({"log": filler, "a": 1}, {"log": filler, "a": 2}, None) == ({"a": 1}, {"a": 2})
    before, after = comparing.parts_to_show(f"{filler}open{filler}", f"{filler}paid{filler}", None)
    assert ("open" in before, "paid" in after, len(after) < 5000) == (True, True, True)
