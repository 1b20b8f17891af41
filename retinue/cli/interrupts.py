"""Runs a command's coroutine until it ends, or until Ctrl-C or SIGTERM cancels it."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_BLOCKED_SECONDS = 15  # After this long, Temporal has given a blocked worker's tasks to other workers.


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a new event loop and return its result. Ctrl-C or SIGTERM cancels it."""
    # `asyncio.run` would wait for ever for an abandoned tool that ignores cancellation.
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with ExitStack() as stack:
        with suppress(NotImplementedError):  # Windows has no `add_signal_handler`.
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, task.cancel)
                # The loop still receives the signal through its wake-up socket. This handler runs even while the loop
                # is blocked.
                signal.signal(number, lambda *_: _exit_if_blocked(loop))
            stack.callback(signal.alarm, 0)
        stack.callback(_cancel_remaining_tasks, loop)
        return loop.run_until_complete(task)


def _exit_if_blocked(loop: asyncio.AbstractEventLoop) -> None:
    """Set an alarm that ends the process. The event loop keeps postponing the alarm unless the loop is blocked."""

    def postpone() -> None:
        signal.alarm(_BLOCKED_SECONDS)
        loop.call_later(1, postpone)

    signal.signal(signal.SIGALRM, _exit_now)
    signal.alarm(_BLOCKED_SECONDS)
    loop.call_soon_threadsafe(postpone)


def _exit_now(number: int, frame: FrameType | None) -> None:
    where = "".join(traceback.format_stack(frame, limit=5))
    message = "Exiting now, since this code blocks the event loop. If it is an async tool, make it a plain function."
    os.write(sys.stderr.fileno(), f"{message}\n{where}".encode())
    os._exit(1)


def _cancel_remaining_tasks(loop: asyncio.AbstractEventLoop) -> None:
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=1))
    # The command is over, so errors of abandoned tasks are not logged.
    loop.set_exception_handler(lambda loop, context: None)
