"""Gives each upgrade a server and a database of its own, through the variables that the released code reads too."""

import uuid

import pytest
from cryptography.fernet import Fernet

from retinue._server.embedded import embedded_server


@pytest.fixture
async def temporal(tmp_path):
    """Start a server for each test, because the scenes' runs have fixed ids."""
    async with embedded_server(
        tmp_path / "temporal", config={"limit.historyCount.suggestContinueAsNew": 200}
    ) as server:
        yield server.address


@pytest.fixture
def settings(request, temporal, tmp_path, monkeypatch):
    on_postgres = request.config.getoption("--postgres")
    url = request.getfixturevalue("postgres").new_database() if on_postgres else f"sqlite:///{tmp_path / 'retinue.db'}"
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal)
    monkeypatch.setenv("RETINUE_DATABASE_URL", url)
    monkeypatch.setenv("RETINUE_TASK_QUEUE", f"test-{uuid.uuid4()}")
    monkeypatch.setenv("RETINUE_ENCRYPTION_KEYS", Fernet.generate_key().decode())
