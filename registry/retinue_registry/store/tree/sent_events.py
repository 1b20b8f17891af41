"""Events that are sent from outside, and the `wait_for` steps that wait for them.

A sender takes an exclusive lock on the event's key, and a step that looks for events takes a shared lock on that key.
So either the sender finds the wait, or the step finds the event. A sender locks no tree. It only adds a wake-up for
each wait, and each flow takes the event in its next advance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import delete, exists, func
from sqlmodel import Session, col, select

from retinue_registry.common.limits import EVENT_RETENTION
from retinue_registry.common.system import now
from retinue_registry.records.events import EventWait, NewEvent, SentEvent
from retinue_registry.store.sql import digests, inserts, named_locks
from retinue_registry.store.sql.batches import BATCH
from retinue_registry.store.sql.tables import EventWaitRow, RunRow, SentEventRow, StepRow, TakenEventRow
from retinue_registry.store.tree import pauses, run_state, wakeups


def send(session: Session, event: NewEvent, data: str) -> SentEvent:
    """Store an event, unless it is a duplicate, and wake the steps that wait for its key. Return the receipt."""
    tenant, digest, id_digest = event.tenant or "", digests.of(session, event.key), digests.of(session, event.id)
    named_locks.take(session.connection(), _lock_name(tenant, digest))
    row = {"tenant": tenant, "key_digest": digest, "id_digest": id_digest or None, "data": data, "sent_at": now()}
    sent: dict[str, Any] = {"key": event.key, "id": event.id, "tenant": event.tenant, "sent_at": row["sent_at"]}
    if not inserts.insert_if_absent(session, SentEventRow, **row):
        return SentEvent(**sent, duplicate=True, woke=0)
    waiting: Any = select(col(EventWaitRow.run_id).label("id"), EventWaitRow.task_queue, EventWaitRow.step_key)
    waiting = waiting.where(EventWaitRow.key_digest == digest, EventWaitRow.tenant == tenant)
    for wait in (found := session.connection().execute(waiting).all()):
        wakeups.request(session, wait, wait.step_key)
    return SentEvent(**sent, duplicate=False, woke=len(found))


@dataclass(frozen=True)
class Wait:
    """The wait of one `wait_for` step for an event with this key. The caller holds the tree's lock."""

    session: Session
    run: RunRow
    step: StepRow
    key: str

    def start(self) -> None:
        """Register the wait, so that senders find it, and remember the id of the newest event with its key.

        A resumed step keeps its earlier `last_event_id`, so the step gets the events that were sent while its run was
        stopped.
        """
        digest = self._lock_key()
        if self.step.last_event_id is None:
            newest = select(func.max(SentEventRow.id)).filter_by(key_digest=digest, tenant=self.run.tenant)
            self.step.last_event_id = self.session.exec(newest).one() or 0
        inserts.append(
            self.session,
            EventWaitRow,
            run_id=self.run.id,
            step_key=self.step.key,
            tenant=self.run.tenant,
            task_queue=self.run.task_queue,
            key=self.key,
            key_digest=digest,
            last_event_id=self.step.last_event_id,
            since=now(),
            times_out_at=self.step.wakes_at,
        )

    def next_event(self, first_run_id: str) -> SentEventRow | None:
        """Return the oldest event that the step may take, or `None` if there is none from before the step's timeout.

        The step may take any event that was sent while it waited. It may take an earlier event only if that has not
        expired, and no step of the same tree or its resumes has taken it. `first_run_id` is the id of the tree's root
        before any resume.
        """
        is_taken = exists().where(
            col(TakenEventRow.event_id) == SentEventRow.id, col(TakenEventRow.first_run_id) == first_run_id
        )
        is_kept = col(SentEventRow.sent_at) > now() - EVENT_RETENTION
        query = select(SentEventRow).filter_by(key_digest=self._lock_key(), tenant=self.run.tenant)
        query = query.where((col(SentEventRow.id) > self.step.last_event_id) | (is_kept & ~is_taken))
        found = self.session.exec(query.order_by(col(SentEventRow.id)).limit(1)).first()
        return None if found and self.step.wakes_at and found.sent_at > self.step.wakes_at else found

    def take(self, event: SentEventRow, first_run_id: str) -> None:
        """Record that the tree whose first root is `first_run_id` has taken the event, and end the wait."""
        inserts.ensure(self.session, TakenEventRow, event_id=event.id, first_run_id=first_run_id)
        self.end()

    def end(self) -> None:
        self.step.last_event_id = None
        self.session.connection().execute(delete(EventWaitRow).filter_by(run_id=self.run.id, step_key=self.step.key))

    def _lock_key(self) -> str:
        """Take the shared lock on the event's key, and return the key's digest."""
        digest = digests.of(self.session, self.key)
        named_locks.take(self.session.connection(), _lock_name(self.run.tenant, digest), shared=True)
        return digest


def time_out(session: Session, wait: EventWait) -> None:
    """Make a waiting step time out now. The test kit uses this function to skip the wait."""
    run = run_state.lock(session, wait.run_id).run
    session.get_one(StepRow, (run.id, wait.step)).wakes_at = now()
    pauses.wake_step(session, run, wait.step)


def is_only_waiting(session: Session, run_id: str) -> bool:
    """Return whether all of the flow's open steps are waiting, and no open run has a change still to notice.

    The test kit uses this.
    """
    is_idle = run_state.read(session, run_id).run.is_idle
    return is_idle and not wakeups.any_pending(session)


def end_waits(session: Session, run_id: str) -> None:
    session.connection().execute(delete(EventWaitRow).filter_by(run_id=run_id))


def waits(session: Session, key: str | None, tenant: str | None, after: int, limit: int) -> list[EventWait]:
    """Return a page of the steps that wait for events, oldest first, starting after the wait whose id is `after`."""
    query = select(EventWaitRow, RunRow.name).join(RunRow, col(RunRow.id) == EventWaitRow.run_id)
    if key is not None:
        query = query.where(EventWaitRow.key_digest == digests.of(session, key.strip()))
    if tenant is not None:
        query = query.where(EventWaitRow.tenant == tenant)
    return [
        EventWait.model_validate(dict(row, flow=flow, step=row.step_key, tenant=row.tenant or None))
        for row, flow in session.exec(
            query.where(col(EventWaitRow.id) > after).order_by(col(EventWaitRow.id)).limit(limit)
        )
    ]


def expired(session: Session, at: datetime) -> Sequence[int | None]:
    """Return the ids of one batch of events that have expired by the time `at`.

    An event is left out while a step that was waiting when the event was sent has yet to take it.
    """
    is_awaited = exists().where(
        col(EventWaitRow.key_digest) == SentEventRow.key_digest,
        col(EventWaitRow.tenant) == SentEventRow.tenant,
        col(EventWaitRow.last_event_id) < SentEventRow.id,
    )
    old = select(SentEventRow.id).where(SentEventRow.sent_at < at - EVENT_RETENTION)
    return session.exec(old.where(~is_awaited).limit(BATCH)).all()


def remove(session: Session, event_ids: Sequence[int | None]) -> None:
    session.connection().execute(delete(TakenEventRow).where(col(TakenEventRow.event_id).in_(event_ids)))
    session.connection().execute(delete(SentEventRow).where(col(SentEventRow.id).in_(event_ids)))


def _lock_name(tenant: str, key_digest: str) -> str:
    return f"event {key_digest} {tenant}"
