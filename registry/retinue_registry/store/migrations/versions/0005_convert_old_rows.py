"""Converts the hook events and standing rules that release 0.1.0 stored, which databases of 0.2.0 can still hold."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlmodel import UTCDateTime

from retinue_registry.common import json_values
from retinue_registry.common.schema_defaults import with_defaults
from retinue_registry.common.system import now
from retinue_registry.store.sql.columns import Content, Json

revision = "0005"
down_revision = "0004"

_BATCH = 500
_MARKERS_KEPT = timedelta(days=7)


def _table(name: str, untyped: str, **typed: Any) -> sa.TableClause:
    columns = [*map(sa.column, untyped.split()), *(sa.column(name, sql_type) for name, sql_type in typed.items())]
    return sa.table(f"retinue_{name}", *columns)


_EVENTS = _table("notices", "id run_id task_queue attempts", time=UTCDateTime(), taken_by=Json())
_DELIVERIES = _table(
    "deliveries", "event_id hook kind run_id task_queue attempts", time=UTCDateTime(), due_at=UTCDateTime()
)
_RULES = _table("rules", "id", args=Content())
_AUDIT = _table("audit", "action approval_id rule_id")
_APPROVALS = _table("approvals", "id", reply_schema=Content())


def upgrade() -> None:
    _mark_handled_events(op.get_bind())
    with op.batch_alter_table("retinue_notices") as events:
        events.drop_column("taken_by")
        events.drop_column("attempts")
    _add_defaults_to_rules(op.get_bind())


def _mark_handled_events(connection: sa.Connection) -> None:
    """Keep each event that is being retried away from the hooks that have already handled it.

    Release 0.1.0 listed those hooks in the event's row. Each now gets a delivery as a marker, which keeps a worker from
    adding a real delivery for that hook. No hook listens to the marker's kind, so workers delete it once it is overdue.
    """
    marker = {"kind": "handled", "attempts": 0, "due_at": now() + _MARKERS_KEPT}
    for events in _batches(connection, sa.select(_EVENTS).where(_EVENTS.c.attempts > 0), _EVENTS.c.id):
        markers = [
            dict(
                marker, event_id=event.id, hook=hook, run_id=event.run_id, task_queue=event.task_queue, time=event.time
            )
            for event in events
            for hook in set(map(_current_hook_name, event.taken_by))
        ]
        if markers:
            connection.execute(sa.insert(_DELIVERIES), markers)


def _current_hook_name(old_name: str) -> str:
    """Return the name that workers now give the hook which release 0.1.0 called `position:name`.

    Hooks with the same name are numbered from the second on. Lambdas all have one name, and so do partials and callable
    objects. Such a hook is assumed to be numbered unless it is the first hook, and gets the event twice if that is
    wrong. Two named functions with the same name cannot be told apart, so the event counts as handled by the first.
    """
    position, _, name = old_name.partition(":")
    return f"{name} ({int(position) + 1})" if name in ("<lambda>", "hook") and position != "0" else name


def _add_defaults_to_rules(connection: sa.Connection) -> None:
    """Add to each standing rule the default arguments that its tool had when the rule was made.

    The defaults come from the approval that created the rule. A rule whose approval was pruned stays as it is.
    """
    created = (_AUDIT.c.rule_id == _RULES.c.id) & (_AUDIT.c.action == "rule.created")
    query = sa.select(_RULES, _APPROVALS.c.reply_schema).where(_RULES.c.args.is_not(None))
    query = query.join_from(_RULES, _AUDIT, created).join(_APPROVALS, _APPROVALS.c.id == _AUDIT.c.approval_id)
    for rules in _batches(connection, query, _RULES.c.id):
        for rule in rules:
            with suppress(TypeError):  # An MCP server's malformed schema must not block the upgrade.
                if not json_values.same(args := with_defaults(rule.reply_schema or {}, rule.args), rule.args):
                    connection.execute(sa.update(_RULES).where(_RULES.c.id == rule.id).values(args=args))


def _batches(connection: sa.Connection, query: Any, id_column: Any) -> Iterator[Sequence[Any]]:
    """Yield the query's rows a batch at a time, in the order of their ids, so that memory use stays flat."""
    last_id = ""
    while rows := connection.execute(query.where(id_column > last_id).order_by(id_column).limit(_BATCH)).all():
        yield rows
        last_id = rows[-1].id
