from datetime import timedelta

import pytest
from sqlmodel import select

from retinue import ApprovalStatus
from retinue_registry.common.system import now
from retinue_registry.store.approvals import expiry
from retinue_registry.store.sql.tables import ApprovalRow

PAST, FUTURE = timedelta(hours=-1), timedelta(hours=1)


@pytest.mark.database
@pytest.mark.parametrize(
    ("stored", "expires", "cutoff", "expected"),
    [
        ("pending", None, None, "pending"),
        ("pending", FUTURE, None, "pending"),
        ("pending", PAST, FUTURE, "expired"),
        ("pending", FUTURE, PAST, "withdrawn"),
        ("pending", None, PAST, "withdrawn"),
        ("approved", PAST, None, "approved"),
    ],
)
async def test_a_row_and_a_query_agree_on_an_approvals_status(app, stored, expires, cutoff, expected):
    row = ApprovalRow(id="a", root_id="r", run_id="r", call_key="k", path=[], tool="t", args={}, status=stored)
    row.guarded = row.can_remember = False
    row.expires_at = expires and now() + expires
    expiry.end_by_cutoff(row, cutoff and now() + cutoff)

    def statuses_that_list_it(session):
        session.add(row)
        return [one for one in ApprovalStatus if session.exec(select(ApprovalRow).where(expiry.has_status(one))).all()]

    assert await app._engine.database.write(statuses_that_list_it) == [expected]
    assert expiry.status_of(row) == expected
