"""Calls over HTTP, in the console and on the command line."""

import csv
import io
import re

import pytest

from retinue._operations import calls
from tests.calls.bank import pay
from tests.support.steps import each
from tests.support.web import hidden_fields, refusal

pytestmark = pytest.mark.usefixtures("bank")


async def test_the_api_lists_and_resolves_calls(api, lost):
    first = (await api.get("/api/calls", params={"agent": "f@1", "limit": 1})).json()
    [completed] = (await api.get("/api/calls", params={"after": first["next"]})).json()["items"]

    assert first["items"] == [(await api.get(f"/api/calls/{lost.id}")).json()] == [lost.model_dump(mode="json")]
    assert (await api.get("/api/calls", params={"agent": "f@2"})).json()["items"] == []
    assert refusal(await api.post(f"/api/calls/{completed['id']}/resolve", json={"ran": True})) == (
        409,
        "call_not_unknown",
    )
    assert (await api.post("/api/calls/resolve", json={"tool": "pay", "ran": True, "result": 7})).json() == [
        {"id": lost.id, "error": None}
    ]
    assert (await api.get(f"/api/calls/{lost.id}")).json()["result"] == 7


async def test_a_filter_that_is_not_understood_is_refused(api):
    for path in ("runs", "calls", "approvals", "approvals/count"):
        assert refusal(await api.get(f"/api/{path}", params={"tennant": "acme"})) == (422, "invalid_field")
    for path in ("runs?name=f@1&version=2", "runs?name=f@a&label=b", "runs?name=f@", "calls?agent=f@x"):
        assert (await api.get(f"/api/{path}")).status_code == 422, path
    assert refusal(await api.get("/api/calls?format=csv&run_id=none")) == (404, "unknown_run")


@pytest.mark.slow
@pytest.mark.database
async def test_the_csv_has_all_calls_and_no_formula(flows, api, cli, monkeypatch):
    monkeypatch.setattr(calls, "_CALLS_PER_READ", 2)
    values = ["=1+1", "bob\r=1+1", "ann;=1+1", 'a;" @b', "plain, -text"]
    await flows.flow("f", each("all", values, {"name": "one", "tool": "echo", "args": {"value": "{{ item }}"}}))
    await flows.run("f")

    text = (await api.get("/api/calls", params={"format": "csv", "limit": 1})).text

    assert (await cli.ok("calls", "list", "--csv")).out == text
    assert {row["result"] for row in csv.DictReader(io.StringIO(text, newline=""))} == {
        *("'=1+1", "bob\r'=1+1", "ann;'=1+1", "a;'\" @b", "plain, -text")
    }
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
        assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []


@pytest.mark.slow
async def test_the_command_lists_shows_and_resolves_calls(app, cli, lost):
    listed = (await cli.ok("calls", "list", "--run", lost.run_id, "--status", "unknown", "--writes")).out
    (await cli("calls", "resolve", lost.id, "--ran", "--not-run")).refused("invalid_input")
    (await cli("calls", "resolve", "--tool", "pay", "--ran")).refused("not_confirmed")
    await cli.ok("calls", "resolve", lost.id, "--ran", "--result", '{"receipt": 9}', "--by", "ann")
    shown = (await cli.ok("calls", "show", lost.id)).out

    assert re.findall(r"pay\(.*\)", listed) == ['pay({"amount": 2})']
    assert "completed, as ann has resolved" in shown
    assert '{"receipt": 9}' in shown


async def test_a_result_that_is_typed_in_the_console_keeps_its_digits(app, api, lost):
    await api.post(f"/calls/{lost.id}/resolve", data={"ran": "true", "result": "[1.123456789012345678]"})
    assert str((await app.calls.get(lost.id)).result[0]) == "1.123456789012345678"
    assert "1.123456789012345678" in (await api.get(f"/calls/{lost.id}")).text


async def test_the_console_leads_from_a_blocked_resume_to_the_call_that_blocks_it(app, api, lost):
    refused = await api.post(f"/runs/{lost.run_id}/resume")
    mistyped = await api.post(f"/calls/{lost.id}/resolve", data={"ran": "true", "result": "{receipt"})
    await api.post(f"/calls/{lost.id}/resolve", data={"ran": "false", "result": ""})

    assert (refused.status_code, f'href="/calls/{lost.id}">Resolve<' in refused.text) == (409, True)
    assert (mistyped.status_code, "{receipt</textarea>" in mistyped.text) == (422, True)
    assert lost.id in (await api.get("/calls", params={"status": "refused", "tool": ""})).text


