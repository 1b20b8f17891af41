"""A script that runs on the code of release 0.2.0, and leaves runs in flight for the current code to finish.

It stops its worker in the middle of a model call. It then approves a call and sends an event without Temporal, so that
only the database knows that those runs have to be woken.
"""

import asyncio
import os
from datetime import timedelta
from pathlib import Path

from retinue import Retinue
from retinue.testing import ScriptedModel, call
from tests.support.waiting import eventually

DEFINITIONS = """
- {name: payer, model: "scripted:payer", tools: [pay]}
- {name: thinker, model: "scripted:thinker", tools: [note]}
- kind: flow
  name: payment
  steps:
    - {name: before, tool: note, args: {text: "before {{ input }}"}}
    - {name: paid, wait_for: "paid:{{ input }}"}
- kind: flow
  name: items
  steps:
    - name: all
      for_each: [a, b, c]
      concurrency: 1
      max_waiting: 3
      steps:
        - {name: paid, wait_for: "paid:{{ item }}"}
        - {name: after, tool: note, args: {text: "after {{ item }}"}}
# The old worker cannot get past the second step, so this run is left open even if its sleep ends early.
- {kind: flow, name: sleeper, steps: [{name: pause, sleep: 4s}, {name: think, agent: thinker, input: go}]}
"""


def note(text: str):
    with Path("tools.log").open("a") as log:
        print(text, file=log)
    return "noted"


def make_app(think):
    """Return an app in which `think` gives the second reply of the agent `thinker`."""
    app, model = Retinue(), ScriptedModel()
    app.tool(note)
    app.tool(name="pay", approval=True, expires=None)(lambda: note("pay"))
    model.script("payer", call("pay"), "Paid.")
    model.script("thinker", call("note", text="think"), think)
    app.add_provider("scripted", model)
    return app


async def leave_runs_in_flight():
    is_thinking = asyncio.Event()

    async def hang(prompt):
        is_thinking.set()
        await asyncio.Event().wait()

    async def all_are_waiting():
        return (len(await app.approvals.list()), len(await app.events.waits())) == (2, 5)

    async def has_started_to_sleep():
        return any(step.wakes_at for step in (await app.runs.get("sleeping").show()).steps)

    app = make_app(hang)
    await app._engine.database.upgrade()
    Path("definitions.yaml").write_text(DEFINITIONS)
    await app.agents.apply("definitions.yaml")
    async with app, app._engine.worker(grace=timedelta(0)):
        await app.start("payer", "go", id="approved")
        await app.start("payer", "go", id="undecided", conversation="c")
        await app.start("thinker", "go", id="queued", conversation="c", queue=True)
        await app.start("payment", "a", id="sent")
        await app.start("payment", "b", id="unsent")
        await app.start("items", id="items")
        await eventually(all_are_waiting)
        await app.start("thinker", "go", id="thinking")
        await eventually(is_thinking.is_set)
        await app.start("sleeper", id="sleeping")
        await eventually(has_started_to_sleep)


async def approve_and_send_without_temporal():
    del os.environ["TEMPORAL_ADDRESS"]
    app = make_app("Unused.")
    [approval] = await app.approvals.list(run_id="approved")
    await app.approvals.approve(approval.id)
    await app.events.send("paid:a", "A")


if __name__ == "__main__":
    asyncio.run(leave_runs_in_flight())
    asyncio.run(approve_and_send_without_temporal())
