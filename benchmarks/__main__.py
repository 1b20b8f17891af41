"""`make bench`, or `make bench SUITES="short long"`. Each suite gets a new server."""

import asyncio
import sys
import tempfile
from pathlib import Path

from temporalio.client import Client

from benchmarks import (
    bursts,
    calls,
    comparisons,
    conversations,
    costs,
    evals,
    flows,
    network,
    overload,
    rollouts,
    rows,
    scale,
    serving,
    tenants,
)
from retinue._server.embedded import embedded_server

SUITES = {
    suite.__name__: suite
    for suite in (
        *(comparisons.short, network.network, comparisons.streaming, comparisons.long, comparisons.startup),
        *(costs.turns, costs.actions, costs.footprint, costs.waiting),
        *(scale.sizes, scale.items, scale.parked),
        *(overload.overload, bursts.slow, bursts.trees, bursts.rationed, bursts.wide, bursts.streams, bursts.backlog),
        *(rows.lists, rows.pruning, calls.calls),
        *(tenants.filters, tenants.fairness, comparisons.quotas),
        *(rollouts.rollouts, comparisons.features, evals.evals),
        *(flows.events, flows.rounds),
        *(conversations.files, conversations.summaries, serving.first_token),
    )
}
ON_REQUEST = {"quick": comparisons.quick}
SERVER_CONFIG = {
    "turns": {"system.enableActivityEagerExecution": False},  # It would keep all of a run's turns on one worker.
    **{name: {"matching.enableFairness": True} for name in ("slow", "trees", "wide")},
}
ON_A_STOCK_SERVER = {"overload", "slow", "trees", "rationed", "wide", "streams"}


async def main(names):
    for name in names:
        with tempfile.TemporaryDirectory(prefix="retinue-bench-") as folder:
            options = {"config": SERVER_CONFIG.get(name), "tuned": name not in ON_A_STOCK_SERVER}
            async with embedded_server(Path(folder), **options) as server:
                await (SUITES | ON_REQUEST)[name](await Client.connect(server.address), server)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SUITES.keys() - ON_REQUEST.keys():
        sys.exit(f"There is no suite named {unknown.pop()}. There are: {', '.join(SUITES | ON_REQUEST)}.")
    asyncio.run(main(sys.argv[1:] or SUITES))
