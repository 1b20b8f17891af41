"""The events that other systems send to flows, and the steps that wait for them."""

from datetime import datetime

from pydantic import ConfigDict, Field, JsonValue

from retinue_registry.common.names import EventKey, Tenant
from retinue_registry.definitions.base import Storable
from retinue_registry.records.base import Record, Request


class NewEvent(Request):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    key: EventKey
    data: Storable[JsonValue] = None
    id: EventKey | None = Field(None, description="A second event with this key and this id is dropped.")
    tenant: Tenant | None = Field(None, description="Only this tenant's runs get it. Defaults to the caller's.")


class SentEvent(Record):
    """What became of an event that was sent."""

    key: str
    id: str | None
    tenant: str | None
    sent_at: datetime
    duplicate: bool
    """Whether it was dropped, because one with its id had been sent."""
    woke: int
    """How many steps were waiting for it."""


class EventWait(Record):
    """A step that waits for an event."""

    id: int
    key: str
    run_id: str
    flow: str
    step: str
    tenant: str | None
    since: datetime
    times_out_at: datetime | None
