"""An installation that release 0.2.0's own code has filled is upgraded."""

import asyncio
import os
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine
from temporalio.client import Client
from temporalio.worker import Worker

from retinue_registry.records.recordings import RecordedCall
from retinue_registry.store.sql import engines
from tests.compatibility.own_workflow import own_worker, result_of_ticket
from tests.compatibility.upgrades import released_calls_0_2, released_worker_0_2
from tests.compatibility.upgrades.released_code import printed_json, running_on_release
from tests.support.dumps import dump
from tests.support.refusals import refused
from tests.support.waiting import eventually


def as_replayed(fields):
    """Return a recorded call as a cases file with these fields loads it, without what 0.2.0 could not show."""
    call = RecordedCall.model_validate(fields)
    return call.model_dump(exclude={"optional", "callees", *(["is_json"] if call.edited_args else [])})


def run_ids_to_wake_in_0_2():
    """Return the ids of the runs that each of release 0.2.0's two columns asks to wake."""
    engine = create_engine(engines.parse_url(os.environ["RETINUE_DATABASE_URL"]), poolclass=NullPool)
    queries = [
        "SELECT id FROM retinue_runs WHERE wake_requested_at IS NOT NULL",
        "SELECT run_id FROM retinue_event_waits WHERE sent_at IS NOT NULL",
    ]
    with engine.connect() as connection:
        return [set(connection.exec_driver_sql(query).scalars()) for query in queries]


async def outputs_of_ended_runs(app):
    """Return the output of each root run that has ended, after checking that all its runs that have ended completed."""
    ended = [run for run in await app.runs.list(limit=200) if run.status.ended]
    assert [(one.id, one.error) for run in ended for one in run.walk() if one.error] == []
    return {run.id: run.output for run in ended}


async def finish_the_runs_of_0_2(app):
    """Give each waiting run what it waits for. Runs that need nothing more have to go on by themselves first."""
    going_on = {"approved", "sent", "queued", "thinking", "sleeping", "charger"}
    waiting = {"undecided", "unsent", "items", "branches", "escalating", "waiting", "filing", "own"}
    waiting |= {"remote", "unserved", "unit-1", "unit-2"}

    async def went_on():
        return going_on <= set(await outputs_of_ended_runs(app)) and "after a" in released_worker_0_2.logged()

    async def approve_until_all_have_ended():
        for approval in await app.approvals.list():
            await app.approvals.approve(approval.id, answer={"count": 2} if approval.question else None)
        trees = [await app.runs.get(run_id).show() for run_id in (*waiting, "leaving")]
        return all(run.status.ended for tree in trees for run in tree.walk())

    await eventually(went_on)
    assert waiting.isdisjoint(await outputs_of_ended_runs(app))
    without_key = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with (
        await own_worker(app, [released_worker_0_2.Render]) as own,
        Worker(without_key, task_queue="unserved", activities=[released_worker_0_2.translate]),
    ):
        for letter in "bcd":
            await app.events.send(f"paid:{letter}", letter.upper())
        await own.client.get_async_activity_handle(task_token=Path("transcribe.token").read_bytes()).complete("words")
        [render] = await released_worker_0_2.open_renders(own.client)
        await own.client.get_workflow_handle(render).signal("finish", "picture")
        await eventually(approve_until_all_have_ended)
        assert await result_of_ticket(own.client) == "Paid."

    outputs = await outputs_of_ended_runs(app)
    assert {run_id: outputs[run_id] for run_id in (*going_on, *waiting)} == {
        **dict.fromkeys(["approved", "undecided", "own", "unit-1", "unit-2"], "Paid."),
        **dict.fromkeys(["queued", "thinking", "sleeping"], "Thought."),
        **dict.fromkeys(["escalating", "waiting"], "Done."),
        **dict.fromkeys(["branches", "unserved"], "noted"),
        "sent": "A",
        "unsent": "B",
        "items": ["noted"] * 4,
        "charger": "Gave up.",
        "filing": "Filed.",
        "remote": "words picture",
    }
    assert [(one.tool, one.run_id) for one in await app.calls.list(status="unknown")] == [("charge", "charger")]

    # The conversation went on while its first run waited, and that run then came back at the conversation's end.
    [approval] = await app.approvals.list(run_id="undecided", status="approved")
    _, _, note, _, answer, result, *_ = await app.runs.get("undecided").transcript()
    assert (approval.id in note.text, answer.text, result.notice) == (True, "Thought.", True)

    for run_id, text in [("filed", b"closed"), ("filing", b"open")]:
        run = app.runs.get(run_id)
        files = {info.name: (await run.file(info.handle)).data for info in await run.files()}
        assert files == {"bill.txt": text, "copy.txt": text.upper()}


async def finish_the_rollout_of_0_2(app):
    async def arms_have_every_unit():
        arms, runs = (await app.rollouts.get("next")).arms, await app.runs.list(name="greeter")
        return Counter({None: arms.current.units, "next": arms.label.units}) == Counter(run.label for run in runs)

    async def is_released():
        return (await app.agents.get("greeter")).definition.instructions == "New."

    await eventually(arms_have_every_unit)
    rollout = await app.rollouts.get("next")
    assert (rollout.status, rollout.arms.current.requests + rollout.arms.label.requests) == ("running", 2)
    missing = released_worker_0_2.ROLLOUT_MIN_RUNS - rollout.arms.label.units
    while missing:
        missing -= (await app.run("greeter", "hi")).label == "next"
    await eventually(is_released)


