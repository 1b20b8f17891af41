"""The console's page for spend and quotas."""

import asyncio
from datetime import timedelta
from operator import attrgetter
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from retinue._http.common.current_app import App
from retinue._http.common.principals import Viewer
from retinue._http.common.shapes import page_of
from retinue._http.console.pages import page
from retinue._http.console.usage.spend_chart import chart_of
from retinue_registry.common.system import now

router = APIRouter()

Key = Literal["tenant", "agent", "model"]

_PAGE_SIZE = 50
_MOST_ROWS = 25


@router.get("/usage")
async def show(
    request: Request,
    app: App,
    who: Viewer,
    by: Key | None = None,
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    measure: Literal["cost", "tokens"] | None = None,
    tenant: str = "",
    after: str | None = None,
) -> Response:
    key, today = by or ("agent" if who.tenant or tenant else "tenant"), now().date()
    shown_days = [today - timedelta(days=ago) for ago in reversed(range(days))]
    daily, totals = [
        await app.usage(by=keys, since=shown_days[0], tenant=tenant or None) for keys in ([key, "day"], [key])
    ]
    measure = measure or ("cost" if any(total.cost for total in totals) else "tokens")
    amount = attrgetter("cost" if measure == "cost" else "total_tokens")
    spend = (
        (one.day, "Trials" if one.trial else getattr(one, key) or f"No {key}", amount(one)) for one in daily if one.day
    )
    quotas = await app.quotas.list(tenant=tenant or None, after=after, limit=_PAGE_SIZE + 1)
    return page(
        request,
        "usage.html",
        chosen={"by": key, "days": days, "measure": measure, "tenant": tenant},
        since=shown_days[0],
        chart=await asyncio.to_thread(chart_of, shown_days, spend),
        totals=sorted(totals, key=amount, reverse=True),
        most_rows=_MOST_ROWS,
        quotas=page_of(quotas, _PAGE_SIZE, lambda quota: quota.id),
    )
