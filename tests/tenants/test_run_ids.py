"""An id that a tenant's principal chooses belongs to that tenant."""

import asyncio
import json
from urllib.parse import quote

import pytest

from retinue.testing import call
from tests.support.refusals import refused
from tests.support.waiting import eventually
from tests.support.web import as_holder, client_as, client_of, refusal, token_of

ODD_TENANT = "bü~1/%"


@pytest.fixture
async def send(idle_desk):
    """Yield a function that sends a request as one of several principals."""
    for name, tenant in {"acme": "acme", "globex": "globex", "odd": ODD_TENANT, "root": None}.items():
        idle_desk.app.add_token(name, token_of(name), role="operator", tenant=tenant)
    for name in ("ann", "bob"):
        idle_desk.app.add_token(name, token_of(name), role="user", tenant="acme", agents=["talker"])
    async with client_of(idle_desk.app) as api:
        yield lambda name, method, path, **options: api.request(
            method, path, headers=as_holder(token_of(name)), **options
        )


def start(send, who, name, id, **fields):
    return send(who, "POST", "/api/runs", json={"name": name, "input": who, "id": id, **fields})


async def ended(send, who, id):
    async def read():
        run = (await send(who, "GET", f"/api/runs/{quote(id)}")).json()
        return run["ended_at"] and run

    return await eventually(read)


@pytest.mark.slow
@pytest.mark.database
async def test_tenants_that_choose_one_id_each_get_their_own_run(desk, send):
    id, tenants = desk.id("ticket/1"), {"acme": "acme", "globex": "globex", "odd": ODD_TENANT, "root": None}

    started = await asyncio.gather(*(start(send, who, "caller", id) for who in [*tenants, *tenants]))

    assert {(one.status_code, one.json()["id"]) for one in started} == {(202, id)}
    for who, tenant in tenants.items():
        run = await ended(send, who, id)
        assert (run["id"], run["tenant"], run["status"]) == (id, tenant, "completed")
        assert [(child["id"], child["parent_id"]) for child in run["children"]] == [(f"{id}~1-talker", id)]
        assert (await send(who, "GET", f"/api/runs/{id}/context")).json()["input"] == who
    stored = {id, f"acme~:{id}", f"globex~:{id}", f"bü%7E1/%25~:{id}"}
    assert {run.id for run in await desk.app.runs.list()} == stored
    assert refusal(await start(send, "acme", "talker", id)) == (409, "run_id_conflict")
    assert refusal(await send("globex", "GET", f"/api/runs/acme~:{id}")) == (404, "unknown_run")


@pytest.mark.slow
async def test_every_route_takes_and_gives_the_id_that_the_tenant_chose(desk, send):
    id, earlier = desk.id("ticket-1"), desk.id("ticket-0")
    await start(send, "acme", "caller", earlier)
    await start(send, "acme", "payer", id, conversation="chat", metadata={"run_id": f"acme~:{id}"})
    await desk.pending(desk.app.runs.get(f"acme~:{id}"))
    await ended(send, "acme", earlier)
    shown = []

    async def ask(method, path, **options):
        response = await send("acme", method, f"/api{path}", **options)
        assert response.is_success, response.text
        shown.append(response.text)
        return response

    [approval] = (await ask("GET", "/approvals", params={"run_id": id})).json()["items"]
    [call] = (await ask("GET", "/calls", params={"run_id": id})).json()["items"]
    assert (approval["run_id"], approval["root_id"], call["run_id"]) == (id, id, id)
    assert approval["metadata"] == {"run_id": f"acme~:{id}"}  # What a user wrote is never altered.
    assert [run["id"] for run in (await ask("GET", "/runs", params={"after": id})).json()["items"]] == [earlier]
    assert (await ask("GET", "/files", params={"run_id": id})).json() == []
    assert (await ask("POST", f"/runs/{id}/score", json={"value": 1})).json()["run_id"] == id
    assert [one["id"] for one in (await ask("POST", "/runs/cancel", json={"name": "payer"})).json()] == [id]
    await ended(send, "acme", id)
    resume = (await ask("POST", f"/runs/{id}/resume")).json()
    assert (resume["id"], resume["resumed_from"]) == (f"{id}~resume1", id)
    await desk.pending(desk.app.runs.get(f"acme~:{resume['id']}"))
    assert len((await ask("POST", "/approvals/approve", json={"run_id": resume["id"]})).json()) == 1
    assert (await ended(send, "acme", resume["id"]))["status"] == "completed"
    notice = {"text": "Shipped.", "id": desk.id("shipped")}
    notices = [(await ask("POST", "/conversations/chat/notify", json=notice)).json()["id"] for _ in range(2)]
    assert notices == [notice["id"]] * 2
    assert {run["id"] for run in (await ask("GET", "/conversations/chat")).json()["runs"]} >= {id, notice["id"]}

    for path in ("transcript", "request", "context"):
        await ask("GET", f"/runs/{earlier}~1-talker/{path}")
    lines = (await ask("GET", f"/runs/{earlier}/events")).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert {event["child_id"] for event in events if "child_id" in event} == {f"{earlier}~1-talker"}
    assert not any("acme~:" in text for text in shown[-4:])
    assert (await send("acme", "GET", f"/runs/{id}")).status_code == 200


