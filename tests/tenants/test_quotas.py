import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack
from datetime import timedelta

import httpx2
import pytest
from sqlmodel import select

from retinue import Retinue, RetinueError
from retinue_registry.common.system import now
from retinue_registry.store.sql.tables import OutboxRow
from tests.store.stored_runs import StoredRuns
from tests.support.processes import Cli
from tests.support.provider import TOKENS
from tests.support.refusals import refused
from tests.support.waiting import eventually


async def starts(stored, **owner):
    """Start a run, and return False if a quota refuses it."""
    try:
        await stored.start(**owner)
    except RetinueError as error:
        if error.code != "quota_exceeded":
            raise
        return False
    return True


async def alerts(stored):
    """Return the tenant, the percentage and the token limit of each alert in the hooks' outbox."""
    query = select(OutboxRow.details).where(OutboxRow.kind == "quota.reached")
    found = await stored.database.read(lambda session: session.exec(query).all())
    return sorted((one["quota"]["used"]["tenant"], one["percent"], one["quota"]["max_tokens"]) for one in found)


@pytest.mark.database
async def test_of_200_starts_at_once_over_several_connections_10_are_let_in(app, database_url):
    await app.quotas.set(tenant="*", per="day", max_runs=10)
    clients = [StoredRuns(Retinue(database_url=database_url)) for _ in range(4)]

    let_in = await asyncio.gather(*(starts(one, id=f"run-{at}", tenant="new") for at, one in enumerate(clients * 50)))

    assert let_in.count(True) == len(await app.runs.list(limit=100)) == 10
    for client in clients:
        client.database.close()


@pytest.mark.slow
@pytest.mark.database
async def test_of_30_starts_at_once_from_two_servers_10_are_let_in(idle_desk):
    await idle_desk.app.quotas.set(tenant="*", per="day", max_runs=10)
    cli, body = Cli(idle_desk.folder, idle_desk.environment), {"name": "talker", "input": "go", "tenant": "new"}
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(cli.serving("serve", "--port", 0)) for _ in range(2)]
        client = await stack.enter_async_context(httpx2.AsyncClient(timeout=45, limits=httpx2.Limits()))
        urls = [f"{server.announced['console_url']}/api/runs" for server in servers] * 15
        responses = await asyncio.gather(*(client.post(url, json=body) for url in urls))

    assert Counter(response.status_code for response in responses) == {202: 10, 429: 20}
    assert len(await idle_desk.app.runs.list(limit=100)) == 10
    [quota] = await idle_desk.app.quotas.list()
    waits = [int(response.headers["retry-after"]) for response in responses if response.is_error]
    assert abs(now() + timedelta(seconds=waits[-1]) - quota.resets_at) < timedelta(minutes=2)


@pytest.mark.database
async def test_a_default_holds_for_each_that_has_no_quota_of_its_own(app, stored):
    await app.quotas.set(tenant="*", max_runs=1)
    await app.quotas.set(tenant="large", max_runs=3)
    await app.quotas.set(tenant="large", user="*", per="day", max_runs=1)

    owners = [{"tenant": one} for one in ("small", "small", "other", None, None)]
    assert [await starts(stored, **owner) for owner in owners] == [True, False, True, True, True]
    users = ["ann", "ann", "bob", "cy", "di"]
    assert [await starts(stored, tenant="large", user=user) for user in users] == [True, False, True, True, False]
    assert [(quota.tenant, quota.user, quota.used.runs) for quota in await app.quotas.list(tenant="large")] == [
        ("large", "*", 1),
        ("large", None, 3),
    ]
    await app.quotas.delete(tenant="*")
    assert await starts(stored, tenant="small")


@pytest.mark.database
async def test_max_runs_counts_roots_and_neither_stops_an_open_run_nor_a_repeated_id(desk):
    await desk.app.quotas.set(tenant="acme", max_runs=1)

    run = await desk.run("caller", id=desk.id("only"), tenant="acme")

    assert (run.status, await desk.run("caller", id=desk.id("only"), tenant="acme")) == ("completed", run)


@pytest.mark.parametrize(
    ("limit", "asked"), [({"max_tokens": 2 * TOKENS}, 2), ({"max_cost": 0.1}, 1)], ids=["after a callee", "in a callee"]
)
async def test_a_spent_quota_fails_a_run_at_its_next_model_call_until_it_is_raised(desk, limit, asked):
    await desk.app.quotas.set(tenant="acme", **limit)

    run = await desk.run("caller", tenant="acme")

    assert (run.error.code, len(desk.provider.requests)) == ("quota_exceeded", asked)
    assert "have the quota raised" in await refused("quota_exceeded", desk.app.runs.resume(run.id))
    await desk.app.quotas.set(tenant="acme", max_cost=5)
    again = await (await desk.app.runs.resume(run.id)).result()
    assert (json.loads(again.output), len(desk.provider.requests)) == (["turn 1"], 3)


