"""A spent quota stops whatever a tenant's principal could start or store."""

import base64

import pytest

from retinue import ScheduleDefinition
from tests.support.dumps import dump
from tests.support.refusals import refused
from tests.support.web import as_holder, client_of, refusal, token_of

SPENT = (429, "quota_exceeded")


@pytest.fixture
async def api(desk, monkeypatch):
    """Yield a client for an operator of acme. `talker` has one run there, `desk.first`, which cost 0.1."""
    monkeypatch.setattr("retinue._client.evals._POLL_SECONDS", 0.05)
    monkeypatch.setattr("retinue_activities.runtime.monitor._POLL_SECONDS", 0.05)
    await desk.agent("judge", '{"passed": true, "reason": "fine"}')
    desk.app.add_price("openai-chat:judge", input=1000, output=1000)
    desk.app.expose("talker")
    desk.app.add_token("ops", token_of("ops"), role="operator", tenant="acme")
    desk.app.add_token("ann", token_of("ann"), role="user", tenant="acme", agents=["talker"])
    desk.app.add_token("other", token_of("other"), role="operator", tenant="globex")
    desk.first = (await desk.run("talker", conversation="chat", tenant="acme", user="ann")).id
    async with client_of(desk.app) as client:
        client.headers.update(as_holder(token_of("ops")))
        yield client


def chat_with_file(text):
    data = f"data:text/plain;base64,{base64.b64encode(text.encode()).decode()}"
    content = [{"type": "text", "text": "Read it."}, {"type": "file", "file": {"filename": "a.txt", "file_data": data}}]
    return {"model": "talker", "messages": [{"role": "user", "content": content}]}


async def stored_files(desk):
    tables = await dump(desk.app)
    return len(tables["retinue_files"]), len(tables["retinue_file_chunks"])


async def evaluate(api, **options):
    return await api.post("/api/evals", json={"name": "talker", "from_runs": 1, **options})


async def ended(desk, response):
    assert response.status_code == 202, response.text
    return await desk.app.evals.result(response.json()["id"])


async def used(desk):
    return [(quota.used.runs, quota.used.cost) for quota in await desk.app.quotas.list()]


async def test_a_spent_quota_refuses_every_start_upload_and_event_and_no_file_stays(desk, api):
    failed = await desk.run("broken", tenant="acme")
    await desk.app.quotas.set(tenant="acme", max_cost=0.1)
    form = {"data": {"input": "go"}, "files": {"files": ("a.txt", b"text")}}
    requests = {
        "/api/runs": {"json": {"name": "talker", "input": "go"}},
        f"/api/runs/{failed.id}/resume": {},
        f"/api/runs/{desk.first}/fork": {"json": {"turn": 1}},
        f"/turns/{desk.first}?turn=1": {},
        "/api/evals": {"json": {"name": "talker", "from_runs": 1, "judge": "judge"}},
        "/api/conversations/chat/notify": {"json": {"text": "go"}},
        "/api/files?name=a.txt": {"content": b"text"},
        "/api/events": {"json": {"key": "paid"}},
        "/events": {"data": {"key": "paid"}},
        "/v1/chat/completions": {"json": chat_with_file("text")},
        "/agents/talker/try": form,
        f"/runs/{desk.first}/reply": form,
    }

    statuses = {path: (await api.post(path, **options)).status_code for path, options in requests.items()}

    assert statuses == dict.fromkeys(requests, 429)
    await desk.app.agents.apply(
        ScheduleDefinition(name="timer", run="talker", input="go", every="3650d", tenant="acme")
    )
    await refused("quota_exceeded", desk.app.schedules.trigger("timer"))
    assert await stored_files(desk) == (0, 0)
    assert (len(await desk.app.runs.list(trials=True)), await desk.app.evals.list()) == (2, [])
    by_user = await api.post("/api/files", content=b"text", headers=as_holder(token_of("ann")))
    assert (refusal(by_user), "retry-after" in by_user.headers, "acme" in by_user.text) == (SPENT, True, False)
    assert (await api.post(f"/api/runs/{desk.first}/score", json={"value": 0})).status_code == 200
    assert (await api.post("/api/files", content=b"text", headers=as_holder(token_of("other")))).status_code == 201
    assert not (await desk.app.events.send("paid", tenant="acme")).duplicate


