"""Opens the app for a command that starts runs, and waits for the run that the command starts."""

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
    start: Callable[[], Awaitable[str]],
    detach: bool,
    actor: Actor,
    until: Until,
    stream: bool = False,
) -> int:
    """Call `start`, which starts a run and returns its id. Then print the run, and return the exit status.

    With `detach`, the run's id is printed at once. Otherwise the command waits for the run first. `until` says whether
    that wait also ends when the run waits for a person. `actor` is who decides the approvals that are answered at the
    terminal, and `stream` prints the model's text as it is written.
    """
    async with connected(output, app, detach):
        handle = app.runs.get(await start())
        if detach:
            output.result(await handle.show(), handle.id)
            return 0
        return await Foreground(output, app, handle, actor, stream).wait_and_report(until)


@asynccontextmanager
async def connected(output: Output, app: Retinue, detach: bool) -> AsyncIterator[None]:
    """Open the app, or raise `RetinueError` if no worker would execute the runs that the command starts.

    With `detach`, a missing worker causes only a warning, but the server must outlive the command.
    """
    if detach and not app._engine.has_server:
        message = "--detach needs a server that outlives this command. Start `retinue dev` first."
        raise RetinueError("no_server", message)
    async with app:
        if not await wait_for_worker(app):
            if not detach:
                raise RetinueError("no_worker", f"{app._engine.no_worker_advice} Or queue the run with --detach.")
            output.note(f"{app._engine.no_worker_advice} The run waits until then.")
        yield


async def wait_for_worker(app: Retinue) -> bool:
    """Return whether a worker serves the app's task queue. Wait a few seconds, in case a worker is starting."""
    for _ in range(_WORKER_WAIT_SECONDS * 4):
        if app._engine.owns_server or await app._engine.has_worker():
            return True
        await asyncio.sleep(0.25)
    return False
