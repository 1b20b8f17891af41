"""`add_oidc`: signing in to the console, and the provider's access tokens."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import httpx2
import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc import jwt
from joserfc.jwk import OctKey

from retinue import Approvers, Principal, Retinue, RetinueError
from retinue.testing import call
from tests.support.dumps import dump
from tests.support.identity import AUDIENCE, CLIENT_ID, CLIENT_SECRET, Identity, staff
from tests.support.scripts import report
from tests.support.web import as_holder, client_of, refusal, token_of


@pytest.fixture
def identity():
    with Identity().serving() as identity:
        yield identity


@asynccontextmanager
async def visiting(app, identity, **options):
    identity.add_to(app, **options)
    async with client_of(app) as browser:
        yield browser


@pytest.fixture
async def browser(app, identity):
    app.add_token("ops", token_of("ops"))
    async with visiting(app, identity) as browser:
        yield browser


async def way_back(browser, next="/runs", **form):
    """Begin a sign-in, fill in the provider's form, and return the address to which the provider sends the browser."""
    begun = await browser.get("/sign-in/provider", params={"next": next})
    answer = await browser.post(begun.headers["location"], data=form or {"sub": "ann@example.com"})
    return httpx2.URL(answer.headers["location"])


async def sign_in(browser, **options):
    return await browser.get(await way_back(browser, **options))


async def is_signed_in(browser):
    return (await browser.get("/api/runs")).status_code == 200


async def use(browser, token):
    return await browser.get("/api/runs", headers=as_holder(token))


@pytest.mark.database
async def test_a_sign_in_uses_pkce_leaves_no_secret_behind_and_lasts_12_hours(app, browser, identity, clock, caplog):
    caplog.set_level(logging.DEBUG)
    assert (await sign_in(browser, next="/runs?agent=a%7Cb&x=|")).headers["location"] == "/runs?agent=a%7Cb&x=%7C"
    assert "ann@example.com · operator" in (await browser.get("/runs")).text
    asked, exchanged = (dict(identity.requests)[f"/oauth2/{name}"] for name in ("authorize", "token"))
    assert asked["code_challenge"] == create_s256_code_challenge(exchanged["code_verifier"])

    [session] = browser.cookies.values()
    # The test's own client and the provider log the addresses that they handle.
    ours = [one for one in caplog.records if not one.name.startswith(("httpx2", "httpcore2", "werkzeug", "oidc_"))]
    ours = [one for one in ours if not one.name.startswith(("authlib.oauth2.rfc6749", "authlib.oidc.core.grants"))]
    kept = f"{await dump(app)} {[one.getMessage() for one in ours]}"
    secrets = [CLIENT_SECRET, session, exchanged["code"], exchanged["code_verifier"], *identity.issued]
    assert ("/sign-in/callback" in kept, [secret for secret in secrets if secret in kept]) == (True, [])

    clock.advance(hours=11, minutes=58)
    assert await is_signed_in(browser)
    clock.advance(minutes=2)
    assert (await browser.get("/runs")).headers["location"] == "/sign-in?next=%2Fruns"


async def test_a_code_works_once_and_only_for_the_sign_in_that_asked_for_it(browser):
    first, second, third = [await way_back(browser) for _ in range(3)]
    begun = httpx2.Cookies(browser.cookies)
    async with httpx2.AsyncClient(base_url=browser.base_url) as other:
        assert "another browser" in (await other.get(first)).text
        assert (await browser.get(first)).status_code == 303
        assert "used already" in (await browser.get(first)).text

        other.cookies = begun
        assert "invalid_grant" in (await other.get(first)).text
        assert "nonce" in (await other.get(second.copy_set_param("code", third.params["code"]))).text
        assert not await is_signed_in(other)


