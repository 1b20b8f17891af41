"""The limits on what one principal stores without a run."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from retinue import Principal, Retinue
from retinue_registry.common import limits
from retinue_registry.store.usage import allowances
from tests.store.stored_runs import StoredRuns
from tests.support.dumps import dump
from tests.support.web import as_holder, client_of, refusal, token_of

FULL = (429, "storage_limit_reached")
NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(limits, "STORED_BY_STAFF", dict.fromkeys(["uploads", "events", "scores"], (3, 1024)))
    monkeypatch.setattr(limits, "STORED_BY_USER", dict.fromkeys(["uploads", "scores"], (2, 1024)))
    monkeypatch.setattr(allowances, "now", lambda: NOON)


def with_tokens(app):
    for name, tenant in [("ops", "acme"), ("namesake", "globex")]:
        app.add_token("ops", token_of(name), role="operator", tenant=tenant)
    app.add_token("ann", token_of("ann"), role="user", tenant="acme", agents=["talker"])
    return app


async def store(api, kind, text, holder="ops"):
    path, options = {
        "uploads": ("/api/files?name=a.txt", {"content": text}),
        "events": ("/api/events", {"json": {"key": "paid", "data": text}}),
        "scores": ("/api/runs/scored/score", {"json": {"value": 1, "name": f"n{text[:9]}", "comment": text}}),
    }[kind]
    return await api.post(path, headers=as_holder(token_of(holder)), **options)


@pytest.mark.slow
@pytest.mark.database
async def test_the_limits_are_exact_for_requests_at_once_to_two_servers(app, database_url):
    await StoredRuns(app).run(id="scored", tenant="acme")
    second = Retinue(database_url=database_url)
    async with client_of(with_tokens(app)) as one, client_of(with_tokens(second)) as two:
        for kind, table in [("uploads", "files"), ("events", "sent_events"), ("scores", "scores")]:
            sent = await asyncio.gather(*(store(api, kind, str(at)) for at, api in enumerate([one, two] * 10)))

            assert Counter(refusal(each) for each in sent if each.is_error) == {FULL: 17}
            assert len((await dump(app))[f"retinue_{table}"]) == 3
        assert (await store(one, "events", "x", "namesake")).is_success
    second._engine.database.close()


@pytest.mark.database
async def test_bytes_count_a_repeat_does_not_and_the_next_day_starts_afresh(app, monkeypatch):
    await StoredRuns(app).run(id="scored", tenant="acme")
    async with client_of(with_tokens(app)) as api:
        for kind in ("uploads", "events", "scores"):
            first, second, third = [await store(api, kind, text) for text in ("a" * 600, "b" * 600, "c")]
            assert (first.is_success, refusal(second), third.is_success) == (True, FULL, True)
            assert f"1 KiB of {kind}" in second.text
        assert second.headers["retry-after"]
        assert "a token of its own, or wait until 2020-01-02 00:00 UTC" in second.text
        for _ in range(4):
            repeat = {"json": {"key": "paid", "id": "once"}, "headers": as_holder(token_of("namesake"))}
            assert (await api.post("/api/events", **repeat)).is_success

        monkeypatch.setattr(allowances, "now", lambda: NOON + timedelta(days=1))
        assert (await store(api, "events", "b" * 600)).is_success
    assert await app._engine.database.read(allowances.any_outdated)
    await app._engine.database.write(allowances.remove_outdated)
    assert len((await dump(app))["retinue_daily_counts"]) == 1


async def test_an_upload_stops_counting_once_a_run_uses_it(idle_desk):
    async with client_of(with_tokens(idle_desk.app)) as api:
        first, _, third = [await store(api, "uploads", text, "ann") for text in "abc"]
        assert refusal(third) == FULL
        assert "You can keep 2 uploads that no run uses" in third.text

        start = {"name": "talker", "input": "go", "files": [first.json()["id"]]}
        await api.post("/api/runs", json=start, headers=as_holder(token_of("ann")))

        assert [(await store(api, "uploads", text, "ann")).status_code for text in "acd"] == [201, 201, 429]


async def status_without_body(api, path, content_type, holder="ops", length=100):
    """Send a request's headers, withhold its body, and return the status of the answer."""
    reader, writer = await asyncio.open_connection(api.base_url.host, api.base_url.port)
    headers = {"host": "localhost", "content-type": content_type, "content-length": length}
    lines = [f"{name}: {value}" for name, value in (headers | as_holder(token_of(holder))).items()]
    writer.write("\r\n".join([f"POST {path} HTTP/1.1", *lines, "", ""]).encode())
    try:
        return int((await asyncio.wait_for(reader.readline(), 20)).split()[1])
    finally:
        writer.close()


async def test_a_refusal_does_not_wait_for_the_body(app):
    json, form = "application/json", "application/x-www-form-urlencoded"
    routes = [("/api/files", "text/plain"), ("/api/files", "multipart/form-data; boundary=x")]
    routes += [("/api/events", json), ("/events", form), ("/api/runs/scored/score", json), ("/runs/scored/score", form)]
    await StoredRuns(app).run(id="scored", tenant="acme")
    await StoredRuns(app).run(tenant="globex")
    await app.quotas.set(tenant="globex", per="month", max_runs=1)
    async with client_of(with_tokens(app)) as api:
        assert await status_without_body(api, "/api/files", "text/plain", length=1025) == 429
        assert await status_without_body(api, "/api/events", json, "stranger") == 401
        assert await status_without_body(api, "/api/events", json, "ann") == 403
        assert [await status_without_body(api, *route, "namesake") for route in routes[:4]] == [429] * 4
        for kind in ("uploads", "events", "scores"):
            assert all([(await store(api, kind, text)).is_success for text in "abc"])

        assert [await status_without_body(api, *route) for route in routes] == [429] * 6


async def test_the_apps_own_authentication_can_read_the_body(app):
    @app.authenticate
    async def by_signature(request):
        return Principal(name="shop", role="operator") if b"signed" in await request.body() else None

    await StoredRuns(app).run(id="scored")
    async with client_of(app) as api:
        for kind in ("uploads", "events", "scores"):
            assert (await asyncio.wait_for(store(api, kind, "signed"), 20)).is_success
