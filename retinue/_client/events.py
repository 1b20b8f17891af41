"""`app.events`: sending events to flows, and seeing what waits for them. Both need only the database."""

import asyncio
from typing import Any

from retinue._engine.engine import Engine
from retinue._operations.events import send_event
from retinue_registry.common import limits
from retinue_registry.records.base import build_request
from retinue_registry.records.events import EventWait, NewEvent, SentEvent
from retinue_registry.store.tree import sent_events


class Events:
    """Sending events to flows, and seeing which steps wait for them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def send(self, key: str, data: Any = None, *, id: str | None = None, tenant: str | None = None) -> SentEvent:
        """Wake every step that waits for this key. The event is kept for 7 days, for steps that wait later.

        Args:
            key: What a `wait_for` names.
            data: Any JSON value. It becomes the step's output.
            id: A second event with this key and this id is dropped.
            tenant: Only this tenant's runs get it. With none, only the runs that have no tenant do.
        """
        fields = {"key": key, "data": data, "id": id, "tenant": tenant}
        return await send_event(self._engine, await asyncio.to_thread(build_request, NewEvent, fields))

    async def waits(
        self, *, key: str | None = None, tenant: str | None = None, after: int | None = None, limit: int = 100
    ) -> list[EventWait]:
        """The steps that wait for an event, oldest first. `after` is the last id of the previous page."""
        limits.check_page_size(limit)
        limits.check_cursor(after)
        limits.check_length(limits.FILTER_CHARACTERS, key=key, tenant=tenant)
        return await self._engine.database.read(sent_events.waits, key, tenant, after or 0, limit)
