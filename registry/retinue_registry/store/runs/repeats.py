"""Distinguishing a client's retry from a new request when the client sends no id.

A request repeats an earlier equal request from the same sender in two cases: the client marks it as a retry, or the
earlier request got no reply and its run was not cancelled.
"""

from typing import NamedTuple

from sqlmodel import Session, col, select

from retinue_registry.common.limits import RETRY_WINDOW
from retinue_registry.common.system import now
from retinue_registry.records.runs import RunStatus
from retinue_registry.store.sql import digests, named_locks
from retinue_registry.store.sql.tables import CALL_HAS_BEGUN, RunRow, ToolCallRow, TreeRow
from retinue_registry.store.tree import run_state


class ClientAttempt(NamedTuple):
    """One request to start a run, from a client that may send the same request again."""

    fingerprint: str
    """A value that is the same for equal requests from one sender."""
    is_retry: bool = False


def claim_earlier(session: Session, attempt: ClientAttempt) -> RunRow | None:
    """Return the run that an equal, recent client request started, or `None` if this request counts as new.

    A request repeats an earlier one if it says that it is a retry, or if the earlier client got no reply. The run's
    no-reply flag is cleared. A lock keeps equal requests from starting a run until the transaction ends.
    """
    named_locks.take(session.connection(), f"request {attempt.fingerprint}")
    query = select(RunRow).join(TreeRow, col(TreeRow.root_id) == RunRow.id)
    query = query.where(TreeRow.request_digest == digests.of(session, attempt.fingerprint))
    query = query.where(RunRow.created_at > now() - RETRY_WINDOW, col(TreeRow.pruned).is_not(True))
    query = query if attempt.is_retry else query.where(col(TreeRow.is_unanswered), RunRow.status != RunStatus.CANCELLED)
    query = query.order_by(col(TreeRow.is_unanswered).desc(), col(RunRow.created_at).desc())
    if run := session.exec(query.limit(1)).first():
        run_state.lock(session, run.id).tree.is_unanswered = False
    return run


def remember(session: Session, run_id: str, attempt: ClientAttempt) -> None:
    """Store the digest of the request that started a root run, so that a retry can find the run."""
    session.get_one(TreeRow, run_id).request_digest = digests.of(session, attempt.fingerprint)


def has_called_tools(session: Session, root_id: str) -> bool:
    begun = select(ToolCallRow.root_id).where(ToolCallRow.root_id == root_id, CALL_HAS_BEGUN)
    return session.exec(begun.limit(1)).first() is not None


def mark_unanswered(session: Session, run_id: str) -> None:
    """Record that the client which started this run got no reply, so that its next equal request gets the same run."""
    run_state.lock(session, run_id).tree.is_unanswered = True
