"""A principal with a list of agents starts, reads and changes only those."""

import re

import pytest

from retinue import AgentDefinition, Principal, Retinue, ScheduleDefinition
from tests.support.dumps import dump
from tests.support.provider import fail
from tests.support.web import as_holder, client_of, refusal, token_of
from tests.tenants.test_isolation import routes_of

SECRET = "the-secret-recipe"
FORBIDDEN = (403, "forbidden")


def document(name, **fields):
    return {"kind": "agent", "name": name, "model": "openai-chat:talker", "instructions": "Help.", **fields}


def schedule(name, run):
    return {"kind": "schedule", "name": name, "run": run, "every": "3650d", "input": SECRET}


@pytest.fixture
async def api(desk):
    """Yield a client for an admin who has `caller` and `payer`. `hidden` names an agent, a label and a schedule."""
    app = desk.app
    app.add_token("ann", token_of("ann"), role="admin", agents=["caller", "payer"])
    app.add_token("pinned", token_of("pinned"), role="operator", agents=["hidden@1"])
    app.add_token("empty", token_of("empty"), role="admin", agents=[])
    app.add_token("all", token_of("all"), role="admin")
    app.expose("hidden")
    for version in (1, 2):
        await desk.agent("hidden", fail(400), instructions=f"{SECRET} {version}", callable_agents=["payer"])
    await app.agents.apply([desk.define("hidden", fail(400), instructions=f"{SECRET} 3")], label="hidden")
    await app.agents.apply([ScheduleDefinition(**schedule("hidden", "hidden"))])
    async with client_of(app) as client:
        client.headers.update(as_holder(token_of("ann")))
        yield client