@pytest.mark.slow
async def test_a_token_for_another_issuer_audience_or_time_is_refused(browser, identity):
    for changed, said in [
        ({"iss": "https://elsewhere.example"}, "iss"),
        ({"aud": "another"}, "aud"),
        ({"aud": None}, "aud"),
        ({"exp": 1}, "expired"),
        ({"exp": None}, "exp"),
        ({"nbf": 2**40}, "nbf"),
    ]:
        identity.changed_claims = changed
        page, response = await sign_in(browser), await use(browser, identity.access_token(**changed))
        assert (page.status_code, refusal(response)) == (401, (401, "unauthenticated")), changed
        assert said in page.text.partition('role="alert"')[2].partition("</p>")[0]
        assert said in response.text or said == "iss"  # Another issuer's token is not this provider's to judge.
    assert not await is_signed_in(browser)
    assert (await use(browser, identity.access_token(aud=["another", AUDIENCE]))).status_code == 200


async def test_only_a_signed_access_token_is_accepted(browser, identity):
    await sign_in(browser)
    header, claims, _ = identity.access_token().split(".")
    symmetric = jwt.encode({"alg": "HS256"}, {"iss": identity.url, "aud": AUDIENCE}, OctKey.import_key(CLIENT_SECRET))
    unsigned = f"eyJhbGciOiJub25lIn0.{claims}."
    for token in [*identity.issued, symmetric, unsigned, f"{header}.{claims}.AAAA", f"W10.{claims}.", "a.b.c", "..."]:
        assert refusal(await use(browser, token)) == (401, "unauthenticated")


async def test_without_an_audience_no_access_token_is_accepted(app, identity):
    async with visiting(app, identity, audience=None) as browser:
        for audience in (AUDIENCE, CLIENT_ID, None):
            assert (await use(browser, identity.access_token(aud=audience))).status_code == 401


async def test_the_apps_function_decides_who_gets_in_at_each_request(app, identity, caplog):
    dismissed = set()

    async def principal(claims):
        return None if claims["email"] in dismissed else staff(claims)

    app.authenticate(lambda request: Principal(name="other") if "x-other" in request.headers else None)
    async with visiting(app, identity, principal=principal) as browser:
        refused = await sign_in(browser, sub="eve@elsewhere.example")
        assert (refused.status_code, "has no access" in refused.text) == (403, True)
        assert "access_denied" in (await sign_in(browser, action="deny")).text
        for email in ("eve@elsewhere.example", None):
            assert refusal(await use(browser, identity.access_token(email))) == (403, "forbidden")
        assert "given the claims aud, exp, iss, failed with KeyError" in caplog.text
        headers = as_holder(identity.access_token(aud="another")) | {"x-other": "yes"}
        assert (await browser.get("/api/runs", headers=headers)).status_code == 200

        assert (await sign_in(browser, next="//elsewhere.example")).headers["location"] == "/"
        assert await is_signed_in(browser)
        dismissed.add("ann@example.com")
        assert not await is_signed_in(browser)


async def test_rotated_keys_are_fetched_but_not_for_each_unknown_key_id(browser, identity, clock):
    old = identity.access_token()
    assert (await use(browser, old)).status_code == 200
    clock.advance(seconds=11)
    unknown = [identity.access_token(header={"kid": str(number)}) for number in range(5)]
    assert {one.status_code for one in await asyncio.gather(*(use(browser, token) for token in unknown))} == {401}
    assert identity.count("/jwks") == 2

    back = await way_back(browser)
    identity.rotate_key()
    assert (await browser.get(back)).status_code == 303
    identity.rotate_key()
    clock.advance(seconds=11)
    new = identity.access_token()
    assert [(await use(browser, token)).status_code for token in (new, old)] == [200, 401]

    identity.rotate_key()  # A withdrawn key stops working even if no token names its successor.
    clock.advance(minutes=10)
    assert (await use(browser, new)).status_code == 401


async def test_while_the_provider_is_down_only_new_sign_ins_through_it_fail(browser, identity, clock, caplog):
    await sign_in(browser)
    back, identity.is_down = await way_back(browser), True
    clock.advance(minutes=11)
    for page in (await browser.get(back), await browser.get("/sign-in/provider")):
        assert (page.status_code, "identity provider cannot be reached" in page.text) == (503, True)
    assert "HTTP 503" in caplog.text
    assert await is_signed_in(browser)
    assert [(await use(browser, token)).status_code for token in (identity.access_token(), token_of("ops"))] == [
        200
    ] * 2
    assert (await browser.post("/sign-in", data={"token": token_of("ops")})).status_code == 303

    identity.rotate_key()
    assert refusal(await use(browser, identity.access_token())) == (503, "identity_provider_unavailable")
    identity.is_down = False
    clock.advance(seconds=11)
    assert (await use(browser, identity.access_token())).status_code == 200