@pytest.mark.slow
async def test_a_warning_is_shown_wherever_its_request_can_be_decided(flows, api, cli):
    await flows.flow("f", pay("refund", 5, "refund"))
    run = await flows.run("f")
    await flows.app.approvals.reject((await flows.app.approvals.list())[0].id)
    run = await flows.resume(await flows.proceed(run), from_step="refund")
    [request] = await flows.app.approvals.list()

    for path in ("/", f"/approvals/{request.id}", f"/many/approvals?id={request.id}", f"/runs/{run.id}"):
        assert "rejected_before" in (await api.get(path)).text, path
    for arguments in (["list"], ["show", request.id], ["approve", "--run", run.id]):
        result = await cli("approvals", *arguments)
        assert "rejected_before" in result.out + result.err, arguments


async def test_a_filter_says_when_only_callees_match(flows, api, cli):
    await flows.flow("inner", pay("refund", 5, "refund"))
    await flows.flow("f", {"name": "sub", "flow": "inner"})
    await flows.run("f")

    for name, is_said in [("inner@1", True), ("inner@2", False)]:
        assert ("Only callees" in (await api.get("/runs", params={"name": name, "callees": ""})).text) == is_said
        assert ("Only callees" in (await cli.ok("runs", "list", "--name", name)).err) == is_said
    assert "Only callees" in (await cli.ok("runs", "cancel", "--name", "inner")).err


async def test_a_confirmation_cancels_only_the_runs_that_it_counted(flows, api, cli):
    await flows.flow("f", pay("refund", 5, "refund"))
    counted, later = await flows.run("f"), await flows.start("f")
    question = await api.get("/many/runs/cancel", params={"status": "awaiting_approval"})
    await flows.proceed(later)
    await api.post("/many/runs/cancel", data=hidden_fields(question))

    shown = [(await cli.ok("runs", "show", run.id)).out for run in (counted, later)]
    assert [("A cancel is pending" in text, "No worker is polling" in text) for text in shown] == [
        (True, True),
        (False, True),
    ]


async def test_a_failed_step_is_shown_while_other_items_wait(flows, api, cli):
    crash = {"name": "check", "fail": "No such order.", "when": "{{ item == 2 }}"}
    await flows.flow("f", each("all", [1, 2], crash, pay("refund", 5, "refund"), concurrency=2))
    run = await flows.run("f")

    assert run.status == "awaiting_approval"
    assert re.search(r"check\[1\] has failed: .*No such order", (await cli.ok("runs", "show", run.id)).out)
    assert "check[1]</strong></a> has failed" in (await api.get(f"/runs/{run.id}")).text


@pytest.fixture
async def bad_request(flows):
    """A pending request of f@2, which is the current version and has made one write."""
    await flows.flow("f", pay("refund", 70, "refund"))
    await flows.flow("f", pay("fee", 1), pay("refund", 7000, "refund"))
    await flows.run("f")
    return (await flows.app.approvals.list())[0]


async def test_the_command_recalls_a_version_after_showing_what_it_stops(api, cli, bad_request):
    (cli.folder / "app.py").write_text(
        "import retinue\napp = retinue.Retinue()\napp.tool(name='refund')(lambda amount: 0)"
    )
    cli.environment["RETINUE_APP"] = "app.py"
    assert refusal(await api.post("/api/flows/f@2/recall")) == (409, "version_is_current")
    assert "runs_in_flight" in (await cli.ok("flows", "rollback", "f", 1)).err
    assert (await cli("check", "--json")).json == [] == (await api.get("/api/check")).json()
    declined = await cli("flows", "recall", "f@2", stdin=b"n\n")
    assert (declined.status, bad_request.id in declined.err) == (1, True)

    recall = (await cli.ok("flows", "recall", "f@2", "--yes", "--json")).json

    assert (recall["stopped"], recall["withdrawn"], recall["writes"]) == (
        [bad_request.run_id],
        [bad_request.id],
        {"pay": 1},
    )
    assert "RECALLED" in (await cli.ok("flows", "versions", "f")).out
    await api.post("/api/flows/f@2/recall", json={"lift": True})
    assert (await api.get("/api/flows/f", params={"version": 2})).json()["recalled"] is False


async def test_the_console_recalls_with_a_rollback_or_alone(app, api, bad_request):
    question = await api.get("/agents/f/rollback", params={"version": 1, "recall": "true"})
    assert ("f@2 is to be recalled" in question.text, bad_request.id in question.text) == (True, True)
    await api.post("/agents/f/rollback", data=hidden_fields(question))
    assert "Lift the recall" in (await api.get("/agents/f?version=2")).text

    await api.post("/agents/f/recall", data={"version": 2, "lift": "true"})
    question = await api.get("/agents/f/recall?version=2")
    assert not (await app.flows.get("f@2")).recalled
    await api.post("/agents/f/recall", data=hidden_fields(question))
    assert (await app.flows.get("f@2")).recalled
