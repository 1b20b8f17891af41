import pytest


@pytest.fixture(autouse=True)
def _quick_polling(monkeypatch):
    monkeypatch.setattr("retinue_activities.upkeep.rollout_judge._INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr("retinue_activities.upkeep.hook_dispatcher._POLL_SECONDS", 0.1)
