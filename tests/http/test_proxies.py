"""Tests requests that are forwarded by a proxy that terminates TLS."""

import re

import httpx2
import pytest
from fastapi import FastAPI

from retinue import Retinue
from tests.support.sources import agent
from tests.support.web import as_holder, client_of, refusal

TOKEN = "0123456789abcdef"
SITE = "https://shop.example"


@pytest.fixture
def make_app(monkeypatch, migrated_database_url):
    apps = []

    def make(console_url=""):
        monkeypatch.setenv("RETINUE_CONSOLE_URL", console_url)
        apps.append(app := Retinue(database_url=migrated_database_url))
        app.add_token("ops", TOKEN, role="admin")
        app.add_agent(agent("writer"))
        return app

    yield make
    for app in apps:
        app._engine.database.close()


def from_another_machine(asgi):
    transport = httpx2.ASGITransport(asgi, client=("192.0.2.1", 1))
    return httpx2.AsyncClient(transport=transport, base_url="http://upstream:8234")


@pytest.mark.parametrize(
    ("prefix", "given_by", "strips"),
    [
        ("/tools/retinue", "header", True),
        ("/tools/retinue", "setting", False),
        ("/agents", "header", False),
        ("/agents", "setting", True),
        ("/api", "setting", True),
    ],
)
async def test_a_prefix_is_kept_everywhere(make_app, prefix, given_by, strips):
    app = make_app(f"{SITE}{prefix}/" if given_by == "setting" else "")
    forwarded = {"x-forwarded-prefix": prefix, "x-forwarded-host": "shop.example"} if given_by == "header" else {}
    async with client_of(app) as upstream:

        async def browse(path, headers=None, method="GET", **options):
            assert path.startswith(f"{prefix}/")
            headers = {"origin": SITE, **forwarded, **(headers or {})}
            return await upstream.request(
                method, path.removeprefix(prefix) if strips else path, headers=headers, **options
            )

        form = await browse((await browse(f"{prefix}/agents/writer?old=")).headers["location"])
        assert 'name="next" value="/agents/writer?old="' in form.text
        signed_in = await browse(f"{prefix}/sign-in", method="POST", data={"token": TOKEN, "next": "/agents/writer"})
        assert signed_in.headers["location"] == f"{prefix}/agents/writer"
        assert {f"Path={prefix}", "Secure"} <= set(signed_in.headers["set-cookie"].split("; "))

        cookie, titles = {"cookie": signed_in.headers["set-cookie"].partition(";")[0]}, set()
        shown = await browse(signed_in.headers["location"], cookie)
        for link in set(re.findall(r'(?:href|src)="([^#"]+)"', shown.text)):
            response = await browse(link, cookie)
            assert response.status_code == 200, link
            titles.update(re.findall("<title>(.*) · ", response.text))
        assert titles == {"Inbox", "Runs", "Calls", "Agents and flows", "Releases", "Schedules", "Usage", "Sign in"}

        assert (await browse(f"{prefix}/api/flows/?limit=1")).headers["location"] == f"{prefix}/api/flows?limit=1"
        assert (await browse(f"{prefix}/api/openapi.json")).json()["servers"] == [{"url": prefix}]
        assert refusal(await browse(f"{prefix}/api/runs")) == (401, "unauthenticated")
        assert refusal(await browse(f"{prefix}/api/runs", {"origin": "https://other.example"})) == (403, "forbidden")
        deleted = (await browse(f"{prefix}/sign-out", cookie, method="POST")).headers.get_list("set-cookie")
        assert [one.partition("=")[0] for one in deleted if f"Path={prefix};" in one] == ["retinue_session"]
        for direct in ("/livez", "/api/runs"):
            assert (await upstream.get(direct, headers=as_holder(TOKEN))).headers["content-type"] == "application/json"


async def test_the_cookie_is_secure_whenever_the_browser_has_tls(make_app):
    async def is_secure(client, **headers):
        return "Secure" in (await client.post("/sign-in", data={"token": TOKEN}, headers=headers)).headers["set-cookie"]

    async with from_another_machine(make_app().asgi()) as client:
        assert await is_secure(client, **{"x-forwarded-proto": "https, http"})
        assert await is_secure(client, forwarded="for=192.0.2.7;proto=https")
        assert await is_secure(client, origin=SITE, host="shop.example")
        assert not await is_secure(client)
    async with from_another_machine(make_app(SITE).asgi()) as client:
        assert await is_secure(client)
        assert not await is_secure(client, origin="http://upstream:8234")


async def test_a_prefix_that_is_no_plain_path_is_ignored(make_app):
    bad = ["//other.example", "/\\other.example", "https://other.example", '/"><b>', "/a;Domain=b", "/..", "/%2fa"]
    async with from_another_machine(make_app().asgi()) as client:
        for prefix in [*bad, "/a%0d%0ab", "/a" * 5000]:
            response = await client.get("/", headers={"x-forwarded-prefix": prefix})
            assert response.headers["location"] == "/sign-in?next=%2F"


@pytest.mark.parametrize(("referer", "page"), [(f"{SITE}/runs", "%2Fruns"), ("http://[unclosed/runs", "%2F")])
async def test_a_form_that_is_sent_while_signed_out_leads_back_to_its_page_if_that_is_known(make_app, referer, page):
    async with from_another_machine(make_app().asgi()) as client:
        response = await client.post("/runs/any/cancel", headers={"referer": referer})
    assert response.headers["location"] == f"/sign-in?next={page}%3Funsent%3D1"


@pytest.mark.parametrize(("console_url", "header"), [("", "/tools"), ("", "/tools/ops"), (f"{SITE}/tools/ops", "")])
async def test_a_mount_and_a_proxys_prefix_add_up(make_app, console_url, header):
    outer = FastAPI()
    outer.mount("/ops", make_app(console_url).asgi())
    async with from_another_machine(outer) as client:
        headers = {"x-forwarded-prefix": header}
        assert (await client.get("/ops/runs", headers=headers)).headers["location"] == "/tools/ops/sign-in?next=%2Fruns"
        assert (await client.get("/ops/static/console.css", headers=headers)).status_code == 200
