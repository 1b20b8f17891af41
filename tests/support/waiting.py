import asyncio
import inspect
import time

_PATIENCE_SECONDS = 45


async def eventually(condition):
    """Poll until the condition, sync or async, gives something true, and return that."""
    give_up_at, pause = time.monotonic() + _PATIENCE_SECONDS, 0.02
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < give_up_at, f"Never came true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(pause)
        pause = min(pause * 1.2, 0.2)  # Polling takes CPU from the work that it waits for.
