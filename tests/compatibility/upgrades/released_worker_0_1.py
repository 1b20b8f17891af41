"""A script that runs on the code of release 0.1.0, to fill a database as that release did.

It plays the scenes, prints its runs, and keeps its worker running until its input ends.
"""

import asyncio
import json
import sys
from datetime import timedelta

from retinue import AgentDefinition, FlowDefinition
from retinue.testing import ScriptedModel, call
from tests.compatibility import scenes
from tests.compatibility.own_workflow import own_worker, start_ticket

DELEGATING = {"callable_agents": ["payer"], "sub_agents": {"approvals": "escalate", "wait_timeout": "49d"}}
ITEMS = {"name": "all", "for_each": [1, 2, 3], "steps": [{"name": "one", "agent": "payer", "input": "go"}]}


def add_refunder(app):
    @app.tool(approval=True)
    def refund(order: str, amount: int = 10):
        return "refunded"

    model = ScriptedModel()
    model.script("refunder", call("refund", order="A"), "Refunded.")
    app.add_provider("refunding", model)


def add_thinker(app, think):
    model = ScriptedModel()
    model.script("thinker", think)
    app.add_provider("thinking", model)


async def leave_a_model_call_and_a_ticket_open(app, is_thinking):
    await app.agents.save(AgentDefinition(name="thinker", model="thinking:thinker"))
    await app.start("thinker", "go", id="thinking")
    await is_thinking.wait()
    async with await own_worker(app) as own:
        await start_ticket(own.client)
        while "own" not in [approval.run_id for approval in await app.approvals.list()]:
            await asyncio.sleep(0.1)


async def leave_tasks_and_items_open(app):
    agents = [AgentDefinition(name=name, model=f"scripted:{name}", **DELEGATING) for name in ("waiting", "leaving")]
    await app.agents.apply([*agents, FlowDefinition(name="items", steps=[ITEMS])])
    for name in ("waiting", "leaving", "items"):
        await app.start(name, "go", id=name)
        while not (pending := await app.approvals.list(run_id=name)):
            await asyncio.sleep(0.1)
    await app.approvals.approve(pending[0].id)
    while not await app.approvals.list(run_id="items"):
        await asyncio.sleep(0.1)
    await app.runs.get("leaving").result()


async def leave_a_rule_without_a_default(app):
    await app.agents.save(AgentDefinition(name="refunder", model="refunding:refunder", tools=["refund"]))
    await (await app.start("refunder", "go", id="refunded")).result(until="paused")
    await app.approvals.approve((await app.approvals.list(run_id="refunded"))[0].id, remember=True)
    await app.runs.get("refunded").result()


async def leave_an_event_half_delivered(attempts):
    """Wait for the hook's second attempt, because by then the result of the first is stored."""
    while len(attempts) < 2:
        await asyncio.sleep(0.1)


async def main():
    app, failed_attempts, is_thinking = scenes.make_app(), [], asyncio.Event()

    async def think_for_ever(prompt):
        is_thinking.set()
        await asyncio.Event().wait()

    add_refunder(app)
    add_thinker(app, think_for_ever)

    @app.on("run.ended")
    def mail(event): ...

    @app.on("run.ended")
    def chat(event):
        if event.run.id == "refunded":
            failed_attempts.append(event.id)
            raise ConnectionError("The chat is down.")

    await app._engine.database.upgrade()
    await app.agents.apply(sys.argv[1])
    async with app, app._engine.worker(grace=timedelta(0)):
        await leave_a_rule_without_a_default(app)
        await scenes.play(app)
        await leave_tasks_and_items_open(app)
        await leave_a_model_call_and_a_ticket_open(app, is_thinking)
        await app.run("quick", "first words", id="chat", user="ann", conversation="ticket")
        await (await app.start("payer", "go", id="ruled", user="ann")).result(until="paused")
        await app.approvals.approve((await app.approvals.list(run_id="ruled"))[0].id, remember=True)
        await app.runs.get("ruled").result()
        await app.runs.get("failing~resume1").result()
        await leave_an_event_half_delivered(failed_attempts)
        print(json.dumps([run.model_dump(mode="json") for run in await app.runs.list(limit=100)]), flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
