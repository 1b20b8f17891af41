"""Scores, by which people and programs judge runs."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from retinue_registry.common.limits import REASON_CHARACTERS
from retinue_registry.common.names import Name
from retinue_registry.definitions.base import Number, Storable
from retinue_registry.records.base import Record, Request


class NewScore(Request):
    value: Number[Annotated[float, Field(ge=0, le=1)]] = Field(
        description="Under 0.5, a rollout counts the tree as bad."
    )
    name: Name = "quality"
    comment: Storable[Annotated[str, Field(max_length=REASON_CHARACTERS)]] | None = None


class Score(Record):
    """One scorer's judgement of a run, from 0 to 1."""

    run_id: str
    name: str
    value: float
    comment: str | None
    scorer: str
    time: datetime
