"""A script that runs on the code of release 0.2.0, and leaves work of every kind for the current code to finish.

It stops its worker in the middle of model calls and of a tool. It then approves a call and sends an event without
Temporal, so that only the database knows that those runs have to be woken. Each tool writes a line to `tools.log`.
"""

import asyncio
import os
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow

from retinue import AgentDefinition, File, Retinue
from retinue.testing import ScriptedModel, call
from tests.compatibility.own_workflow import own_worker, start_ticket
from tests.support.waiting import eventually

DEFINITIONS = """
- {name: payer, model: "scripted:payer", tools: [pay]}
- {name: thinker, model: "scripted:thinker", tools: [note]}
- {name: charger, model: "scripted:charger", tools: [charge]}
- {name: filer, model: "scripted:filer", tools: [archive]}
- {name: remote, model: "scripted:remote", tools: [transcribe, Render]}
- {name: greeter, model: "scripted:greeter", tools: [pay]}
- {name: noter, model: "scripted:noter", tools: [note]}
- name: escalating
  model: scripted:escalating
  callable_agents: [payer]
  sub_agents: {call_mode: tool, approvals: escalate, wait_timeout: 49d}
- name: waiting
  model: scripted:waiting
  callable_agents: [payer]
  sub_agents: {approvals: escalate, wait_timeout: 49d}
- name: leaving
  model: scripted:leaving
  callable_agents: [payer]
  sub_agents: {approvals: escalate, wait_timeout: 49d}
- kind: flow
  name: payment
  steps:
    - {name: before, tool: note, args: {text: "before {{ input }}"}}
    - {name: paid, wait_for: "paid:{{ input }}"}
- kind: flow
  name: items
  steps:
    - name: all
      for_each: [a, b, c, d]
      concurrency: 1
      max_waiting: 2
      steps:
        - {name: paid, wait_for: "paid:{{ item }}"}
        - {name: after, tool: note, args: {text: "after {{ item }}"}}
- kind: flow
  name: branches
  steps:
    - name: all
      parallel:
        - {name: tool, tool: pay, args: {order: step}}
        - {name: agent, agent: escalating, input: "{{ input }}"}
        - {name: flow, flow: payment, input: d}
        - name: loop
          repeat: [{name: ask, ask: "How many?", answer_schema: {type: object}}]
          max: 2
          on_max: continue
    - {name: last, tool: note, args: {text: "branches {{ input }}"}, when: "{{ input }}"}
- {kind: flow, name: unserved, steps: [{name: far, tool: translate}]}
# The old worker cannot get past the second step, so this run is left open even if its timers end early.
- kind: flow
  name: sleeper
  steps:
    - name: timers
      parallel:
        - {name: pause, sleep: 4s}
        - {name: event, wait_for: never, timeout: 4s, on_timeout: continue}
    - {name: think, agent: thinker, input: sleeping}
- {kind: flow, name: ticking, steps: [{name: go, wait_for: tick}, {name: after, tool: note, args: {text: tick}}]}
- {kind: schedule, name: tick, run: ticking, every: 2s}
"""
ROLLOUT_MIN_RUNS = 7


def logged():
    return Path("tools.log").read_text().splitlines() if Path("tools.log").exists() else []


def note(text: str):
    with Path("tools.log").open("a") as log:
        print(text, file=log)
    return "noted"


def pay(order: str):
    return note(f"pay {order}")


async def charge():
    note("charge")
    await asyncio.Event().wait()


def archive(document: File):
    note(f"archive {document.data.decode()}")
    return File(document.data.upper(), name="copy.txt")


@activity.defn
async def transcribe() -> str:
    """Stay open until someone completes this activity with the token."""
    Path("transcribe.token").write_bytes(activity.info().task_token)
    note("transcribe")
    activity.raise_complete_async()


@activity.defn
async def translate() -> str:
    return note("translate")


@workflow.defn
class Render:
    picture = None

    @workflow.run
    async def run(self) -> str:
        await workflow.wait_condition(lambda: self.picture)
        return self.picture

    @workflow.signal
    def finish(self, picture: str) -> None:
        self.picture = picture


async def open_renders(client):
    return [
        found.id async for found in client.list_workflows("WorkflowType = 'Render' AND ExecutionStatus = 'Running'")
    ]


