"""Opening the app for a command that starts runs, and waiting for one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from retinue._app import Retinue
from retinue.cli.terminal.foreground import Foreground, Until
from retinue.cli.terminal.output import Output
from retinue_registry.common.errors import RetinueError
from retinue_registry.records.approvals import Actor

_WORKER_WAIT_SECONDS = 4


async def start_and_wait(
    output: Output,
    app: Retinue,
    begin: Callable[[], Awaitable[str]],
    detach: bool,
    who: Actor,
    until: Until,
    stream: bool = False,
) -> int:
    """Call `begin`, which starts a run and returns its id. Then report the run, and return the exit status."""
    async with connected(output, app, detach):
        handle = app.runs.get(await begin())
        if detach:
            output.result(await handle.show(), handle.id)
            return 0
        return await Foreground(output, app, handle, who, stream).wait_and_report(until)


@asynccontextmanager
async def connected(output: Output, app: Retinue, detach: bool) -> AsyncIterator[None]:
    """Open the app, unless nothing would work on the runs that the command starts."""
    if detach and not app._engine.has_server:
        message = "--detach needs a server that outlives this command. Start `retinue dev` first."
        raise RetinueError("no_server", message)
    async with app:
        if not await finds_worker(app):
            if not detach:
                raise RetinueError("no_worker", f"{app._engine.no_worker_advice} Or queue the run with --detach.")
            output.note(f"{app._engine.no_worker_advice} The run waits until then.")
        yield


async def finds_worker(app: Retinue) -> bool:
    """Whether a worker serves the app's queue. One that is just starting gets a few seconds."""
    for _ in range(_WORKER_WAIT_SECONDS * 4):
        if app._engine.owns_server or await app._engine.has_worker():
            return True
        await asyncio.sleep(0.25)
    return False
