"""An installation that release 0.1.0's own code has filled, and may still be using, is upgraded."""

from pathlib import Path

import pytest
from sqlalchemy import Engine, event, update

from retinue_registry.common.system import now
from retinue_registry.store.sql.tables import OutboxRow
from tests.compatibility import scenes
from tests.compatibility.own_workflow import own_worker, result_of_ticket
from tests.compatibility.record import RECORDINGS
from tests.compatibility.upgrades import released_worker_0_1
from tests.compatibility.upgrades.released_code import printed_json, running_on_release
from tests.support.dumps import dump
from tests.support.processes import Cli
from tests.support.refusals import refused
from tests.support.waiting import eventually


@pytest.fixture
async def released(settings, tmp_path):
    """Yield the process of release 0.1.0's worker. Its `runs` attribute holds the runs that it has printed."""
    async with running_on_release(
        "0.1.0", tmp_path, released_worker_0_1, RECORDINGS / "0.1.0/definitions.yaml"
    ) as process:
        process.runs = await printed_json(process)
        yield process


def as_released(value, released):
    """Return the value without the fields that were added after the release."""
    if isinstance(released, dict):
        return {name: as_released(value[name], old) for name, old in released.items() if name != "deadline_at"}
    return [as_released(*pair) for pair in zip(value, released, strict=True)] if isinstance(released, list) else value


