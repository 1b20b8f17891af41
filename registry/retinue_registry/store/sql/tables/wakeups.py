"""The outbox of wake-ups."""

from sqlalchemy import Index

from retinue_registry.store.sql.columns import serial_key
from retinue_registry.store.sql.tables.base import Table


class WakeupRow(Table, table=True):
    """A change that a run's workflow has not read yet. The activity that reads the change deletes the row."""

    __tablename__ = "retinue_wakeups"
    __table_args__ = (
        Index("retinue_wakeups_of_run", "run_id"),
        Index("retinue_wakeups_to_repeat", "task_queue", "is_repeated", "id"),
        {"sqlite_autoincrement": True},  # The sweeper relies on ids that are never used again.
    )

    id: int | None = serial_key()
    run_id: str
    step_key: str
    """The key of the flow's step that the change concerns. It is empty if the change concerns no step."""
    call_key: str
    """The key of the call whose approval has closed, or an empty string for any other change."""
    task_queue: str
    is_repeated: bool = False
    """True once the sweeper has signalled the workflow. Temporal keeps a signal, so one repeat is enough."""
