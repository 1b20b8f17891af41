"""The rule for when an approval has expired: at its `expires_at`, even if no worker is running to record that."""

from datetime import datetime

from sqlalchemy import ColumnElement
from sqlmodel import col

from retinue_registry.common.system import now
from retinue_registry.records.approvals import ApprovalStatus
from retinue_registry.store.sql.tables import ApprovalRow


def end_by_cutoff(row: ApprovalRow, cutoff: datetime | None) -> None:
    """Make a new approval end as withdrawn at `cutoff`, unless the approval expires by then or `cutoff` is `None`.

    The cutoff is the time at which the run that asks has to stop.
    """
    if cutoff and (row.expires_at is None or cutoff < row.expires_at):
        row.expires_at, row.lapses_as = cutoff, ApprovalStatus.WITHDRAWN.value


def status_of(row: ApprovalRow, timer_fired: bool = False) -> ApprovalStatus:
    """Return the approval's status now. A pending approval whose time is up counts as expired or withdrawn.

    `timer_fired` means that the time is up whatever the local clock says, because Temporal's clock may be ahead.
    """
    is_due = timer_fired or (row.expires_at is not None and row.expires_at <= now())
    return ApprovalStatus(row.lapses_as if is_due and row.status == ApprovalStatus.PENDING else row.status)


def was_withdrawn_at(cutoff: datetime) -> ColumnElement[bool]:
    """Return the SQL condition for the approvals that were withdrawn at `cutoff`, the time their run had to stop."""
    return (col(ApprovalRow.status) == ApprovalStatus.WITHDRAWN.value) & (col(ApprovalRow.expires_at) == cutoff)


def has_status(status: ApprovalStatus) -> ColumnElement[bool]:
    """Return the SQL condition for the approvals that have this status now.

    An approval that is stored as pending counts as expired or withdrawn once its time is up.
    """
    stored, expires_at = col(ApprovalRow.status), col(ApprovalRow.expires_at)
    is_due = expires_at.is_not(None) & (expires_at <= now())
    if status is ApprovalStatus.PENDING:
        return (stored == status.value) & ~is_due
    overdue = (stored == ApprovalStatus.PENDING.value) & is_due
    return (stored == status.value) | (overdue & (col(ApprovalRow.lapses_as) == status.value))
