"""Listing, filtering and counting the approvals in the inbox."""

import pytest

from tests.support.processes import Cli
from tests.support.web import client_as


@pytest.mark.slow
async def test_the_filters_choose_the_same_requests_everywhere(world):
    asks = {"ours": "managers", "theirs": "legal", "anyones": None}
    steps = [{"name": name, "ask": f"{name}?", "approvers": group} for name, group in asks.items()]
    await world.flow("f", {"name": "all", "parallel": steps})
    await world.flow("other", {"name": "q", "ask": "elsewhere?", "approvers": "legal"})
    await world.pending(await world.start("f"), 3)
    await world.pending(await world.start("other"))

    listed = await Cli(world.folder, world.environment).ok("approvals", "list", "--group", "managers", "--json")
    assert {one["question"] for one in listed.json} == {"ours?", "anyones?"}
    async with client_as(world.app, "manager", role="operator", groups=["managers"]) as api:
        assert {one["id"] for one in (await api.get("/api/approvals?mine=true")).json()["items"]} == {
            one["id"] for one in listed.json
        }
        counts = [(await api.get(f"/api/approvals/count?{query}")).json() for query in ("", "mine=true", "agent=f")]
        assert counts == [{"count": 4}, {"count": 2}, {"count": 3}]
        assert ["ours?" in (await api.get(f"/?agent={name}")).text for name in ("f", "other")] == [True, False]


@pytest.mark.database
async def test_the_inbox_is_paged_newest_first(app, add_pay_tool, ask):
    add_pay_tool()
    everything = [await ask({"amount": amount}) for amount in range(5)][::-1]
    assert await app.approvals.list() == everything
    assert await app.approvals.list(after=everything[1].id, limit=2) == everything[2:4]
