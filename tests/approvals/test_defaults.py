"""What was approved is what runs, even if the model left out an argument that has a default."""

from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel

from retinue import Retinue
from retinue.testing import call
from retinue_registry.common.schema_defaults import same_defaults, with_defaults
from tests.support.scripts import heard, report


def deployment(world, refunds, amount):
    app = Retinue(**world.settings)

    @app.tool(approval=True)
    def refund(order: str, amount: int = amount):
        refunds.append(amount)

    return app


@pytest.fixture
async def world(make_world):
    world = await make_world(worker=False)
    await deployment(world, [], 0).agents.save(world.define("a", call("refund", order="A"), report, tools=["refund"]))
    return world


async def start(world, app):
    async with app, app.worker():
        handle = await app.start("a", "go")
        await handle.result(until="paused")
        await world.until_idle(handle)
    return world.app.runs.get(handle.id)


async def test_a_default_that_changes_while_an_approval_waits_is_asked_about_again(world):
    refunds = []
    handle = await start(world, deployment(world, refunds, amount=10))
    [first] = await world.pending(handle)
    await world.app.approvals.approve(first.id, remember=True)

    async with deployment(world, refunds, amount=1000) as app, app.worker():
        [second] = await world.pending(handle)
        assert (first.args, second.args, refunds) == ({"order": "A", "amount": 10}, {"order": "A", "amount": 1000}, [])
        await world.app.approvals.approve(second.id)
        heard(await handle.result())
    assert refunds == [1000]
    assert (await world.app.approvals.audit(approval_id=first.id))[0].action == "approval.superseded"


async def test_an_edit_that_gives_the_argument_holds_whatever_the_default_becomes(world):
    refunds = []
    handle = await start(world, deployment(world, refunds, amount=10))
    [approval] = await world.pending(handle)
    await world.app.approvals.approve(approval.id, args={"order": "A", "amount": 5})
    async with deployment(world, refunds, amount=1000) as app, app.worker():
        heard(await handle.result())
    assert refunds == [5]


@pytest.mark.database
async def test_an_edit_is_kept_when_the_call_asks_again_and_its_rule_does_not_cover_the_new_default(world):
    refunds = []
    handle = await start(world, deployment(world, refunds, amount=10))
    [first] = await world.pending(handle)
    await world.app.approvals.approve(first.id, args={"order": "B"}, remember=True)

    for amount in (1000, 2000):
        async with deployment(world, refunds, amount) as app, app.worker():
            [again] = await world.pending(handle)
            await world.until_idle(handle)
        assert (again.args, refunds) == ({"order": "B", "amount": amount}, [])
        await world.app.approvals.approve(again.id)
    async with deployment(world, refunds, 2000) as app, app.worker():
        assert 'changed the arguments to {"order": "B"}' in heard(await handle.result())[0]
    assert refunds == [2000]


async def test_a_lone_model_under_its_parameters_name_is_shown_as_its_fields(app, ask):
    @app.tool(approval=True)
    def pay(card: Card): ...

    assert (await ask({"card": {"kind": "card", "fee": 500}})).args == {"kind": "card", "fee": 500}


@pytest.mark.database
async def test_an_approval_shows_every_digit_of_a_decimal(app, ask):
    @app.tool(approval=True)
    def pay(amount: Decimal): ...

    assert (await ask('{"amount": 12345678901234567.89}')).args == {"amount": "12345678901234567.89"}


class Card(BaseModel):
    kind: Literal["card"]
    fee: int = 2


class Bank(BaseModel):
    kind: Literal["bank"]
    days: int = 3


class Payment(BaseModel):
    ways: list[Card | Bank] | None = None
    by_name: dict[str, Card]
    then: "Payment | None" = None


def test_defaults_are_filled_in_at_any_depth():
    args = {"ways": [{"kind": "bank"}, {"kind": "card", "fee": 0}], "by_name": {"a": {"kind": "card"}}}
    assert with_defaults(Payment.model_json_schema(), args) == Payment(**args).model_dump()


def test_a_new_parameter_is_a_change_even_if_its_default_is_not_known():
    before = {"properties": {"a": {"default": 1}}}
    assert same_defaults(before, {"properties": {"a": {"default": 1, "description": "Reworded."}}}, {})
    assert not same_defaults(before, {"properties": {"a": {"default": True}}}, {})
    assert not same_defaults(before, {"properties": {"a": {"default": 1}, "b": {}}}, {})
