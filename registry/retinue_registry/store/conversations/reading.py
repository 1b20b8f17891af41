"""Reads a conversation from outside its runs: its row, its roots and the place of a message in its transcript."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, exists, func
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, select

from retinue_registry.common.errors import Remedy, RetinueError
from retinue_registry.store.conversations import turns
from retinue_registry.store.sql import scopes
from retinue_registry.store.sql.batches import batches
from retinue_registry.store.sql.tables import ConversationRow, EventRow, MessageRow, RunRow, TreeRow
from retinue_registry.store.tree import events, run_state


class ConversationKey(NamedTuple):
    tenant: str
    """The tenant's name, which is empty for a conversation that has no tenant."""
    id: str


class Progress(NamedTuple):
    """What a follower has to know before it reads a conversation's events."""

    length: int
    """The row's `length`, which changes when a run joins."""
    live_roots: dict[str, bool]
    """Says of each root whose tree has an open run whether the root itself is open. A follower polls only these."""
    last_event_id: int
    last_writer: str | None
    """The id of the root that has logged the last event."""


def require(session: Session, key: ConversationKey) -> ConversationRow:
    if (row := session.get(ConversationRow, tuple(key))) is None:
        message = f"There is no conversation with the id '{key.id}'. Check the id and the tenant."
        raise RetinueError("unknown_conversation", message, Remedy.LIST_RUNS)
    return row


def last_message_id(session: Session, conversation: ConversationRow) -> str | None:
    """Return the id of the conversation's last message. The run that holds the turn may be another user's."""
    head = select(RunRow.head).where(RunRow.id == conversation.holder)
    holders_head = conversation.holder and session.exec(head, execution_options=scopes.UNSCOPED).first()
    return holders_head or conversation.head


def has_message(session: Session, key: ConversationKey, message_id: str) -> bool:
    """Return whether a run of the conversation that is in the current scope has stored this message."""
    query = select(TreeRow.lineage).join(MessageRow, col(MessageRow.root_id) == TreeRow.root_id)
    return session.exec(query.where(MessageRow.id == message_id)).first() == turns.lineage_of(*key)


def in_scope(session: Session, root_ids: Collection[str]) -> set[str]:
    """Return the ids of those trees that the current scope reaches. Staff can add runs to a user's conversation."""
    return set(session.exec(select(TreeRow.root_id).where(col(TreeRow.root_id).in_(root_ids))))


def newest_roots(session: Session, key: ConversationKey, limit: int) -> list[RunRow]:
    """Return the roots that were started last, oldest first."""
    query = select(RunRow).where(_is_root_of(key)).order_by(col(RunRow.created_at).desc(), col(RunRow.id).desc())
    return list(session.exec(query.limit(limit)))[::-1]


def latest_of_its_user(session: Session, key: ConversationKey) -> tuple[RunRow, TreeRow]:
    """Return the root that was started last, and its tree. A root of the conversation's own user is preferred."""
    conversation = require(session, key)
    query = select(RunRow, TreeRow).join(TreeRow, col(TreeRow.root_id) == RunRow.id)
    if conversation.user_digest:
        query = query.order_by(col(RunRow.user_digest) != conversation.user_digest)
    query = query.where(_is_root_of(key), ~col(TreeRow.pruned)).order_by(col(RunRow.created_at).desc())
    if (found := session.exec(query.limit(1)).first()) is None:
        raise RetinueError("unknown_conversation", f"The conversation '{key.id}' is being pruned. Start a new one.")
    return found


def progress(session: Session, key: ConversationKey) -> Progress:
    """Return how far a conversation has come.

    `length` is read first, so a root that joins meanwhile changes it. One statement reads the rest, because on
    PostgreSQL a root that ended between two statements would show neither as live nor with its last event.
    """
    length, member = require(session, key).length, aliased(RunRow)
    is_live = exists().where(col(member.root_id) == RunRow.id, col(member.ended_at).is_(None))
    last_event = select(func.coalesce(func.max(col(EventRow.id)), 0)).where(EventRow.run_id == RunRow.id)
    last_event_id = last_event.scalar_subquery()
    last_writer = select(RunRow.id).where(_is_root_of(key)).order_by(last_event_id.desc()).limit(1).correlate(None)
    query = select(last_event_id, col(RunRow.id), is_live, col(RunRow.ended_at).is_(None)).where(_is_root_of(key))
    roots = session.exec(query.where(is_live | (col(RunRow.id) == last_writer.scalar_subquery()))).all()
    live_roots = {root_id: bool(is_open) for _, root_id, has_open_run, is_open in roots if has_open_run}
    return Progress(length, live_roots, *max((root[:2] for root in roots), default=(0, None)))


def wait_for_writer(session: Session, root_id: str) -> None:
    """Return once the transaction that is writing to this tree, if there is one, has ended."""
    run_state.lock_if_recorded(session, root_id)


def events_between(session: Session, key: ConversationKey, after: int, until: int, limit: int) -> events.Page:
    """Return a page of the events of the conversation's roots that follow the id `after`, up to the id `until`."""
    return events.of_runs(session, select(RunRow.id).where(_is_root_of(key)), after, until, limit)


def lengths(session: Session, keys: Collection[ConversationKey]) -> dict[ConversationKey, int]:
    """Return the `length` of each of these conversations. Those that do not exist are left out."""
    tenant, id = col(ConversationRow.tenant), col(ConversationRow.id)
    found: dict[ConversationKey, int] = {}
    for some in batches(keys):
        # SQLite uses the primary key for lists of single values, but not for a list of pairs.
        tenants, ids = map(set, zip(*some, strict=True))
        query = select(tenant, id, col(ConversationRow.length)).where(tenant.in_(tenants), id.in_(ids))
        found |= {ConversationKey(*row[:2]): row[2] for row in session.exec(query)}
    return found


def _is_root_of(key: ConversationKey) -> ColumnElement[bool]:
    return (col(RunRow.conversation) == key.id) & (col(RunRow.tenant) == key.tenant)
