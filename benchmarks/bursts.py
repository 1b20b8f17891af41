"""The suites that give one worker a burst of work all at once, and check what the burst does to it and to others."""

import asyncio
import os
import subprocess
import time
from collections import Counter
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from statistics import median

from temporalio.api.enums.v1 import TimeoutType

from benchmarks.installation import new_settings, seconds_of
from benchmarks.overload import new_trial
from benchmarks.report import table
from benchmarks.scale_app import make_app
from retinue.testing import call

RUNS = 1000
SLOW_SECONDS = 20
BACKLOG_RUNS = 200
BUSY_PROCESSES_PER_CORE = 12
_STARTS_AT_ONCE = 50


def _after(seconds, reply):
    async def step(request):
        await asyncio.sleep(seconds)
        return reply(request)

    return step


async def _start_all(trial, name, count, **options):
    for first in range(0, count, _STARTS_AT_ONCE):
        numbers = range(first, min(first + _STARTS_AT_ONCE, count))
        await asyncio.gather(*(trial.client.start(name, f"run-{at}", stream=False, **options) for at in numbers))


@asynccontextmanager
async def _beside_another_tenant(trial):
    """While the block runs, time one-turn runs of another tenant, one after another. Yields their times."""
    times = []

    async def keep_running():
        while True:
            await asyncio.sleep(3)
            times.append(await seconds_of(trial.client.run("answering", "hello", tenant="quiet")))

    task = asyncio.create_task(keep_running())
    try:
        yield times
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def _report(trial, name, began, other_tenant):
    runs = await trial.client.runs.list(tenant="busy", limit=10_000, children=False)
    callees = await trial.client.runs.list(tenant="busy", callees=True, name=name, limit=10_000, children=False)
    requests = [request for request in trial.provider.requests if request.input != "hello"]
    cells = {
        "Seconds": f"{time.monotonic() - began:.0f}",
        "Roots": dict(Counter(f"{run.status}: {run.output}" for run in runs)),
        "Callees": dict(Counter(str(run.status) for run in callees if run.parent_id)),
        "Model requests": len(requests),
        "Tool starts": len(trial.tool_log.read_text().split()),
        "Worker's peak, MB": f"{trial.worker.peak_megabytes():.0f}",
        "Another tenant's run, median and longest, s": f"{median(other_tenant):.1f}, {max(other_tenant):.1f}",
    }
    table(cells, [cells.values()])


async def _burst(server, scripts, root, count, callee=None):
    async with new_trial(server) as trial:
        for model, steps in ({"answering": ["answered"]} | scripts(trial)).items():
            trial.provider.script(model, *steps)
        began = time.monotonic()
        async with _beside_another_tenant(trial) as other_tenant:
            await _start_all(trial, root, count, tenant="busy")
            await trial.until_all_have_ended()
        await _report(trial, callee, began, other_tenant)


def _work(trial, request):
    return call("work", log=str(trial.tool_log), label=request.input, seconds=SLOW_SECONDS)


def _distinct_results(request):
    return ", ".join(sorted(set(request.results)))


async def slow(_, server):
    """The model and the tool each take 20 s."""

    def scripts(trial):
        first = _after(SLOW_SECONDS, lambda request: _work(trial, request))
        return {"worked": [first, _after(SLOW_SECONDS, _distinct_results)]}

    await _burst(server, scripts, "worked", RUNS)


async def trees(_, server):
    """Each tree has one callee, and the model answers at once."""
    steps = [call("answering", query="go"), _distinct_results]
    await _burst(server, lambda trial: {"delegating": steps}, "delegating", RUNS, "answering")


async def rationed(_, server):
    """24 callees need a provider that takes 2 requests at once, and 14 s for each."""
    scripts = {
        "delegating": [[call("rationed", query="go")] * 24, _distinct_results],
        "rationed": [_after(14, lambda request: "answered")],
    }
    await _burst(server, lambda trial: scripts, "delegating", 1, "rationed")


async def wide(_, server):
    """Two runs each make 500 slow tool calls in one turn."""

    def scripts(trial):
        return {"worked": [lambda request: [_work(trial, request)] * 500, _distinct_results]}

    await _burst(server, scripts, "worked", 2)


async def streams(_, server):
    """200 runs begin at once, and each is followed until its first token."""

    async def first_token(began):
        handle = await trial.client.start("streamer", "hello")
        async with aclosing(handle.events()) as events:
            await anext(event async for event in events if event.kind == "text.delta")
        return time.monotonic() - began

    async with new_trial(server) as trial:
        await first_token(0)
        began = time.monotonic()
        times = await asyncio.gather(*(first_token(began) for _ in range(200)))
        await trial.until_all_have_ended()
    figures = [f"{figure(times):.1f}" for figure in (min, median, max)]
    table(["First token: earliest, s", "Median, s", "Last, s"], [figures])


@contextmanager
def _starved_of_cpu():
    count = BUSY_PROCESSES_PER_CORE * len(os.sched_getaffinity(0))
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in busy:
            process.kill()
            process.wait()


async def backlog(temporal, server):
    """Waiting runs are approved while no worker runs. The next worker finds them all, on a machine short of CPU."""
    async with new_settings(server) as settings, make_app(**settings) as client:
        async with client.worker():
            handles = [await client.start("payer", "go", stream=False) for _ in range(BACKLOG_RUNS)]
            for handle in handles:
                await handle.result(until="paused")
        for approval in await client.approvals.list(limit=BACKLOG_RUNS):
            await client.approvals.approve(approval.id)
        with _starved_of_cpu():
            async with make_app(**settings) as app, app.worker():
                began = time.monotonic()
                runs = [await handle.result() for handle in handles]
                seconds = time.monotonic() - began
    timeouts = [
        event.workflow_task_timed_out_event_attributes.timeout_type
        for run in runs
        async for event in temporal.get_workflow_handle(run.id).fetch_history_events()
    ]
    cells = {
        "Seconds": f"{seconds:.0f}",
        "Runs": dict(Counter(str(run.status) for run in runs)),
        "Workflow tasks that timed out": timeouts.count(TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE),
    }
    table(cells, [cells.values()])
