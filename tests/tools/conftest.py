from dataclasses import replace
from datetime import timedelta

import pytest

from retinue_workflows import scope


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(scope, "_RETRY", replace(scope._RETRY, initial_interval=timedelta(milliseconds=10)))
