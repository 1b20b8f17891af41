"""What the process that `forking` forks has imported."""

import gc
import importlib

from tests.support import shortcuts

for name in (
    "alembic.command",
    "openai.resources.chat",
    "pydantic_ai.models.openai",
    "retinue._client.handle",
    "retinue._engine.worker",
    "retinue.cli",
    "retinue.cli.serving",
):
    importlib.import_module(name)
shortcuts.apply()
gc.freeze()
