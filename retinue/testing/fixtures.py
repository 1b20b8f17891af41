"""Retinue's pytest plugin."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial

import pytest

from retinue.testing import TestKit


@pytest.fixture(scope="session")
def retinue_temporal(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Start a Temporal server that all tests share, and yield its address.

    Override this fixture to use another server.
    """
    from retinue._server.embedded import embedded_server

    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    yield loop.run_until_complete(
        stack.enter_async_context(embedded_server(tmp_path_factory.mktemp("temporal")))
    ).address
    loop.run_until_complete(stack.aclose())
    loop.close()


@pytest.fixture
def retinue_kit(retinue_temporal: str) -> Callable[..., TestKit]:
    """Return a function that makes a `TestKit` on the shared server.

    Use it as `async with retinue_kit(app) as kit`, under any async test runner.
    """
    return partial(TestKit, temporal=retinue_temporal)
