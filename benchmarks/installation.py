"""Retinue alone, as it is deployed: PostgreSQL, workers in processes of their own, and a client."""

import asyncio
import os
import sys
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from benchmarks.scale_app import make_app
from retinue_registry.store.sql.database import Database
from tests.support.postgres import running_postgres
from tests.support.resources import ProcessAccount


@asynccontextmanager
async def new_settings(server):
    """Yields the settings for `make_app`, with a task queue and a migrated PostgreSQL database of their own."""
    with running_postgres() as postgres:
        url = postgres.new_database()
        await (database := Database(url)).upgrade()
        database.close()
        yield {"temporal": server.address, "database_url": url, "task_queue": str(uuid.uuid4())}


@asynccontextmanager
async def installation(server, workers=1, **environment):
    """Yields the client, and the first worker's `ProcessAccount`. With no workers, the client's process runs one.

    `environment` has further variables for the workers.
    """
    async with AsyncExitStack() as stack:
        client = make_app(**(settings := await stack.enter_async_context(new_settings(server))))
        variables = environment | {
            "TEMPORAL_ADDRESS": server.address,
            "RETINUE_DATABASE_URL": settings["database_url"],
            "RETINUE_TASK_QUEUE": settings["task_queue"],
            "RETINUE_APP": "benchmarks.scale_app:app",
        }
        accounts = [await stack.enter_async_context(_worker(variables)) for _ in range(workers)]
        async with client, nullcontext() if workers else client.worker():
            await client.run("result", "1")
            yield client, next(iter(accounts), None)


@asynccontextmanager
async def _worker(variables):
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "retinue", "worker", env=os.environ | variables, stdout=asyncio.subprocess.PIPE
    )
    try:
        await worker.stdout.readuntil(b"ready")
        yield ProcessAccount(worker.pid)
    finally:
        worker.kill()
        await worker.wait()


async def seconds_of(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began