async def interrupt_upgrade(app):
    def cut_off(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO retinue_charges"):
            raise ConnectionError("cut off")

    event.listen(Engine, "after_cursor_execute", cut_off)
    try:
        assert "cut off" in await refused("database_unavailable", app._engine.database.upgrade())
    finally:
        event.remove(Engine, "after_cursor_execute", cut_off)


@pytest.mark.slow
@pytest.mark.database
async def test_an_upgrade_loses_nothing_can_be_repeated_and_stops_old_workers_harmlessly(released, tmp_path):
    app, cli = scenes.make_app(), Cli(tmp_path)
    (await cli("db", "upgrade", RETINUE_ENCRYPTION_KEYS="")).refused("encryption_key_missing")
    await interrupt_upgrade(app)
    assert (await cli.ok("db", "upgrade", "--json")).json == {"changed": True}

    runs = await app.runs.list(limit=100)
    assert as_released([run.model_dump(mode="json") for run in runs], released.runs) == as_released(
        *[released.runs] * 2
    )
    assert {run.tenant for run in runs} == {None}
    assert [run.id for run in await app.runs.list(user="ann")] == ["ruled", "chat"]
    assert [run.id for run in await app.runs.list(error="step_failed", unresumed=True)] == ["failing~resume1"]
    assert sorted(one.step for one in await app.approvals.list(run_id="parked-flow")) == ["ask", "pay"]
    everything = [found for run in runs for found in run.walk()]
    by_user = {total.user: (total.runs, total.total_tokens) for total in await app.usage(by="user")}
    assert by_user == {
        user: (len(own := [run for run in everything if run.user == user]), sum(run.usage.total_tokens for run in own))
        for user in ("ann", None)
    }
    [quick] = [total for total in await app.usage(by="agent,version,model") if total.agent == "quick"]
    own = [run for run in everything if run.name == "quick"]
    assert (quick.version, quick.model, quick.runs) == (1, "scripted:quick", len(own))
    assert (quick.cost, quick.total_tokens) == (
        sum(run.usage.cost or 0 for run in own),
        sum(run.usage.total_tokens for run in own),
    )
    assert "'ann'" not in repr(await dump(app)).replace('"', "'")

    async with app:
        # The old worker is handed a tenant's run. It must not fail the run, or apply a tenantless rule to it.
        theirs = await app.start("payer", "go", tenant="acme")
        for approval in await app.approvals.list():
            await app.approvals.approve(approval.id)
        workflow = (await app._engine.client()).get_workflow_handle(theirs.id)

        async def was_tried():
            return any(
                event.HasField("workflow_task_started_event_attributes")
                for event in (await workflow.fetch_history()).events
            )

        await eventually(was_tried)
        await eventually(lambda: "retinue_runs.last_charged" in (tmp_path / "released.log").read_text())
        released.kill()

        async with app.worker():
            for run_id in ("parked-payer", "parked-escalating", "parked-flow", "talking", "queued"):
                assert (await app.runs.get(run_id).result()).status == "completed", run_id
            assert (await theirs.result(until="paused")).status == "awaiting_approval"
            assert (await app.run("payer", "go")).status == "completed"
            more = await app.run("quick", "more words", user="ann", conversation="ticket")
            assert (await app.runs.get(more.id).transcript())[0].text == "first words"


@pytest.mark.slow
@pytest.mark.database
async def test_runs_of_0_1_0_in_every_waiting_state_finish_on_the_new_code_and_pay_once_each(released, tmp_path):
    released.stdin.close()
    assert await released.wait() == 0
    await Cli(tmp_path).ok("db", "upgrade")
    app, called = scenes.make_app(), []
    released_worker_0_1.add_refunder(app)
    released_worker_0_1.add_thinker(app, "Thought.")

    @app.on("run.ended")
    def mail(event):
        called.append(("mail", event.run.id))

    @app.on("run.ended")
    def chat(event):
        called.append(("chat", event.run.id))

    # Skip the backoff of the event that the old worker could deliver to only one hook.
    await app._engine.database.write(lambda session: session.exec(update(OutboxRow).values(due_at=now())))
    waiting = {run.id for run in await app.runs.list(limit=100) if not all(one.status.ended for one in run.walk())}
    assert waiting == {
        "parked-payer",
        "parked-escalating",
        "parked-flow",
        "talking",
        "queued",
        "waiting",
        "leaving",
        "items",
        "thinking",
        "own",
    }

    async def approve_until_all_have_ended():
        for approval in await app.approvals.list():
            await app.approvals.approve(approval.id)
        runs = [one for run_id in waiting for one in (await app.runs.get(run_id).show()).walk()]
        return all(run.status.ended for run in runs) and runs

    async with app, app.worker(), await own_worker(app) as own:
        assert {run.status for run in await eventually(approve_until_all_have_ended)} == {"completed"}
        assert await result_of_ticket(own.client) == "Paid."
        assert (await (await app.start("refunder", "go")).result(until="paused")).output == "Refunded."
        await eventually(lambda: ("chat", "refunded") in called)
    assert ("mail", "refunded") not in called
    assert {"order": "A", "amount": 10} in [rule.args for rule in await app.approvals.rules()]
    approved = [one for one in await app.approvals.list(status="approved") if one.tool == "pay"]
    assert Path("paid.log").read_text().count("paid") == len(approved) == 14


@pytest.mark.slow
async def test_old_trees_are_cases_and_an_old_worker_runs_no_tool_of_a_trial(released, tmp_path):
    app, ran = scenes.make_app(), Path("paid.log")
    await app._engine.database.upgrade()
    paid_before, log = ran.read_text(), tmp_path / "released.log"

    sent = await app.runs.request("long", 3)
    assert (sent.model, sent.tools, len(sent.messages), "0.1.0" in sent.note) == ("scripted:long", None, 5, True)
    async with app:
        forked = await app.runs.fork("approved-payer", 1)

        async def was_tried():
            history = await (await app._engine.client()).get_workflow_handle(forked.id).fetch_history()
            return any(event.HasField("workflow_task_started_event_attributes") for event in history.events)

        await eventually(was_tried)
        await eventually(lambda: "retinue_runs.last_charged" in log.read_text())
        async with app.worker():
            # The old worker still takes tasks and fails them. A task that it holds is retried once it is gone.
            started = [await app.evals.start(name, from_runs=5) for name in ("flow", "escalating", "long", "quick")]
            released.kill()
            results = [await app.evals.result(one.id) for one in started]
            assert (await forked.result()).output == "Paid."

    assert [(case.outcome, case.changed) for result in results for case in result.cases] == [("passed", False)] * 4
    assert ran.read_text() == paid_before
