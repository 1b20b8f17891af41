"""Which recorded call a trial's call gets, and that a trial touches nothing."""

import json
import sys
from datetime import timedelta

import pytest

from retinue.testing import call
from retinue_activities.runtime.failures import retryable
from retinue_activities.tool_calls.replay import Replay
from tests.support import mcp_server
from tests.support.dumps import dump
from tests.support.provider import fail
from tests.support.refusals import refused
from tests.support.scripts import heard, report, start, task
from tests.support.waiting import eventually


async def take_touched(shop, touched):
    """Wait until the hooks have received every event so far, and then return and clear `touched`."""

    async def all_delivered():
        tables = await dump(shop.app)
        return not (tables["retinue_notices"] or tables["retinue_deliveries"])

    await eventually(all_delivered)
    found, touched[:] = [*touched], []
    return found


async def fork(shop, run, turn=1, **options):
    return await (await shop.app.runs.fork(run.id, turn, **options)).result()


async def fork_as(shop, run, *steps, **fields):
    """Fork the run at its first turn, on a new version whose model follows these steps."""
    return await fork(shop, run, version=(await shop.app.agents.save(shop.priced(run.name, *steps, **fields))).version)


@pytest.mark.slow
async def test_a_flow_with_agents_tasks_approvals_and_questions_touches_nothing(shop, touched, mode):
    await shop.app.agents.save(shop.priced("payer", call("pay", to="ann"), report))
    await shop.caller("boss", "leaf", "payer", mode=mode, approvals="escalate")
    items = {"name": "each", "for_each": [1, 2, 3], "concurrency": 3, "steps": [{"name": "take", "tool": "number"}]}
    await shop.flow(
        "f",
        {"name": "work", "agent": "boss", "input": "{{ input.order }}"},
        items,
        {"name": "sure", "ask": "Send {{ steps.work.output }}?"},
        output=["{{ steps.work.output }}", "{{ steps.each.output }}", "{{ steps.sure.by }}"],
    )
    handle = await shop.start("f", {"order": "A-1"}, tenant="acme", user="ann")
    await shop.app.approvals.approve((await shop.pending(handle))[0].id, args={"to": "bob"})
    await shop.tree_when(handle, lambda run: len(run.steps) == 3)
    await shop.app.approvals.approve((await shop.pending(handle))[0].id, by="carol")
    original = await handle.result()
    await shop.app.quotas.set(tenant="acme", max_runs=1, max_cost=0.01)
    await take_touched(shop, touched)
    usage = await shop.app.usage()

    [case] = (await shop.app.eval("f", from_runs=5)).cases
    trial = await shop.app.runs.get(case.run_id).show()

    assert (case.outcome, case.changed, trial.output, trial.user) == ("repeated", False, original.output, "ann")
    assert "paid bob" in trial.output[0]
    assert await take_touched(shop, touched) == []
    assert len(await shop.app.approvals.list(status=None)) == 2
    assert [run.id for run in await shop.app.runs.list()] == [original.id]
    assert [run.trial for run in await shop.app.runs.list(trials=True)] == [True, False]
    assert await shop.app.usage() == [*usage, usage[0].model_copy(update={"trial": True})]
    assert (await shop.app.quotas.list())[0].used.runs == 1


@pytest.mark.slow
async def test_an_mcp_server_is_not_reached_at_all(shop):
    shop.app.add_mcp_server("files", command=[sys.executable, mcp_server.__file__])
    await shop.agent("reader", call("files_read", path="a"), report, tools=["files.*"])
    original = await shop.run("reader")
    await shop.app._tools.disconnect()
    shop.app._tools.servers["files"] = server = shop.app._tools.servers["files"].replaced_by(None)

    trial = await fork_as(shop, original, call("files_read", lines=1, path="a"), report, tools=["files.read"])

    assert heard(trial) == heard(original)
    assert "_connection" not in vars(server)
    assert shop.provider.requests[-1].tools == {"files_read": "Read a file."}


async def test_arguments_are_matched_as_they_are_validated(shop):
    original = await shop.run("leaf", "A")
    for args in ({"limit": 10, "order": "A"}, {"order": "A", "limit": "10"}):
        trial = await fork_as(shop, original, [call("number"), call("look_up", **args)], report)
        assert heard(trial) == heard(original)[::-1]


@pytest.mark.database
async def test_two_attempts_of_one_call_get_the_same_result(shop, monkeypatch):
    original, outcome, attempts = await shop.run("leaf", "A"), Replay.outcome, []

    async def lose_the_first_reply(self):
        found = await outcome(self)
        attempts.append(self.call.key)
        if attempts.count(self.call.key) == 1:
            raise retryable("lost", "The attempt was lost after it took its recorded call.", timedelta(milliseconds=1))
        return found

    monkeypatch.setattr(Replay, "outcome", lose_the_first_reply)
    assert (heard(await fork(shop, original)), len(attempts)) == (heard(original), 4)


@pytest.mark.slow
async def test_equal_calls_get_their_results_in_order(shop):
    def everything(request):
        return json.dumps([message.text for message in request.messages if message.role == "tool"])

    await shop.app.agents.save(shop.priced("taker", [call("number")] * 5, call("number"), call("number"), everything))
    original = await shop.run("taker")

    assert heard(await fork(shop, original)) == heard(await fork(shop, original, 3)) == heard(original)
    assert heard(await fork_as(shop, original, *[call("number")] * 7, everything)) == heard(original)
    error = (await fork_as(shop, original, [call("number")] * 8, everything)).error
    assert (error.code, "an earlier call has had its result" in error.message) == ("trial_diverged", True)


