"""The suites that set Retinue beside its peers."""

import random
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from statistics import median

import psycopg

from benchmarks.process import Contender
from benchmarks.report import chart, table
from benchmarks.workloads import WORKLOADS
from tests.support.postgres import running_postgres

PEERS = ["Pydantic AI", "OpenAI Agents"]


async def history_bytes(client, workflow_id, execution=None):
    """As the server counts them, with those of children and of earlier executions."""
    handle = client.get_workflow_handle(workflow_id, run_id=execution)
    total = (await handle.describe()).raw_info.history_size_bytes
    async for event in handle.fetch_history_events(page_size=50):
        if earlier := event.workflow_execution_started_event_attributes.continued_execution_run_id:
            total += await history_bytes(client, workflow_id, earlier)
        if child := event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id:
            total += await history_bytes(client, child)
    return total


def interleaved(contenders, rounds, *batch):
    """Each round takes the contenders in another order, so that the machine's moods fall on all alike."""
    shuffling, batches = random.Random(0), {contender.name: [] for contender in contenders}
    for contender in contenders:
        contender.run(batch[0], 2)
    for _ in range(rounds):
        for contender in shuffling.sample(contenders, len(contenders)):
            batches[contender.name].append(result := contender.run(*batch))
            assert result.turns_before_failing is None
    return batches


@contextmanager
def contending(names, server):
    with running_postgres() as postgres, ExitStack() as stack:
        yield [stack.enter_context(closing(Contender(name, server.address, postgres))) for name in names]


async def short(client, server):
    names = ["Retinue", *PEERS, "Bare workflow", "Retinue, local tool", "Retinue, embedded", "OpenAI Agents, tuned"]
    columns = await _short_runs(client, server, names, rounds=10, batches_at_32=2, runs_at_32=64)
    chart({title: columns[title] for title in ("W1 p50, ms", "W2 p50, ms", "W1 history, KB")}, ["Retinue", *PEERS])


async def quick(client, server):
    """For tuning: `short` with fewer rounds, beside the peer that is the quicker there."""
    await _short_runs(client, server, ["Retinue", "OpenAI Agents"], rounds=5, batches_at_32=1, runs_at_32=32)


async def _short_runs(client, server, names, rounds, batches_at_32, runs_at_32):
    with contending(names, server) as contenders:
        columns = {}
        for workload, runs in [("W1", 2), ("W2", 2), ("W4", 8)]:
            batches = interleaved(contenders, rounds, workload, runs).items()
            columns[f"{workload} p50, ms"] = {
                name: 1000 * median(t for b in own for t in b.latencies) for name, own in batches
            }
            if workload == "W1":
                columns["W1 CPU, ms"] = {
                    name: 1000 * median(b.cpu_seconds for b in own) / runs for name, own in batches
                }
                columns["W1 history, KB"] = {
                    name: await history_bytes(client, own[-1].last_id) / 1000 for name, own in batches
                }
        batches = interleaved(contenders, batches_at_32, "W1", runs_at_32, 32).items()
        columns["W1 runs/s at 32"] = {name: runs_at_32 / median(b.seconds for b in own) for name, own in batches}

    def cell(title, name):
        value = columns[title][name]
        better_peer = (max if "runs/s" in title else min)(columns[title][peer] for peer in PEERS if peer in names)
        return f"{value:.{int(value < 100)}f} ({value / better_peer:.2f}x)"

    table(["", *columns], [[name, *(cell(title, name) for title in columns)] for name in names])
    return columns


async def quotas(_, server):
    with contending(["Retinue", "Retinue, with a quota"], server) as contenders:
        batches = interleaved(contenders, 25, "W1", 2).values()
    plain, limited = (1000 * median(seconds for batch in own for seconds in batch.latencies) for own in batches)
    table(["W1 p50, ms", "With a tenant and a quota"], [[f"{plain:.0f}", f"{limited:.0f} ({limited / plain:.2f}x)"]])


async def features(_, server):
    """What keeping requests costs, and what labels cost a tree that has none."""
    names = ["Retinue", "Retinue, without requests", "Retinue, without labels"]
    with contending(names, server) as contenders:
        batches = interleaved(contenders, 40, "W1", 2).values()
        full, *others = (1000 * median(seconds for batch in own for seconds in batch.latencies) for own in batches)
        stored = []
        for contender in contenders[:2]:
            before = _database_bytes(contender)
            contender.run("W3", 1)
            stored.append(_database_bytes(contender) - before)
    rows = [[name, f"{other:.0f}", f"{full / other:.3f}x"] for name, other in zip(names[1:], others, strict=True)]
    table(["", "W1 p50, ms", "With it"], rows)
    table(
        ["W3's database, MB", "Without requests"],
        [[f"{stored[0] / 1e6:.2f} ({stored[0] / stored[1]:.3f}x)", f"{stored[1] / 1e6:.2f}"]],
    )


async def streaming(client, server):
    """500 conversations at once, of two replies each."""
    with contending(["Retinue", *PEERS], server) as contenders:
        batches = interleaved(contenders, 1, "W5", 1000, 500)
    rates = {name: 1000 / own.seconds for name, [own] in batches.items()}
    better_peer = max(rates[peer] for peer in PEERS)
    table(["", "Replies/s"], [[name, f"{rate:.1f} ({rate / better_peer:.2f}x)"] for name, rate in rates.items()])


async def long(client, server):
    rows = []
    for name, workload in [
        ("Retinue", "W3"),
        ("Retinue", "W3x10"),
        *((peer, "W3") for peer in [*PEERS, "Pydantic AI, tuned", "Bare workflow"]),
    ]:
        with contending([name], server) as [contender]:
            contender.run("W4", 1)
            before = _database_bytes(contender)
            batch = contender.run(workload, 1)
            stored = _database_bytes(contender) - before
        ending = "finishes" if batch.turns_before_failing is None else f"ended at turn {batch.turns_before_failing}"
        history = await history_bytes(client, batch.last_id)
        turns = batch.turns_before_failing or WORKLOADS[workload].turns
        sizes = [f"{size / 1e6:.2f} ({size / turns / 1000:.1f})" if size else "" for size in (history, stored)]
        rows.append([name, workload, ending, f"{batch.seconds:.1f}", *sizes])
    table(["", "Workload", "Outcome", "Seconds", "History, MB (KB a turn)", "Database, MB (KB a turn)"], rows)


def _database_bytes(contender):
    with psycopg.connect(contender.database_url) as connection:
        return connection.execute("SELECT pg_database_size(current_database())").fetchone()[0]


async def startup(client, server):
    commands = {
        "`python -c pass`": ["-c", "pass"],
        "`import retinue`": ["-c", "import retinue"],
        "`retinue --help`": ["-m", "retinue", "--help"],
        "`import pydantic_ai.durable_exec.temporal`": ["-c", "import pydantic_ai.durable_exec.temporal"],
    }
    times = {name: [] for name in commands}
    for _ in range(7):
        for name, arguments in commands.items():
            began = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - began)
    *_, peer = map(median, times.values())
    table(["", "ms"], [[name, f"{1000 * median(own):.0f} ({median(own) / peer:.2f}x)"] for name, own in times.items()])
