"""What PostgreSQL reads to answer a query, once its tables have grown."""

import pytest
from sqlalchemy import text
from sqlmodel import select

from retinue import AgentDefinition
from retinue_registry.store.sql.tables import RunRow

pytestmark = pytest.mark.database

_COPY_THE_VERSION = """
    INSERT INTO retinue_versions (name, version, definition, created_at, author, rolled_back, recalled)
    SELECT name, number, definition, created_at, author, false, false
    FROM retinue_versions, generate_series(2, 2000) AS number WHERE name = 'stored'
"""


async def test_a_read_of_runs_finds_their_recalls_without_a_scan_of_all_versions(world):
    await world.app.agents.save(AgentDefinition(name="stored", model="openai:gpt-5"))

    def plan(session):
        session.execute(text(_COPY_THE_VERSION))
        session.execute(text("ANALYZE retinue_versions"))
        query = select(RunRow).limit(50).compile(session.get_bind(), compile_kwargs={"literal_binds": True})
        return "\n".join(session.scalars(text(f"EXPLAIN {query}")))

    assert "Index Scan using retinue_versions_pkey" in await world.app._engine.database.write(plan)