@pytest.mark.slow
async def test_a_call_with_no_match_ends_the_whole_trial_and_shows_both_calls(shop, touched, mode):
    await shop.caller("top", "leaf", mode=mode)
    original = await shop.run("top", "A-17")
    await shop.app.agents.apply([shop.priced("leaf", call("look_up", order="A-71"), report)], label="next")
    await take_touched(shop, touched)

    trial = await fork(shop, original, label="next")

    assert (trial.status, trial.error.code, trial.label) == ("failed", "trial_diverged", "next")
    assert 'look_up({"order": "A-71"})' in trial.error.message
    assert 'look_up({"order": "A-17"})' in trial.error.message
    assert await take_touched(shop, touched) == []


async def test_only_a_read_only_tool_runs_live_and_only_with_no_match(shop, touched):
    await shop.app.agents.save(shop.priced("seeker", call("search", text="a"), report))
    original = await shop.run("seeker")
    await take_touched(shop, touched)

    trial = await fork_as(shop, original, [call("search", text="a"), call("search", text="b")], report)
    assert (heard(trial), await take_touched(shop, touched)) == (["found a", "found b"], ["authorize", "search"])
    assert (await fork_as(shop, original, call("pay", to="me"), report)).error.code == "trial_diverged"
    assert (await take_touched(shop, touched), await shop.app.approvals.list(status=None)) == ([], [])


async def test_a_denial_is_replayed_and_invalid_arguments_are_refused_as_ever(shop):
    original = await shop.run("leaf", "secret")
    denied, invalid = heard(await fork_as(shop, original, [call("look_up", order="secret"), call("look_up")], report))
    assert (denied, "are invalid" in invalid) == (heard(original)[0], True)


async def test_a_callee_that_may_no_longer_ask_fails_as_it_would(shop):
    await shop.app.agents.save(shop.priced("payer", call("pay", to="ann"), report))
    await shop.caller("boss", "payer", approvals="escalate")
    handle = await shop.start("boss")
    await shop.app.approvals.approve((await shop.pending(handle))[0].id)
    original = await handle.result()
    await shop.caller("boss", "payer")

    assert (await fork(shop, original, version="latest")).children[0].error.code == "sub_agent_approval_refused"


async def test_a_resumed_trial_is_a_trial(shop, touched):
    original = await shop.run("top")
    broken = shop.priced("leaf", call("number"), fail(400))
    await shop.app.agents.apply([broken], label="next")
    await take_touched(shop, touched)
    failed = await fork(shop, original.children[0], label="next")
    shop.provider.script(broken.model.model, call("number"), call("look_up", order="go"), report)

    resumed = await (await shop.app.runs.resume(failed.id)).result()

    assert (resumed.trial, heard(resumed)) == (True, heard(original.children[0])[:1])
    assert await take_touched(shop, touched) == []


@pytest.mark.database
async def test_a_fork_of_a_callee_continues_from_its_turn_and_outlives_the_original(shop):
    original = await shop.run("top", "A", conversation="c")
    callee, before = original.children[0], len(shop.provider.requests)

    forked = await fork(shop, callee, 2)

    assert (forked.forked_from, forked.parent_id, forked.conversation, forked.output) == (
        callee.id,
        None,
        None,
        callee.output,
    )
    assert [request.messages for request in shop.provider.requests[before:]] == [
        shop.provider.requests_to("leaf")[1].messages
    ]
    assert await shop.app.runs.get(original.id).show() == original
    transcript = await shop.app.runs.get(callee.id).transcript()
    assert await shop.app.runs.prune(conversation="c") == 1
    assert await shop.app.runs.get(forked.id).transcript() == transcript


@pytest.mark.slow
async def test_a_fork_has_the_tasks_that_were_started_before_its_turn(shop):
    wait = task("wait_for_first_completion", task_ids=[1])
    steps = [start("leaf", "A"), wait, [task("get_task_results", task_id=1), task("get_all_tasks")], report]
    await shop.agent("boss", *steps, callable_agents=["leaf"])
    original = await shop.run("boss")

    from_start, from_later = await fork(shop, original, 1), await fork(shop, original, 3)

    assert heard(from_start) == heard(from_later) == heard(original)
    assert (len(from_start.children), len(from_later.children)) == (1, 0)


async def test_a_live_fork_runs_its_tools_with_new_keys_and_new_approvals(shop):
    shop.app.tool(name="charge", approval=True)(lambda ctx: ctx.idempotency_key)
    await shop.tool_user("charger", "charge")
    outputs = []
    for start_run in (
        lambda: shop.start("charger", id=shop.id("one")),
        lambda: shop.app.runs.fork(shop.id("one"), 1, live=True),
    ):
        await shop.app.approvals.approve((await shop.pending(handle := await start_run()))[0].id)
        outputs += heard(await handle.result())

    assert len(set(outputs)) == len(await shop.app.runs.list()) == 2


async def test_a_fork_that_makes_no_sense_starts_nothing(shop):
    run = await shop.run("leaf")
    for code, turn, options in [
        ("unknown_turn", 3, {}),
        ("invalid_input", 0, {}),
        ("invalid_input", 1, {"version": 1, "label": "next"}),
        ("invalid_input", 1, {"live": "no"}),
        ("unknown_label", 1, {"label": "next"}),
        ("callable_agent_version_not_found", 1, {"version": 7}),
    ]:
        await refused(code, shop.app.runs.fork(run.id, turn, **options))
    assert len(await shop.app.runs.list(trials=True)) == 1