async def test_calls_that_wait_for_the_provider_do_not_overshoot(desk):
    desk.app.limit_provider("openai-chat", concurrency=1)
    limit, may_answer = desk.app._providers._limits["openai"], asyncio.Event()

    async def held(request):
        await may_answer.wait()
        return "done"

    await desk.agent("held", held)
    await desk.app.quotas.set(tenant="acme", max_tokens=1)
    handles = [await desk.start("held", tenant="acme") for _ in range(6)]
    await eventually(lambda: limit._waiting == 5)
    may_answer.set()

    assert [(await handle.result()).status for handle in handles].count("completed") == len(desk.provider.requests) == 1


async def test_a_quota_on_cost_refuses_a_model_with_no_price(desk):
    await desk.agent("unpriced", "free?")
    await desk.app.quotas.set(tenant="acme", max_cost=1)

    assert "add_price" in (await desk.run("unpriced", tenant="acme")).error.message


@pytest.mark.database
async def test_a_new_period_starts_from_nothing(app, stored, clock):
    await app.quotas.set(tenant="acme", per="day", max_runs=1)
    assert await starts(stored, tenant="acme")

    clock.advance(days=1)

    assert [await starts(stored, tenant="acme") for _ in range(2)] == [True, False]


@pytest.mark.database
async def test_each_tenant_gets_one_alert_at_80_percent_and_one_at_100(app, stored):
    async def spend(run, tokens):
        await stored.charge(run, input_tokens=tokens)
        await stored.sum_up_charges()
        return await alerts(stored)

    await app.quotas.set(tenant="*", max_tokens=10)
    acme, globex = await stored.start(tenant="acme"), await stored.start(tenant="globex")

    assert await spend(acme, 7) == []
    assert await spend(acme, 1) == await spend(acme, 1) == [("acme", 80, 10)]
    assert await spend(acme, 1) == await spend(acme, 1) == [("acme", 80, 10), ("acme", 100, 10)]
    assert await spend(globex, 10) == [(tenant, percent, 10) for tenant in ("acme", "globex") for percent in (80, 100)]


@pytest.mark.sweeper
async def test_a_worker_sums_up_what_a_run_spent_and_calls_the_hook(desk, hooked):
    await desk.app.quotas.set(tenant="*", max_tokens=TOKENS)

    await desk.run("talker", tenant="acme")

    await eventually(lambda: len(hooked) >= 2)
    received = sorted((event.tenant, event.percent, event.quota.max_tokens) for event in hooked)
    assert received == [("acme", 80, TOKENS), ("acme", 100, TOKENS)]


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ({"tenant": "acme", "max_cost": -1}, "max_cost"),
        ({"tenant": "acme", "max_cost": float("nan")}, "max_cost"),
        ({"tenant": "acme", "max_runs": 2**70}, "max_runs"),
        ({"tenant": "acme"}, "at least one of"),
        ({"max_runs": 1}, "Say whom"),
        ({"tenant": " ", "max_runs": 1}, "1 to 64 characters"),
    ],
    ids=str,
)
async def test_a_bad_quota_is_refused_with_the_fix(app, setting, fix):
    assert fix in await refused("invalid_input", app.quotas.set(**setting))


async def test_the_command_line_refuses_a_bad_quota_with_the_fix(cli):
    assert "max_cost" in (await cli("quotas", "set", "--tenant", "acme", "--max-cost", "nan")).refused("invalid_input")


@pytest.mark.slow
async def test_the_command_line_sets_lists_and_deletes_and_each_change_is_audited(desk):
    cli = Cli(desk.folder, desk.environment)
    await cli.ok("quotas", "set", "--tenant", "*", "--per", "month", "--max-cost", 0.1, "--by", "ops")
    await cli.ok("run", "talker", "go", "--tenant", "acme", "--id", desk.id("first"))
    await cli.ok("run", "talker", "go", "--tenant", "acme", "--id", desk.id("first"))

    (await cli("run", "talker", "go", "--tenant", "acme")).refused("quota_exceeded")
    assert "* month 100% $0.10 of $0.10 acme" in " ".join((await cli.ok("quotas", "list")).out.split())
    await cli.ok("quotas", "delete", "--tenant", "*", "--by", "ops")
    assert "retinue quotas list" in (await cli("quotas", "delete", "--tenant", "*")).refused("unknown_quota")
    assert [(one.action, one.actor) for one in await desk.app.approvals.audit()] == [
        ("quota.deleted", "ops"),
        ("quota.set", "ops"),
    ]


@pytest.mark.database
async def test_lowering_a_quota_alerts_for_the_tenants_that_are_now_over_it(app, stored):
    for tenant in ("acme", "acme", "globex"):
        await stored.start(tenant=tenant)

    await app.quotas.set(tenant="*", max_runs=2)

    assert await alerts(stored) == [("acme", 80, None), ("acme", 100, None)]


@pytest.mark.database
async def test_a_default_shows_no_use_by_a_user_who_has_a_quota_of_their_own(app, stored):
    await app.quotas.set(user="ann", max_runs=100)
    await app.quotas.set(user="*", max_runs=1)
    await stored.start(tenant="acme", user="ann")

    assert [(quota.user, quota.used.runs) for quota in await app.quotas.list(tenant="acme")] == [("*", 0)]
