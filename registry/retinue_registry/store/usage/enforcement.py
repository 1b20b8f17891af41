"""Finding the quotas that apply to a run, and checking whether they are used up.

These queries ignore the tenant scope, because one user's run counts against the whole tenant's quota.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Select, bindparam, literal
from sqlmodel import Session, UTCDateTime, col, select

from retinue_registry.common.errors import QuotaExceeded
from retinue_registry.common.names import EACH
from retinue_registry.common.system import now
from retinue_registry.common.times import Period, end_of, start_of
from retinue_registry.records.usage import Quota, QuotaUse
from retinue_registry.store.sql import named_locks
from retinue_registry.store.sql.scopes import UNSCOPED
from retinue_registry.store.sql.tables import QuotaRow
from retinue_registry.store.usage import totals

_CANDIDATES = select(QuotaRow).where(
    col(QuotaRow.tenant).in_([bindparam("tenant"), literal(""), literal(EACH)]),
    col(QuotaRow.user_digest).in_([bindparam("user_digest"), literal(""), literal(EACH)]),
)


class Spender(NamedTuple):
    """The tenant and the user whose quotas a run counts against."""

    tenant: str
    user_digest: str
    user: str | None

    @classmethod
    def of(cls, row: Any) -> "Spender":
        """Return the spender (the tenant and user who are charged) named in a row, such as a tree's or a charge's."""
        return cls(row.tenant, row.user_digest, row.user)


def check_start(session: Session, spender: Spender) -> None:
    """Raise `QuotaExceeded` if a quota forbids the spender (a tenant and a user) to start another root run.

    Root runs are counted under a lock, so that concurrent starts cannot exceed `max_runs`.
    """
    rows = quota_rows_for(session, spender)
    if any(row.max_runs is not None for row in rows):
        whole_tenant = any(row.max_runs is not None and not row.user_digest for row in rows)
        named_locks.take(session.connection(), f"starts {spender.tenant}/{'' if whole_tenant else spender.user_digest}")
    if refusal := exceeded_error([view_with_use(session, row, spender) for row in rows], ["cost", "tokens", "runs"]):
        raise refusal


def token_and_cost_quotas(session: Session, spender: Spender) -> list[Quota]:
    """Return the quotas that limit the spender's tokens or cost, each with its current use."""
    rows = [row for row in quota_rows_for(session, spender) if row.max_cost is not None or row.max_tokens is not None]
    return [view_with_use(session, row, spender) for row in rows]


def exceeded_error(quotas: Sequence[Quota], measures: Sequence[str] = ("cost", "tokens")) -> QuotaExceeded | None:
    """Return a `QuotaExceeded` error if any of the quotas is used up in one of the measures, otherwise `None`.

    If several quotas are used up, the error names the quota that resets last.
    """
    for quota in sorted(quotas, key=lambda quota: quota.resets_at, reverse=True):
        for measure, limit in quota.limits.items():
            if measure in measures and getattr(quota.used, measure) >= limit:
                who = f"The user '{quota.used.user}'" if quota.user else f"The tenant '{quota.used.tenant}'"
                message = (
                    f"{who} has used up a quota: max_{measure} is {limit:,.10g} a {quota.per}. "
                    f"Wait until {quota.resets_at:%Y-%m-%d %H:%M} UTC, or have the quota raised."
                )
                return QuotaExceeded(message, quota.resets_at)
    return None


def quota_rows_for(session: Session, spender: Spender) -> list[Any]:
    """Return the rows of the quotas that apply to the spender's tenant and user: their own, or else the defaults."""
    if not (spender.tenant or spender.user_digest):
        return []
    by_subject, parameters = defaultdict(list), {"tenant": spender.tenant, "user_digest": spender.user_digest}
    for row in session.connection().execute(_CANDIDATES, parameters, execution_options=UNSCOPED):
        by_subject[row.tenant, row.user_digest].append(row)
    return applicable_rows(by_subject, spender.tenant, spender.user_digest)


def applicable_rows(by_subject: Mapping[tuple[str, str], list[Any]], tenant: str, user_digest: str) -> list[Any]:
    """Return the quota rows that apply to a tenant and a user, given all rows by (tenant, user digest).

    For the tenant and for the user alike, only the most specific quotas apply: a quota of their own replaces the
    defaults.
    """
    of_tenant = [(tenant, ""), (EACH, "")] if tenant else []
    of_user = [(tenant, user_digest), ("", user_digest), (tenant, EACH), ("", EACH)] if user_digest else []
    return [row for subjects in (of_tenant, of_user) for row in next(filter(None, map(by_subject.get, subjects)), [])]


def view_with_use(session: Session, row: Any, spender: Spender) -> Quota:
    """Return the `Quota` for a quota's row, with what the spender has used in the current period."""
    period, moment = "hour" if row.user_digest else row.per, now()
    parameters = {"since": start_of(row.per, moment), "before": end_of(row.per, moment), **spender._asdict()}
    found = session.connection().execute(_usage_query(period), parameters, execution_options=UNSCOPED).one()
    return view(row, use_of(found, spender.tenant, spender.user if row.user_digest else None))


@functools.cache
def _usage_query(period: Period) -> Select[Any]:
    """Build the query that sums a tenant's usage in a day or a month. If `period` is "hour", it sums a user's usage."""
    since, before = bindparam("since", type_=UTCDateTime()), bindparam("before", type_=UTCDateTime())
    user_digest: Any = bindparam("user_digest") if period == "hour" else None
    rows = totals.spend_in(
        [(period, since, before)], since, before, tenant=bindparam("tenant"), user_digest=user_digest, is_trial=False
    )
    return totals.sums_of(rows)


def use_of(sums: Any, tenant: str, user: str | None) -> QuotaUse:
    """Convert a row of summed usage into a `QuotaUse`. Only root runs count as runs."""
    tokens = sums.input_tokens + sums.output_tokens
    return QuotaUse(tenant=tenant or None, user=user, runs=sums.roots, tokens=tokens, cost=totals.rounded(sums.cost))


def view(row: Any, used: QuotaUse) -> Quota:
    """Build the public `Quota` from a quota's row and its use."""
    stored = {name: getattr(row, name) for name in ("id", "user", "per", "max_cost", "max_tokens", "max_runs")}
    return Quota(**stored, tenant=row.tenant or None, used=used, resets_at=end_of(row.per, now()))