@pytest.mark.database
async def test_a_refused_start_takes_back_only_its_new_files_and_a_retry_still_gets_its_run(desk, api):
    async def chat(text, key):
        return await api.post("/v1/chat/completions", json=chat_with_file(text), headers={"idempotency-key": key})

    await desk.app.quotas.set(tenant="acme", max_runs=3)
    answered = await chat("used", "one")
    earlier = (await api.post("/api/files?name=a.txt", content=b"earlier")).json()["id"]
    files = [("files", ("a.txt", b"earlier")), ("files", ("b.txt", b"new")), ("files", ("b.txt", b"new"))]

    assert (await chat("another", "one")).status_code == 409
    assert (await api.post("/agents/talker/try", data={"version": "9"}, files=files)).status_code == 404
    assert (await api.post("/api/files", files=files)).status_code == 422
    assert await stored_files(desk) == (2, 2)
    assert (await api.get(f"/api/files/{earlier}")).content == b"earlier"
    await desk.run("talker", tenant="acme")
    assert (await chat("used", "two")).status_code == 429
    assert (await chat("used", "one")).json()["choices"] == answered.json()["choices"]


@pytest.mark.slow
@pytest.mark.database
async def test_a_tenants_own_trials_and_judges_count_for_the_tenant_and_staffs_count_for_nobody(desk, api):
    await desk.app.quotas.set(tenant="acme", max_cost=10)
    await desk.app.quotas.set(tenant="acme", user="ann", max_runs=1)
    await desk.run("caller", tenant="acme")
    assert await used(desk) == [(2, 0.4), (1, 0.1)]

    fork = await api.post(f"/api/runs/{desk.first}/fork", json={"turn": 1})
    await desk.app.runs.get(fork.json()["id"]).result()
    assert (await ended(desk, await evaluate(api, name="caller", judge="judge"))).ok
    assert await used(desk) == [(5, 0.9), (1, 0.1)]

    await desk.app.quotas.set(tenant="acme", max_cost=0.5)
    assert (await desk.app.eval("talker", from_runs=1, judge="judge")).ok
    assert await used(desk) == [(5, 0.9), (1, 0.1)]


@pytest.mark.database
async def test_an_eval_that_the_quota_cannot_hold_is_refused(desk, api):
    for limit, options, needs in [
        ({"max_runs": 100}, {"repeat": 10_000}, "needs 10,000 of the tenant's max_runs, which has 99 left"),
        ({"max_runs": 100}, {"repeat": 50, "judge": "judge"}, "needs 100 of"),
        ({"max_cost": 5}, {"repeat": 10_000}, "needs about 1,000 of the tenant's max_cost, which has 4.9 left"),
        ({"max_tokens": 5000}, {"repeat": 10_000}, "max_tokens"),
    ]:
        await desk.app.quotas.set(tenant="acme", **limit)
        answer = await evaluate(api, **options)
        assert (refusal(answer), needs in answer.text) == (SPENT, True), answer.text

    assert await desk.app.evals.list() == []
    await desk.app.quotas.set(tenant="acme", max_cost=0.25)
    assert (await ended(desk, await evaluate(api, repeat=3, max_cost=0.1, concurrency=1))).cost == 0.1


@pytest.mark.slow
async def test_an_eval_in_flight_stops_spending_in_the_middle_of_a_trial(desk, api):
    await desk.app.agents.save(desk.define("caller", lambda request: "cheap", model="talker"))
    await desk.run("caller", tenant="acme")
    # Its trials now make three requests each, which no estimate foresees.
    await desk.app.agents.rollback("caller", 1)
    await desk.app.quotas.set(tenant="acme", max_cost=0.7)

    result = await ended(desk, await evaluate(api, name="caller", repeat=4, concurrency=1))

    assert await used(desk) == [(4, 0.7)]
    assert ["used up a quota" in (case.reason or "") for case in result.cases] == [False, True, True, True]


async def test_a_chat_names_an_earlier_upload_beside_a_new_file(desk, api):
    earlier, chat = (await api.post("/api/files?name=b.txt", content=b"earlier")).json()["id"], chat_with_file("new")
    chat["messages"][0]["content"].append({"type": "file", "file": {"file_id": "upload_unknown"}})
    assert (await api.post("/v1/chat/completions", json=chat)).json()["error"]["code"] == "unknown_file"
    assert await stored_files(desk) == (1, 1)

    chat["messages"][0]["content"][-1]["file"]["file_id"] = earlier
    assert (await api.post("/v1/chat/completions", json=chat)).status_code == 200
    [run] = await desk.app.runs.list(limit=1)
    assert {info.name for info in await desk.app.runs.get(run.id).files()} == {"a.txt", "b.txt"}
