"""The attempts' tokens, the receipts of charges, and one outbox in place of the columns that asked for a wake-up."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("retinue_runs", sa.Column("turns_attempt", sa.Text))
    op.add_column("retinue_runs", sa.Column("bookkeeping_attempt", sa.Text))
    op.add_column("retinue_tool_calls", sa.Column("attempt", sa.Text))
    op.create_table(
        "retinue_receipts",
        sa.Column("root_id", sa.String, primary_key=True),
        sa.Column("id", sa.String, primary_key=True),
    )
    op.create_table(
        "retinue_wakeups",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run_id", sa.String, nullable=False),
        sa.Column("step_key", sa.String, nullable=False),
        sa.Column("call_key", sa.String, nullable=False),
        sa.Column("task_queue", sa.String, nullable=False),
        sa.Column("is_repeated", sa.Boolean, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("retinue_wakeups_of_run", "retinue_wakeups", ["run_id"])
    op.create_index("retinue_wakeups_to_repeat", "retinue_wakeups", ["task_queue", "is_repeated", "id"])

    insert = "INSERT INTO retinue_wakeups (run_id, step_key, call_key, task_queue, is_repeated)"
    # A queued run was woken through the row of the run before it, so every queued run gets a wake-up. That also starts
    # a run that is queued behind one which only waits for people.
    op.execute(
        f"{insert} SELECT id, '', '', task_queue, FALSE FROM retinue_runs "
        "WHERE ended_at IS NULL AND (wake_requested_at IS NOT NULL OR queued)"
    )
    op.execute(
        f"{insert} SELECT run_id, step_key, '', task_queue, FALSE FROM retinue_event_waits WHERE sent_at IS NOT NULL"
    )

    for table, index, column in [
        ("retinue_runs", "retinue_runs_to_wake", "wake_requested_at"),
        ("retinue_event_waits", "retinue_event_waits_due", "sent_at"),
        ("retinue_approvals", "retinue_approvals_unheard", "acknowledged"),
    ]:
        op.drop_index(index, table)
        op.drop_column(table, column)
    op.drop_column("retinue_runs", "last_charged")
    op.create_index("retinue_approvals_of_run", "retinue_approvals", ["run_id", "decided_at"])