async def test_a_run_that_is_stored_under_its_plain_id_keeps_it(desk, send):
    id, other = desk.id("old"), desk.id("new")
    await desk.app.run("talker", "acme", id=id, tenant="acme", user="acme")

    assert (await start(send, "acme", "talker", id)).json()["status"] == "completed"
    assert (await start(send, "globex", "talker", id)).json()["tenant"] == "globex"
    assert {run.id for run in await desk.app.runs.list()} == {id, f"globex~:{id}"}

    await start(send, "acme", "talker", other)
    assert (await desk.app.run("talker", "acme", id=other, tenant="acme", user="acme")).id == f"acme~:{other}"
    await refused("run_id_conflict", desk.app.start("caller", "acme", id=other, tenant="acme"))


async def test_the_apps_own_code_starts_a_run_under_a_tenants_id_by_giving_the_full_id(desk, send):
    id = desk.id("1001")
    for tenant in ("acme", "globex"):
        await desk.app.run("talker", "go", id=f"{tenant}~:{id}", tenant=tenant)
        assert (await ended(send, tenant, id))["tenant"] == tenant

    await refused("invalid_input", desk.app.start("talker", "go", id=f"acme~:{id}", tenant="globex"))
    assert refusal(await start(send, "globex", "talker", f"acme~:{id}x"))[1] == "invalid_input"


async def test_the_users_of_a_tenant_share_its_ids_but_not_its_runs(desk, send):
    id = desk.id("mine")
    assert (await start(send, "ann", "talker", id)).json()["id"] == id

    assert (await ended(send, "ann", id))["output"] == "turn 1"
    assert refusal(await start(send, "bob", "talker", id)) == (409, "run_id_conflict")
    taken, free = [(await send("bob", "GET", f"/api/runs/{one}")).text for one in (id, f"{id}x")]
    assert taken == free.replace(f"{id}x", id)


async def test_an_id_that_is_too_long_together_with_its_tenant_is_refused(send):
    response = await start(send, "acme", "talker", "🙂" * 160)

    assert (refusal(response)[1], "shorter id" in response.text) == ("invalid_input", True)


async def test_mcp_and_an_erasures_report_use_the_id_that_the_tenant_chose(idle_desk):
    app, id = idle_desk.app, idle_desk.id("ticket-1")
    app.expose("talker")
    async with client_as(app, "boss", role="admin", tenant="acme") as api:
        await api.post("/api/runs", json={"name": "talker", "input": "go", "id": id, "user": "ann"})
        read = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        read["params"] = {"name": "get_run", "arguments": {"run_id": id}}
        answer = await api.post("/mcp", json=read, headers={"accept": "application/json, text/event-stream"})
        report = (await api.post("/api/runs/prune", json={"user": "ann"})).json()

    assert (report["left"][0]["ids"], f'"run_id":"{id}"' in answer.text) == ([id], True), answer.text


async def test_an_undo_is_named_after_the_id_that_the_tenant_chose(desk, send):
    desk.app.tool(name="unbook")(lambda: None)
    desk.app.tool(name="book", undo="unbook")(lambda: None)
    await desk.agent("booker", call("book"), "done", tools=["book"])
    await start(send, "acme", "booker", id := desk.id("ticket-1"))
    await ended(send, "acme", id)

    [undo] = (await send("acme", "POST", "/api/calls/undo", json={"run_id": id})).json()
    await ended(send, "acme", undo["id"])

    events = (await send("acme", "GET", f"/api/runs/{id}/events")).text
    assert (f'"undo_id": "{undo["id"]}"' in events, "acme~:" in events) == (True, False)
