"""The one way in which a run's activities write to the database. `store/tree/fencing.py` has the rule."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Concatenate, ParamSpec, TypeVar

from sqlmodel import Session
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from retinue_activities.runtime import current_run
from retinue_registry.records.runs import AttemptToken
from retinue_registry.store.sql.database import Database
from retinue_registry.store.tree import fencing
from retinue_registry.store.tree.fencing import Lane

P = ParamSpec("P")
T = TypeVar("T")

_attempt = ContextVar[tuple[Lane, AttemptToken]]("attempt")


@contextmanager
def attempting(lane: Lane, position: Sequence[int]) -> Iterator[None]:
    """Give the current attempt its token. `position` is the point in the workflow at which the activity was started."""
    info = activity.info()
    token = AttemptToken(str(info.workflow_run_id), (*position, info.attempt), secrets.token_hex(4))
    previous = _attempt.set((lane, token))
    try:
        yield
    finally:
        _attempt.reset(previous)


def token() -> AttemptToken:
    """Return the token of the current attempt."""
    return _attempt.get()[1]


def admit(session: Session) -> None:
    """Lock the current run's tree, and raise `Superseded` or `OtherExecution` unless this attempt may write."""
    fencing.admit(session, current_run.run_id(), *_attempt.get())


async def write(database: Database, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `work` under the lock of the current run's tree, unless a newer attempt has begun."""

    def fenced(session: Session) -> T:
        admit(session)
        return work(session, *args, **kwargs)

    return await database.write_in_group(current_run.root_id(), fenced)


async def write_unfenced(
    database: Database, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run `work` in the current tree's queue of writes, even if a newer attempt has begun.

    This is for a charge, because the money was spent, and for work that calls `admit` itself.
    """
    return await database.write_in_group(current_run.root_id(), lambda session: work(session, *args, **kwargs))


async def refuse_if_continued() -> None:
    """Raise `Superseded` if the current activity's workflow execution has continued as new.

    The database cannot tell a stalled task of such an execution from the live task of a workflow that was reset.
    """
    handle = activity.client().get_workflow_handle(current_run.run_id(), run_id=token().execution)
    with suppress(RPCError):  # If Temporal cannot say, a live workflow runs the activity again.
        if (await handle.describe()).status is not WorkflowExecutionStatus.CONTINUED_AS_NEW:
            return
    raise fencing.Superseded
