"""A script that runs on the code of release 0.2.0, and makes tool calls that end in every way.

It prints the recording that the release makes of each tree that has ended. It leaves some requests open.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from retinue import Retinue, ToolError
from retinue.testing import ScriptedModel, call
from retinue_activities.trials.recording import case_of
from retinue_registry.common.names import portable_tool_name, shown_tool_name
from retinue_registry.definitions.budget import Budget
from tests.support import mcp_raw_server
from tests.support.waiting import eventually

LONG = "x" * 20_000
DEFINITIONS = """
- {name: mixed, model: "scripted:mixed", tools: [note, crash, hang, pay]}
- {name: payer, model: "scripted:payer", tools: [pay]}
- {name: noter, model: "scripted:noter", tools: [note]}
- {name: caller, model: "scripted:caller", callable_agents: [payer], sub_agents: {call_mode: tool}}
- {name: remote, model: "scripted:remote", tools: ["9s.*"]}
- {name: remote_payer, model: "scripted:remote_payer", tools: ["9bank.*"]}
- {kind: flow, name: charging, steps: [{name: charge, tool: hang}]}
- {kind: flow, name: paying, steps: [{name: pay, tool: pay, args: {amount: 3}}]}
- {kind: flow, name: retrying, steps: [{name: try, tool: fail_once, args: {key: "{{ input }}"}, retries: 1}]}
- kind: flow
  name: staged
  steps:
    - {name: first, tool: note, args: {text: first}}
    - {name: ask, agent: noter, input: go}
    - {name: last, tool: fail_once, args: {key: "{{ input }}"}}
- kind: flow
  name: nested
  steps:
    - {name: inner, flow: staged, input: inner, retries: 1}
    - {name: outer, tool: fail_once, args: {key: outer}}
- kind: flow
  name: pay_then_fail
  steps: [{name: pay, tool: pay, args: {amount: 4}}, {name: last, tool: fail_once, args: {key: after-pay}}]
"""


def tool_name_for_model(name):
    return portable_tool_name(shown_tool_name(name))


def note(text: str):
    return {"length": len(text)}


def pay(amount: int):
    with Path("paid.log").open("a") as log:
        print(amount, file=log)
    return {"paid": amount}


def crash():
    raise ValueError("Broken.")


async def hang():
    await asyncio.Event().wait()


def fail_once(key: str):
    if not (marker := Path(f"{key}.failed")).exists():
        marker.touch()
        raise ToolError("Not yet.")
    return "done"


async def is_allowed(ctx, call):
    """An authorizer has its tool's timeout. A blocking one runs in a thread, which can take longer than `hang` has."""
    return call.args.get("text") != "forbidden"


def make_app():
    app, model = Retinue(), ScriptedModel()
    for function in (note, crash, fail_once):
        app.tool(function)
    app.tool(hang, timeout=0.05)
    app.tool(pay, approval=True, expires=None)
    app.authorize(is_allowed)
    # A model sees a name that starts with a digit in another form, from which the name cannot be worked out.
    server = [sys.executable, mcp_raw_server.__file__]
    app.add_mcp_server("9s", command=server)
    app.add_mcp_server("9bank", command=server, approval=True)
    first = [call("note", text=LONG), call("crash"), call("hang"), call("note", wrong=1), call("nothing")]
    model.script("mixed", first, call("note", text="second"), call("note", text="forbidden"), "Done.")
    model.script("payer", call("pay", amount=1), "Paid.")
    model.script("noter", lambda prompt: call("note", text="hi") if prompt.turn % 2 else "Noted.")
    model.script("caller", call("payer", query="go"), "Done.")
    model.script("remote", call(tool_name_for_model("9s.reply"), size=2), "Done.")
    model.script("remote_payer", call(tool_name_for_model("9bank.reply"), size=3), "Done.")
    app.add_provider("scripted", model)
    return app


async def recordings(app, run_ids):
    """Return the calls that an eval would replay for each of these root runs, with the names that a model sees."""
    found = {}
    for run_id in run_ids:
        calls = (await app._engine.database.read(case_of, run_id, Budget())).metadata.recording.calls
        found[run_id] = [one.model_dump(mode="json") | {"tool": tool_name_for_model(one.tool)} for one in calls]
    return found


async def play(app):
    async def request_of(handle):
        return (await eventually(lambda: app.approvals.list(run_id=handle.id)))[0].id

    async def decided(name, run_id, decide, **decision):
        handle = await app.start(name, "go", id=run_id)
        await decide(await request_of(handle), by="ann", **decision)
        return await handle.result()

    async def resumed(name, run_id, **options):
        await app.run(name, run_id, id=run_id)
        await (await app.runs.resume(run_id, **options)).result()

    async def cancelled_and_resumed():
        await request_of(handle := await app.start("payer", "go", id="cancelled"))
        await handle.cancel()
        await handle.result()
        await request_of(await app.runs.resume("cancelled"))

    async def paying_again():
        await decided("pay_then_fail", "again", app.approvals.approve)
        await request_of(await app.runs.resume("again", from_step="pay"))

    async def forked():
        await decided("payer", "edited", app.approvals.approve, args={"amount": 2})
        await request_of(await app.runs.fork("edited", 1, live=True))

    async def pruned():
        await app.run("noter", "go", id="pruned", conversation="c", metadata={"old": "yes"}, user="gone")
        await app.run("noter", "go", id="kept", conversation="c", user="gone")
        await app.runs.prune(before=(await app.runs.get("kept").show()).created_at, user="gone")

    await asyncio.gather(
        app.run("mixed", "go", id="mixed", tenant="acme", user="bob"),
        app.run("caller", "go", id="caller"),
        app.run("remote", "go", id="remote"),
        app.run("charging", id="charging"),
        app.run("retrying", "retrying", id="retrying"),
        decided("payer", "rejected", app.approvals.reject, reason="Fraud."),
        resumed("staged", "resumed"),
        resumed("staged", "repeated", from_step="ask"),
        resumed("nested", "nested"),
        cancelled_and_resumed(),
        paying_again(),
        forked(),
        pruned(),
    )
    for name in ("payer", "paying", "remote_payer"):
        for state in ("pending", "approved"):
            await request_of(await app.start(name, "go", id=f"{state}-{name}"))


async def main():
    app = make_app()
    await app._engine.database.upgrade()
    Path("definitions.yaml").write_text(DEFINITIONS)
    await app.agents.apply("definitions.yaml")
    async with app, app.worker():
        await play(app)
    async with app:
        await app.evals.start("payer", from_runs=5)  # No worker takes it before the upgrade.
    del os.environ["TEMPORAL_ADDRESS"]
    app = make_app()
    for approval in await app.approvals.list():
        if approval.run_id.startswith("approved-"):
            await app.approvals.approve(approval.id, args={"amount": 5} if approval.agent == "payer" else None)
    ended = [run.id for run in await app.runs.list(limit=100, unresumed=True) if run.status.ended]
    print(json.dumps(await recordings(app, ended)))


if __name__ == "__main__":
    asyncio.run(main())
