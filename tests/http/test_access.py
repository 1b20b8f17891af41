import httpx2
import pytest
from fastapi import FastAPI

from retinue import Principal, Retinue, RetinueError
from retinue.testing import call
from tests.support.scripts import report
from tests.support.web import as_holder, client_of, refusal

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("viewer", "operator", "manager", "admin")}


@pytest.fixture
async def approval(world):
    world.app.tool(name="pay", approval=True, approvers="managers")(lambda: None)
    await world.agent("payer", call("pay"), report, tools=["pay"])
    return (await world.pending(await world.start("payer")))[0]


async def test_roles_and_groups_come_from_the_token_and_so_does_the_audit_logs_actor(world, approval):
    for role in ("viewer", "operator", "admin"):
        world.app.add_token(role, TOKENS[role], role=role)
    world.app.add_token("dana", TOKENS["manager"], role="operator", groups=["managers"])
    approve = f"/api/approvals/{approval.id}/approve"

    async with client_of(world.app) as api:

        async def post(path, holder, **body):
            return await api.post(path, json=body, headers=as_holder(TOKENS[holder]))

        for headers in ({}, as_holder("wrong"), as_holder(TOKENS["admin"][:-1])):
            assert refusal(await api.get("/api/approvals", headers=headers)) == (401, "unauthenticated")
        assert len((await api.get("/api/approvals", headers=as_holder(TOKENS["viewer"]))).json()["items"]) == 1
        assert refusal(await post(approve, "viewer")) == (403, "forbidden")
        assert refusal(await post(approve, "admin")) == (403, "decision_forbidden")
        assert refusal(await post(approve, "operator", by="dana", groups=["managers"])) == (422, "invalid_field")
        assert refusal(await post("/api/apply", "operator", definitions=[])) == (403, "forbidden")
        assert (await post(approve, "manager")).json()["decided_by"] == "dana"
    assert (await world.app.approvals.audit())[0].actor == "dana"


@pytest.mark.slow
async def test_every_route_but_health_and_signing_in_needs_authentication(app):
    app.add_token("admin", TOKENS["admin"], role="admin")
    async with client_of(app) as api:
        paths = (await api.get("/api/openapi.json")).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [("get", page) for page in ("/", "/runs", "/runs/x", "/agents", "/agents/x", "/approvals/x")]
        routes += [
            ("post", page) for page in ("/runs/x/cancel", "/runs/x/resume", "/agents/x/rollback", "/approvals/x")
        ]
        open_routes = [
            path for method, path in routes if (await api.request(method, path)).status_code not in (401, 303)
        ]
    assert (len(routes) > 35, open_routes) == (True, ["/api/health"])


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        {"host": "rebound.example"},
        {"x-forwarded-for": "127.0.0.1"},
    ],
    ids=str,
)
async def test_even_on_loopback_another_site_can_neither_read_nor_decide(app, headers):
    async with client_of(app) as api:
        assert (await api.get("/api/runs")).status_code == 200
        for method, path in [("get", "/api/runs"), ("post", "/api/approvals/x/approve"), ("post", "/approvals/x")]:
            assert refusal(await api.request(method, path, headers=headers)) == (403, "forbidden")


async def test_another_address_is_refused_without_authentication(cli):
    assert "RETINUE_TOKENS" in (await cli("serve", "--host", "0.0.0.0", "--port", 0)).refused("invalid_setting")


@pytest.mark.slow
async def test_serve_takes_tokens_from_the_environment(cli):
    tokens = f'[{{"name": "ops", "token": "{TOKENS["viewer"]}"}}]'
    async with cli.serving("serve", "--port", 0, RETINUE_TOKENS=tokens) as server, httpx2.AsyncClient() as client:
        url = f"{server.announced['console_url']}/api/runs"
        assert [
            (await client.get(url, headers=headers)).status_code for headers in ({}, as_holder(TOKENS["viewer"]))
        ] == [401, 200]


@pytest.mark.parametrize("tokens", ["a:secret-secret-secret", '[{"name": "a", "token": "secret"}]', "[]"])
def test_bad_tokens_are_refused_without_being_shown(monkeypatch, tokens):
    monkeypatch.setenv("RETINUE_TOKENS", tokens)
    with pytest.raises(RetinueError) as error:
        Retinue().asgi()
    assert "secret" not in str(error.value)


async def test_it_mounts_in_the_users_app_with_their_own_authentication(app):
    app.authenticate(lambda request: Principal(name=request.headers["x-user"]))
    outer = FastAPI()
    outer.mount("/ops", app.asgi())
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(outer), base_url="https://shop.example") as client:
        assert refusal(await client.get("/ops/api/runs")) == (401, "unauthenticated")
        assert 'href="/ops/static/console.css"' in (await client.get("/ops/", headers={"x-user": "lee"})).text


@pytest.mark.parametrize(
    ("wanted", "given"), [("/runs", "/runs"), ("//elsewhere.example", "/"), ("/\\elsewhere.example", "/")]
)
async def test_signing_in_leads_only_to_the_consoles_own_pages(app, wanted, given):
    app.add_token("viewer", TOKENS["viewer"])
    async with client_of(app) as browser:
        response = await browser.post("/sign-in", data={"token": TOKENS["viewer"], "next": wanted})
    assert (response.headers["location"], "HttpOnly" in response.headers["set-cookie"]) == (given, True)