async def finish_the_evals_of_0_2(app):
    [in_flight] = await app.evals.list()
    result = await app.evals.result(in_flight.id)
    assert [(case.outcome, case.changed) for case in result.cases] == [("passed", True)] * 2
    assert sum(run.trial for run in await app.runs.list(name="noter", trials=True)) == 2
    saved = await app.eval("filer", cases="cases.yaml")
    assert [(case.outcome, case.changed) for case in saved.cases] == [("passed", False)]


async def finish_the_schedule_of_0_2(app):
    """The schedule's first run still waits, so every start until now was skipped."""

    async def has_run_again():
        return len(await app.runs.list(name="ticking", status="completed")) > 1

    assert [run.schedule for run in await app.runs.list(name="ticking")] == ["tick"]
    await app.events.send("tick")
    await eventually(has_run_again)
    await app.schedules.pause("tick")


@pytest.mark.slow
@pytest.mark.database
@pytest.mark.sweeper
async def test_everything_that_0_2_0_left_in_flight_finishes_and_runs_each_tool_once(settings, tmp_path):
    async with running_on_release("0.2.0", tmp_path, released_worker_0_2) as process:
        assert await process.wait() == 0, Path("released.log").read_text()
    decided, sent = await asyncio.to_thread(run_ids_to_wake_in_0_2)
    assert ("approved" in decided, sent) == (True, {"sent", "items"})

    app = released_worker_0_2.make_app(think="Thought.", in_the_clear=True)
    assert await app._engine.database.upgrade()
    assert await app.check() == []

    async def each_scheduled_run_has_noted_once():
        runs = await app.runs.list(name="ticking")
        return all(run.status.ended for run in runs) and released_worker_0_2.logged().count("tick") == len(runs)

    async with app, app.worker():
        await finish_the_runs_of_0_2(app)
        await asyncio.gather(
            finish_the_rollout_of_0_2(app), finish_the_evals_of_0_2(app), finish_the_schedule_of_0_2(app)
        )
        await eventually(each_scheduled_run_has_noted_once)

    # The queued run calls no tool, because the scripted model counts the earlier turns of its conversation.
    paid = ["approved", "undecided", "escalating", "waiting", "leaving", "branches", "step", "own", "unit-1", "unit-2"]
    assert sorted(line for line in released_worker_0_2.logged() if line != "tick") == sorted(
        [
            *(f"pay {order}" for order in paid),
            *("before a", "before b", "before d", "after a", "after b", "after c", "after d", "branches branches"),
            *("think thinking", "think sleeping", "case 1", "case 2", "archive open", "archive closed"),
            *("charge", "transcribe", "translate"),
        ]
    )


@pytest.mark.slow
@pytest.mark.database
@pytest.mark.sweeper
async def test_the_calls_of_0_2_0_get_records_and_those_that_wait_run_on_their_approval(settings, tmp_path):
    async with running_on_release("0.2.0", tmp_path, released_calls_0_2) as process:
        recorded = await printed_json(process)
    app = released_calls_0_2.make_app()
    await app._engine.database.upgrade()

    calls = defaultdict(list)
    for one in reversed(await app.calls.list()):
        calls[one.run_id].append(one)
    expected = {
        "mixed": ["crash failed", "hang unknown", *["note completed"] * 2, *["note refused"] * 2],
        "caller~1-payer": ["pay refused"],
        "remote": ["9s.reply completed"],
        "charging": ["hang unknown"],
        "retrying": ["fail_once completed", "fail_once failed"],
        "rejected": ["pay refused"],
        "edited": ["pay completed"],
        "cancelled": [],
        "cancelled~resume1": ["pay waiting"],
        "again~resume1": ["pay waiting"],
        "pruned": [],
        "kept": ["note completed"],
        "pending-remote_payer": ["9bank.reply waiting"],
        "approved-paying": ["pay waiting"],
    }
    assert {run_id: sorted(f"{one.tool} {one.status}" for one in calls[run_id]) for run_id in expected} == expected
    [edited], [rejected] = calls["edited"], calls["rejected"]
    assert (edited.proposed_args, edited.args, edited.result) == ({"amount": 1}, {"amount": 2}, {"paid": 2})
    assert (rejected.decided_by, rejected.error.code) == ("ann", "not_approved")
    assert {"text": released_calls_0_2.LONG} in [one.args for one in await app.calls.list(tenant="acme", user="bob")]
    assert "forbidden" not in repr(await dump(app))
    assert [len(recorded[f"{name}~resume1"]) for name in ("resumed", "repeated", "nested")] == [3, 3, 5]
    for run_id, now_recorded in (await released_calls_0_2.recordings(app, recorded)).items():
        assert list(map(as_replayed, now_recorded)) == list(map(as_replayed, recorded[run_id]))
    assert await app.check() == []

    async def all_have_ended():
        return all(run.status.ended for run in await app.runs.list(limit=100, trials=True))

    waiting, asked = await app.approvals.list(), await app.approvals.count(status=None)
    assert all([(await app.approvals.get(one.id)).context.input for one in waiting])
    async with app, app.worker():
        in_flight = await app.evals.result((await app.evals.list())[0].id)
        assert {case.name: case.outcome for case in in_flight.cases} == {"edited": "repeated", "rejected": "repeated"}
        assert calls["charging"][0].id in await refused("outcome_unknown", app.runs.resume("charging"))
        for approval in waiting:
            await app.approvals.approve(approval.id)
        await eventually(all_have_ended)

    assert (len(waiting), await app.approvals.count(status=None)) == (6, asked)
    for approval in await app.approvals.list(status="approved"):
        assert (await app.calls.get(approval.call_id)).status == "completed", approval.run_id
        assert [vote.by for vote in approval.votes] == ([] if approval.rule_id else [approval.decided_by])
    assert Counter(Path("paid.log").read_text().split()) == {"1": 3, "2": 1, "3": 2, "4": 2, "5": 1}