def make_app(think, **remote_options):
    """Return an app in which `think` gives the second reply of the models `thinker` and `draft`."""
    app, model = Retinue(), ScriptedModel()
    app.tool(note)
    app.tool(charge, timeout="1h")
    app.tool(pay, approval=True, expires=None)
    app.tool(archive, approval=True)
    app.add_activity_tool(transcribe, task_queue="own", timeout="1h", **remote_options)
    app.add_activity_tool(translate, task_queue="unserved", timeout="1h", **remote_options)
    app.add_workflow_tool(Render.run, task_queue="own", timeout="1h", **remote_options)

    def pay_for_input(prompt):
        return call("pay", order=prompt.input)

    def delegate(prompt):
        return call("background_agents_start_task", agent_name="payer", input=prompt.input, description="Pay.")

    model.script("payer", pay_for_input, "Paid.")
    model.script("thinker", lambda prompt: call("note", text=f"think {prompt.input}"), think)
    model.script("charger", call("charge"), "Gave up.")
    model.script("filer", lambda prompt: call("archive", document=next(iter(prompt.files))), "Filed.")
    model.script("remote", [call("transcribe"), call("Render")], lambda prompt: " ".join(prompt.results))
    model.script("greeter", lambda prompt: "Hello." if prompt.input == "hi" else pay_for_input(prompt), "Paid.")
    model.script("noter", lambda prompt: call("note", text=prompt.input), "Noted.")
    model.script("draft", lambda prompt: call("note", text=prompt.input), think)
    model.script("escalating", lambda prompt: call("payer", query=prompt.input), "Done.")
    model.script("waiting", delegate, call("background_agents_wait_for_first_completion", task_ids=[1]), "Done.")
    model.script("leaving", delegate, "Done.")
    app.add_provider("scripted", model)
    return app


async def leave_runs_waiting(app, client):
    async def all_are_waiting():
        waits = sorted(wait.key for wait in await app.events.waits())
        asking = {one.root_id for one in await app.approvals.list()}
        return (
            waits == ["paid:a", "paid:a", "paid:b", "paid:b", "paid:c", "paid:d", "tick"]
            and asking >= {"approved", "undecided", "escalating", "waiting", "leaving", "filing", "own"}
            and len(await app.approvals.list(run_id="branches")) == 3
            and {"charge", "transcribe"} <= set(logged())
            and await open_renders(client)
        )

    await app.start("payer", "approved", id="approved")
    await app.start("payer", "undecided", id="undecided", conversation="c")
    await app.start("thinker", "queued", id="queued", conversation="c", queue=True)
    await app.start("payment", "a", id="sent")
    await app.start("payment", "b", id="unsent")
    for name in ("items", "unserved", "branches", "escalating", "waiting", "leaving", "remote", "charger"):
        await app.start(name, name, id=name)
    await app.start("filer", "go", id="filing", files=[File(b"open", name="bill.txt")], tenant="acme", user="bob")
    await start_ticket(client)
    await eventually(all_are_waiting)
    await app.runs.get("leaving").result()


async def leave_a_rollout_running(app):
    """Leave four units that are counted and two that are open, which is too few for the step to pass."""

    async def are_counted():
        arms = (await app.rollouts.get("next")).arms
        return arms.current.units + arms.label.units == 4

    new = AgentDefinition(name="greeter", model="scripted:greeter", tools=["pay"], instructions="New.")
    await app.agents.apply([new], label="next")
    await app.rollouts.start("next", steps=[50], min_runs=ROLLOUT_MIN_RUNS, hold=0)
    await asyncio.gather(*(app.run("greeter", "hi") for _ in range(4)))
    for run_id in ("unit-1", "unit-2"):
        await (await app.start("greeter", run_id, id=run_id)).result(until="paused")
    await eventually(are_counted)


async def leave_cases_and_an_eval(app):
    """Save a cases file with a document and an approval, and leave an eval with one trial open and one not begun."""
    filed = await app.start("filer", "go", id="filed", files=[File(b"closed", name="bill.txt")])
    await filed.result(until="paused")
    await app.approvals.approve((await app.approvals.list(run_id="filed"))[0].id)
    await asyncio.gather(filed.result(), app.run("noter", "case 1"), app.run("noter", "case 2"))
    await app.evals.save("filer", "cases.yaml", from_runs=1)
    await app.agents.apply([AgentDefinition(name="noter", model="scripted:draft", tools=["note"])], label="draft")
    await app.evals.start("noter", label="draft", from_runs=2, concurrency=1)


async def leave_work_in_flight():
    thinking_about = []

    async def think_for_ever(prompt):
        thinking_about.append(prompt.input)
        await asyncio.Event().wait()

    async def has_started_to_sleep():
        return await app.events.waits(key="never")

    app = make_app(think_for_ever)
    await app._engine.database.upgrade()
    Path("definitions.yaml").write_text(DEFINITIONS)
    await app.agents.apply("definitions.yaml")
    async with app, app._engine.worker(grace=timedelta(0)), await own_worker(app, [Render], [transcribe]) as own:
        await leave_runs_waiting(app, own.client)
        await asyncio.gather(leave_a_rollout_running(app), leave_cases_and_an_eval(app))
        await app.start("thinker", "thinking", id="thinking")
        await eventually(lambda: len(set(thinking_about)) == 2)
        await app.start("sleeper", id="sleeping")
        await eventually(has_started_to_sleep)


async def approve_and_send_without_temporal():
    del os.environ["TEMPORAL_ADDRESS"]
    app = make_app("Unused.")
    [approval] = await app.approvals.list(run_id="approved")
    await app.approvals.approve(approval.id)
    await app.events.send("paid:a", "A")


if __name__ == "__main__":
    asyncio.run(leave_work_in_flight())
    asyncio.run(approve_and_send_without_temporal())
