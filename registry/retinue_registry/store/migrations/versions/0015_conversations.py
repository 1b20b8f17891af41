"""Lets a conversation go on while one of its runs waits for people, and gives it its runs' background tasks."""

import sqlalchemy as sa
from alembic import op
from sqlmodel import UTCDateTime

revision = "0015"
down_revision = "0014"

_HOLDERS = """
UPDATE retinue_conversations SET holder = (
    SELECT id FROM retinue_runs
    WHERE conversation = retinue_conversations.id AND tenant = retinue_conversations.tenant
        AND ended_at IS NULL AND NOT queued
    ORDER BY place LIMIT 1
)
"""
# Earlier releases did not note what a model had read. Only a task that outlasted its caller is known to be unread.
_TASKS = """
INSERT INTO retinue_conversation_tasks (run_id, root_id, lineage, time, is_read, is_cleared)
SELECT task.id, task.root_id, tree.lineage, task.created_at, coalesce(task.ended_at <= caller.ended_at, false), false
FROM retinue_runs AS caller
JOIN retinue_runs AS task ON task.parent_id = caller.id
JOIN retinue_trees AS tree ON tree.root_id = caller.id
WHERE caller.conversation IS NOT NULL AND task.task IS NOT NULL
"""


def upgrade() -> None:
    op.add_column("retinue_conversations", sa.Column("holder", sa.String))
    op.add_column("retinue_conversations", sa.Column("untold", sa.Text))
    op.add_column("retinue_conversations", sa.Column("told_requests", sa.Text))
    op.add_column("retinue_runs", sa.Column("is_notice", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("retinue_trees", sa.Column("recorded_conversation", sa.Text))
    op.add_column("retinue_approvals", sa.Column("withdrawn_because", sa.Text))
    is_paused = sa.text("conversation IS NOT NULL AND paused_since IS NOT NULL")
    op.create_index(
        "retinue_runs_paused",
        "retinue_runs",
        ["conversation", "tenant"],
        postgresql_where=is_paused,
        sqlite_where=is_paused,
    )
    op.create_table(
        "retinue_conversation_tasks",
        sa.Column("run_id", sa.String, primary_key=True),
        sa.Column("root_id", sa.String, nullable=False, index=True),
        sa.Column("lineage", sa.String, nullable=False),
        sa.Column("time", UTCDateTime, nullable=False),
        sa.Column("is_read", sa.Boolean, nullable=False),
        sa.Column("is_cleared", sa.Boolean, nullable=False),
        sa.Index("retinue_conversation_tasks_newest", "lineage", "time"),
    )
    for statement in (_HOLDERS, _TASKS):
        op.execute(statement)
