"""The fixtures that the tests of runs, callees and workers share."""

import pytest

from retinue_activities.runtime import monitor
from tests.runs.direct import DirectWorld


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(monitor, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(monitor, "_TEXT_POLL_SECONDS", 0.05)


@pytest.fixture
def make_direct(no_logged_crashes, provider, tmp_path, migrated_database_url):
    """Makes a world without Temporal, whose runs the test moves one activity at a time."""
    made = []

    def make(**options):
        made.append(DirectWorld(tmp_path, provider, migrated_database_url, **options))
        return made[-1]

    yield make
    for world in made:
        world.app._engine.database.close()


@pytest.fixture
def direct(make_direct):
    return make_direct()
