from dataclasses import replace
from datetime import timedelta

import pytest

from retinue_workflows import supervisor


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(supervisor, "_RETRY", replace(supervisor._RETRY, initial_interval=timedelta(milliseconds=10)))