def rpc(method, **params):
    return {"json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}}


def requests_for(route):
    """Return httpx's options for requests that aim a route at `hidden`."""
    start = {"name": "hidden", "input": "go"}
    evals = [{"name": "hidden", "from_runs": 1}, {"name": "caller", "from_runs": 1, "judge": "hidden"}]
    saves = [document("hidden"), schedule("hidden", "caller"), schedule("new", "hidden")]
    saves += [document("caller", callable_agents=["hidden"])]
    bodies = {
        "POST /api/runs": [start, {"name": "caller", "input": "go", "label": "hidden"}],
        "POST /api/runs/{id:path}/fork": [{"turn": 1}, {"turn": 1, "live": True}],
        "POST /api/runs/resume": [{"name": "hidden"}],
        "POST /api/evals": evals,
        "POST /api/conversations/{id:path}/notify": [{"text": "go"}],
        "POST /api/validate": [{"definitions": [one]} for one in saves],
        "POST /api/apply": [
            *({"definitions": [one]} for one in saves),
            {"definitions": [document("payer")], "label": "hidden"},
            {"definitions": [], "prune": True},
        ],
        "PUT /api/agents/{name}": [{"definition": document("hidden")}],
        "POST /api/agents/{name}/rollback": [{"version": 1}],
        "POST /api/rollouts/{label}/start": [{"percent": 50}],
        "POST /v1/chat/completions": [{"model": "hidden", "messages": [{"role": "user", "content": "go"}]}],
    }
    forms = {
        "POST /agents": [document("hidden")],
        "POST /agents/{name}/rollback": [{"version": 1}],
        "POST /agents/{name}/try": [{"input": "go"}],
        "POST /evals": evals,
        "POST /runs/{id:path}/reply": [{"input": "go"}],
        "POST /conversations/{id:path}/notify": [{"text": "go"}],
    }
    if route == "POST /mcp":
        return [rpc("tools/list"), rpc("tools/call", name="hidden", arguments={"input": "go"})]
    if route in ("GET /agents/{name}/rollback", "GET /agents/{name}/recall"):
        return [{"params": {"version": 1}}]
    if "/turns/" in route:
        return [{"params": {"turn": 1}}]
    return [{"json": one} for one in bodies.get(route, [])] + [{"data": one} for one in forms.get(route, [])] or [{}]


async def walk(desk, api, routes, holder):
    """Aim each route at `hidden`, and return the answers by route."""
    headers, answers = as_holder(token_of(holder)) | {"accept": "application/json, text/event-stream"}, {}
    for route in sorted(routes - {"GET /api/conversations/{id:path}/events", "GET /mcp"}):  # These never end.
        method, path = route.split()
        actions = ["trigger", "pause", "stop", "release"] if "{action}" in path else [""]
        name = "hidden@1" if path.endswith("/recall") else "hidden"
        paths = [re.sub("{.*?}", name, path.replace("{action}", action)) for action in actions]
        answers[route] = [
            await api.request(method, one, headers=headers, **options)
            for one in paths
            for options in requests_for(route)
        ]
    return answers


@pytest.mark.slow
async def test_no_route_starts_shows_or_changes_an_agent_outside_the_list(desk, api):
    async def state():
        tables = await dump(desk.app)
        kept = [sorted(map(repr, tables[f"retinue_{name}"])) for name in ("names", "versions", "labels", "evals")]
        rollout, timer = await desk.app.rollouts.get("hidden"), await desk.app.schedules.list()
        return kept, len(tables["retinue_trees"]), rollout.status, [(one.paused, one.definition) for one in timer]

    def showing(answers, text):
        return {route for route, found in answers.items() if any(text in one.text for one in found)}

    await desk.run("hidden", id="hidden", conversation="hidden")
    await desk.run("caller")
    await desk.app.rollouts.start("hidden", percent=1)
    before, routes = await state(), routes_of(desk.app)
    reads = {route for route in routes if route.startswith("GET")}

    answers = await walk(desk, api, routes, "ann")

    assert await state() == before
    assert showing(answers, SECRET) == set()
    assert [route for route, found in answers.items() if any(one.status_code >= 500 for one in found)] == []
    lists = {f"GET {path}" for path in ("/agents", "/api/agents", "/api/labels", "/releases", "/api/rollouts")}
    lists |= {f"GET {path}" for path in ("/schedules", "/api/schedules", "/v1/models", "/evals")}
    assert [
        route for route in lists if re.search(r'["/>]hidden["<]', re.sub('type="hidden"', "", answers[route][0].text))
    ] == []
    unlimited = await walk(desk, api, reads, "all")
    assert showing(unlimited, "hidden") >= lists
    assert len(showing(unlimited, SECRET)) >= 10
    for path in ("/api/agents/hiden", "/api/agents/payer/callers", "/api/agents/payer"):
        assert "hidden" not in (await api.get(path)).text
    assert "/agents/hidden" not in (await api.get("/agents/payer")).text
    assert "hidden" not in answers["POST /mcp"][0].text
    assert "payer" in answers["POST /mcp"][0].text


@pytest.mark.slow
async def test_a_listed_agent_works_with_its_unlisted_callee(desk, api):
    started = await api.post("/api/runs", json={"name": "caller", "input": "go"})
    run = await desk.app.runs.get(started.json()["id"]).result()
    tried = await api.post("/api/evals", json={"name": "caller", "from_runs": 1})
    saved = await api.put("/api/agents/caller", json={"definition": document("caller", callable_agents=["talker"])})

    assert (run.status, (await desk.app.evals.result(tried.json()["id"])).ok) == ("completed", True)
    assert saved.json()["version"] == 2
    assert (await api.get(f"/runs/{run.id}")).status_code == 200
    assert (await api.get(f"/api/runs/{run.id}/request")).status_code == 200
    assert refusal(await api.post(f"/api/runs/{run.id}~1-talker/fork", json={"turn": 1})) == FORBIDDEN
    assert refusal(await api.post("/api/evals", json={"name": "talker", "from_runs": 1})) == (404, "unknown_agent")
    first = (await api.get("/api/agents", params={"limit": 1})).json()
    second = (await api.get("/api/agents", params={"limit": 1, "after": first["next"]})).json()
    assert ([one["name"] for one in first["items"] + second["items"]], second["next"]) == (["caller", "payer"], None)


async def test_a_change_that_would_reach_an_unlisted_caller_is_refused(desk, api):
    await desk.agent("payer", "second")
    await desk.agent("hidden", "done", callable_agents=["payer@2"])

    assert refusal(await api.delete("/api/agents/payer"))[1] == "agent_in_use"
    assert refusal(await api.post("/api/agents/payer/rollback", json={"version": 1, "repin": True})) == FORBIDDEN
    assert (await desk.app.agents.get("payer")).version == 2


async def test_an_entry_with_a_version_starts_only_that_version_and_an_empty_list_nothing(api):
    async def start(name, holder):
        return await api.post("/api/runs", json={"name": name, "input": "go"}, headers=as_holder(token_of(holder)))

    assert (await start("hidden@1", "pinned")).status_code == 202
    assert refusal(current := await start("hidden", "pinned")) == FORBIDDEN
    assert "cannot start 'hidden@2'" in current.text
    assert refusal(await start("caller", "empty")) == (404, "unknown_agent")
    assert (await start("caller", "all")).status_code == 202


async def test_only_a_listed_agents_tree_can_be_undone(desk, api):
    desk.app.tool(name="release")(lambda: "released")
    desk.app.tool(name="reserve", undo="release")(lambda: "reserved")
    await desk.flow("booking", {"name": "one", "tool": "reserve"})
    run = await desk.run("booking")

    assert refusal(await api.post(f"/api/runs/{run.id}/undo")) == FORBIDDEN
    assert (await api.post(f"/api/runs/{run.id}/undo", headers=as_holder(token_of("all")))).status_code == 202


async def test_the_environment_and_an_authenticator_give_lists_and_the_authenticator_runs_once(tmp_path, monkeypatch):
    entry = f'{{"name": "ops", "token": "{token_of("ops")}", "role": "operator", "agents": []}}'
    monkeypatch.setenv("RETINUE_TOKENS", f"[{entry}]")
    app, asked = Retinue(database_url=f"sqlite:///{tmp_path}/own.db"), []
    app.authenticate(lambda request: asked.append(1) or Principal(name="bob", role="operator", agents=["a"]))
    await app.agents.apply([AgentDefinition(**document(name)) for name in "ab"])
    async with client_of(app) as api:
        assert (await api.post("/api/events", json={"key": "paid"})).is_success
        assert asked == [1]
        assert [one["name"] for one in (await api.get("/api/agents")).json()["items"]] == ["a"]
        assert (await api.get("/api/agents", headers=as_holder(token_of("ops")))).json()["items"] == []