async def test_a_provider_that_calls_itself_otherwise_is_not_used(browser, identity, caplog):
    identity.changed_metadata = {"issuer": "https://elsewhere.example"}
    assert (await browser.get("/sign-in/provider")).status_code == 503
    assert "calls itself 'https://elsewhere.example'" in caplog.text


async def test_the_way_back_is_the_address_that_the_browser_used(browser):
    headers = {"x-forwarded-host": "shop.example", "x-forwarded-proto": "https", "x-forwarded-prefix": "/ops"}
    begun = await browser.get("/sign-in/provider", params={"next": "/" + "é" * 1500}, headers=headers)
    assert httpx2.URL(begun.headers["location"]).params["redirect_uri"] == "https://shop.example/ops/sign-in/callback"
    cookie, *attributes = begun.headers["set-cookie"].split("; ")
    assert (len(cookie) < 4096, {"Path=/ops/sign-in/callback", "Secure", "HttpOnly"} <= set(attributes)) == (True, True)


@pytest.mark.database
async def test_an_erasure_ends_the_owners_sessions_and_deletes_their_claims(app, identity):
    def by_domain(claims):
        return Principal(name=claims["email"], role="viewer", tenant=claims["email"].partition("@")[2])

    async def kept():
        return sorted(json.loads(row.claims)["email"] for row in (await dump(app))["retinue_sessions"])

    async with visiting(app, identity, principal=by_domain) as browser:
        for email in ("cy@globex", "bob@acme", "ann@acme"):
            await sign_in(browser, sub=email)
        await app.runs.prune(user="ann@acme", dry_run=True)
        await app.runs.prune(user="ann@acme", tenant="globex")
        assert await is_signed_in(browser)

        assert (await app.runs.prune(user="ann@acme")).complete
        assert (await kept(), await is_signed_in(browser)) == (["bob@acme", "cy@globex"], False)
        await app.runs.prune(tenant="acme")
        assert await kept() == ["cy@globex"]


async def test_one_person_has_one_vote_and_access_tokens_work_on_the_served_protocols(world, identity):
    world.app.tool(name="pay", approval=True, approvers=Approvers(count=2))(lambda: None)
    await world.agent("payer", call("pay"), report, tools=["pay"])
    [approval] = await world.pending(handle := await world.start("payer"))
    world.app.expose("payer")
    ann, bob = (as_holder(identity.access_token(f"{name}@example.com")) for name in ("ann", "bob"))
    async with visiting(world.app, identity) as browser:
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        accept = {"accept": "application/json, text/event-stream"}
        assert (await browser.post("/mcp", json=listing, headers=accept)).status_code == 401
        assert "payer" in (await browser.post("/mcp", json=listing, headers=bob | accept)).text
        assert "payer" in (await browser.get("/v1/models", headers=bob)).text

        await sign_in(browser)
        assert (await browser.post(f"/approvals/{approval.id}", data={"action": "approve"})).status_code == 303
        await browser.post(f"/api/approvals/{approval.id}/approve", headers=ann)
        assert (await world.app.approvals.get(approval.id)).status == "pending"
        decided = (await browser.post(f"/api/approvals/{approval.id}/approve", headers=bob)).json()
    assert [vote["by"] for vote in decided["votes"]] == ["ann@example.com", "bob@example.com"]
    assert (await handle.result()).status == "completed"


@pytest.mark.parametrize(
    "wrong",
    [
        {"issuer": "http://login.example"},
        {"issuer": "login.example"},
        {"client_secret": None},
        {"principal": None},
        {"audience": CLIENT_ID},
        {"scopes": "email"},
    ],
    ids=str,
)
def test_a_mistake_is_refused_at_once(wrong):
    right = {"issuer": "https://login.example", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    with pytest.raises(RetinueError, match=next(iter(wrong)).replace("_", " ")):
        Retinue().add_oidc(**right | {"principal": staff} | wrong)
