"""A request says why it is asked."""

import pytest

from retinue.cli.terminal.views import approval_view
from retinue.testing import call
from tests.approvals.shop import ESCALATE, LOOK, REFUND, TOOLS, Shop
from tests.support.provider import reply
from tests.support.web import client_as


async def shown(world, run, count=1):
    return [await world.app.approvals.get(one.id) for one in await world.pending(run, count)]


@pytest.mark.database
async def test_an_escalated_request_shows_the_way_from_the_users_message_on_every_surface(world):
    Shop(world.app)
    await world.agent("billing", reply("It <b>qualifies</b>.", calls=[REFUND]), tools=TOOLS)
    steps = ["Shall I refund it?", LOOK, call("billing", query="Refund order A.")]
    await world.agent("desk", *steps, tools=TOOLS, callable_agents=["billing"], sub_agents=ESCALATE)
    await world.run("desk", "My kettle is broken.", conversation="c")
    [listed] = await world.pending(await world.start("desk", "Yes, please.", conversation="c"))

    context = (approval := await world.app.approvals.get(listed.id)).context
    assert listed.context is None
    assert (context.input, context.said) == ("Yes, please.", "It <b>qualifies</b>.")
    assert [one.text for one in context.earlier_messages] == ["My kettle is broken.", "Shall I refund it?"]
    assert [(one.agent, one.input) for one in context.callees] == [("billing@1", "Refund order A.")]
    assert [(one.agent, one.args, one.result) for one in context.calls] == [
        ("desk@1", {"order": "A"}, {"refunded": False})
    ]
    assert 'order_status({"order": "A"}) → {"refunded": false}' in approval_view(approval).plain
    async with client_as(world.app, "vi") as client:
        assert (await client.get(f"/api/approvals/{listed.id}")).json()["context"] == context.model_dump(mode="json")
        page = (await client.get(f"/approvals/{listed.id}")).text
    assert page.index("Yes, please.") < page.index("It &lt;b&gt;qualifies") < page.index("What is asked")


async def test_a_step_shows_the_calls_of_its_own_item_and_those_outside_the_loop(world):
    Shop(world.app)
    look = {"name": "look", "tool": "order_status", "args": {"order": "{{ item }}"}}
    loop = {
        "name": "each",
        "for_each": "{{ input }}",
        "concurrency": 2,
        "steps": [look, {"name": "sure", "ask": "{{ item }}?"}],
    }
    await world.flow("f", {"name": "first", "tool": "order_status", "args": {"order": "Z"}}, loop)

    for approval in await shown(world, await world.start("f", ["A", "B"]), 2):
        assert (approval.context.input, approval.context.said) == ('["A", "B"]', None)
        assert [one.args["order"] for one in approval.context.calls] == ["Z", approval.question[0]]


@pytest.mark.slow
async def test_a_context_is_bounded_and_leaves_out_later_calls(world):
    shop = Shop(world.app)
    shop.orders |= {"A": "x" * 50_000, "B": "y" * 500_000}
    many = [call("order_status", order=order) for order in "AB" * 11]
    await world.agent("desk", many, REFUND, call("order_status", order="later"), "Done.", tools=TOOLS)
    [approval] = await shown(world, run := await world.start("desk", "z" * 50_000))
    await world.app.approvals.reject(approval.id)
    await run.result()

    assert (await world.app.approvals.get(approval.id)).context == approval.context
    assert (len(approval.context.calls), approval.context.has_more_calls) == (20, True)
    assert len(approval.context.model_dump_json()) < 25_000
