import pytest

from tests.store.stored_runs import StoredRuns


@pytest.fixture
def stored(app):
    return StoredRuns(app)
