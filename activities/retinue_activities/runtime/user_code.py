"""Calls users' functions, sync or async, in such a way that a stuck function holds up nothing else."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

from retinue_registry.common.durations import format_duration

T = TypeVar("T")

_unfinished: set[asyncio.Task[Any]] = set()  # The event loop keeps only weak references to tasks.


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function and return its result. If cancelled, still wait until the function has ended."""
    try:
        if inspect.iscoroutinefunction(function):
            result = function(*args, **kwargs)
        else:
            result = await _in_own_thread(lambda: function(*args, **kwargs))
        result = await result if inspect.isawaitable(result) else result
        while inspect.iscoroutine(result):  # An async decorator may return its function's coroutine unawaited.
            result = await result
        return result
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"The function raised {error!r}") from error  # The original would stop the event loop.


async def call_within(timeout: timedelta, function: Callable[..., Any], /, *args: Any) -> Any:
    """Call a sync or async function and return its result. After `timeout`, abandon it and raise `TimeoutError`."""
    task = detach(call(function, *args))
    try:
        await asyncio.wait([task], timeout=timeout.total_seconds())
        if not task.done() or task.cancelled():
            raise TimeoutError(f"The function did not return within {format_duration(timeout)}.")
        return task.result()
    finally:
        task.cancel()


def detach(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Start a task that the caller may abandon. An exception that nobody reads from the task is not logged."""
    task = asyncio.create_task(work)
    _unfinished.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _unfinished.discard(task)
    if not task.cancelled():
        task.exception()  # Reading the exception keeps asyncio from logging it.


async def _in_own_thread(function: Callable[[], Any]) -> Any:
    """Run a blocking function in a new daemon thread, and return its result.

    A thread pool would run out of threads as functions get stuck, and would keep the process from exiting.
    """
    ended: Future[tuple[Any, BaseException | None]] = Future()

    def run() -> None:
        try:
            ended.set_result((function(), None))
        except BaseException as error:
            ended.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="retinue-tool", daemon=True).start()
    waiter = asyncio.wrap_future(ended)
    try:
        await asyncio.wait([waiter])
    except asyncio.CancelledError:
        await asyncio.wait([waiter])
        raise
    result, error = waiter.result()
    if error is not None:
        raise error
    return result
