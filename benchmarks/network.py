"""The suite for a database that is across a network, and that waits for its disk."""

import asyncio
import threading
import uuid
from contextlib import ExitStack, closing, contextmanager
from statistics import median
from types import SimpleNamespace

from benchmarks.comparisons import interleaved
from benchmarks.installation import seconds_of
from benchmarks.process import Contender
from benchmarks.report import table
from benchmarks.scale_app import make_app
from retinue import FlowDefinition
from tests.support.postgres import running_postgres
from tests.support.postgres_proxy import PostgresProxy


@contextmanager
def across_a_network(database_url, round_trip_seconds):
    """Yield a URL that reaches the database with this delay. The proxy has a thread, since the suites block."""
    loop, serving = asyncio.new_event_loop(), PostgresProxy(database_url, round_trip_seconds).serving()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield asyncio.run_coroutine_threadsafe(serving.__aenter__(), loop).result().url
    finally:
        asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)


async def network(_, server):
    with running_postgres(fsync=True) as postgres:
        _beside_peers(server, postgres)
        await _items_at_once(server, postgres)


def _beside_peers(server, postgres):
    names = ["Retinue", "OpenAI Agents", "OpenAI Agents, tuned"]
    with ExitStack() as stack:
        distant = SimpleNamespace(
            new_database=lambda: stack.enter_context(across_a_network(postgres.new_database(), 0.001))
        )
        contenders = [stack.enter_context(closing(Contender(name, server.address, distant))) for name in names]
        rows = []
        for workload, runs in [("W1", 2), ("W2", 2), ("W4", 8)]:
            batches = interleaved(contenders, 5, workload, runs).values()
            own, *peers = (1000 * median(t for batch in found for t in batch.latencies) for found in batches)
            rows.append([workload, f"{own:.0f}", *(f"{own / peer:.2f}x" for peer in peers)])
    table(["With `fsync` and 1 ms to the database", "Retinue's p50, ms", "To the peer", "To the tuned peer"], rows)


async def _items_at_once(server, postgres):
    rows = []
    with across_a_network(postgres.new_database(), 0.02) as url:
        app = make_app(temporal=server.address, database_url=url, task_queue=str(uuid.uuid4()))
        await app._engine.database.upgrade()
        steps = {"A tool": {"tool": "text", "args": {"size": 1}}, "An agent": {"agent": "plain", "input": "go"}}
        async with app, app.worker():
            await app.run("result", "1")
            for title, step in steps.items():
                one_by_one, at_once = [await _seconds_for_30_items(app, step, concurrency) for concurrency in (1, 30)]
                rows.append([title, f"{one_by_one:.1f}", f"{at_once:.1f} ({at_once / one_by_one:.2f}x)"])
    table(["30 items, with 20 ms to the database", "One at a time, s", "All at once, s"], rows)


async def _seconds_for_30_items(app, step, concurrency):
    loop = {"name": "all", "for_each": "{{ input }}", "concurrency": concurrency, "steps": [{"name": "one", **step}]}
    await app.flows.save(FlowDefinition(name="thirty", steps=[loop], budget={"max_runs": None}))

    async def run():
        assert (await app.run("thirty", list(range(30)))).status == "completed"

    return await seconds_of(run())
