"""One round: start the trees, play the people and the other systems, and do harm."""

import asyncio
import json
import pickle
import traceback
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle, islice
from random import Random

from temporalio.client import Client
from temporalio.worker import Worker

from tests.chaos import journal, labels, workload
from tests.chaos.app import make_app
from tests.chaos.cluster import Cluster
from tests.chaos.editor import Editor
from tests.chaos.evidence import Evidence, ReceivedResponse, all_pages, gather
from tests.chaos.models import Models
from tests.chaos.outages import persistently
from tests.chaos.scenarios import play_tree
from tests.chaos.scenarios.tree import Stage, Tree, has_ended
from tests.chaos.tools import PLAIN_QUEUE, ToolStart, read_starts, remote_activity
from tests.support.mcp_raw_server import RawServer
from tests.support.postgres import running_postgres
from tests.support.provider import Provider

AT_ONCE = 20
PATIENCE_SECONDS = 600
EVIDENCE_FILE = "evidence.pickle"


class Round:
    def __init__(self, folder, seed, cluster, provider, mcp_server):
        self._folder, self._seed, self._cluster, self._mcp_server = folder, seed, cluster, mcp_server
        self._models = Models(Random(f"{seed} provider"))
        self._app = make_app(mcp_server.url, **cluster.settings, task_queue="retinue")
        self.evidence = Evidence(self._models.log, cluster.downtime)
        self._editor = Editor(self._app, provider, self._models, self.evidence, Random(f"{seed} editor"))
        self._stage = Stage(self._app, self.evidence, self._editor, cluster, folder, seed)
        self._given_up = []

    async def play(self, kinds, burst, harm, is_over):
        workload.RESUMED.clear()
        await self._app._engine.database.upgrade()
        await self._editor.begin()
        for tenant in filter(None, labels.TENANTS):
            await self._app.quotas.set(tenant=tenant, max_runs=10**6, max_tokens=10**9)
        await self._cluster.replace_dead_workers()

        over, places = asyncio.Event(), asyncio.Semaphore(AT_ONCE)
        async with asyncio.TaskGroup() as group:
            loops = (self._decide, self._editor.keep_saving, self._editor.keep_releasing, self._expire_mcp_sessions)
            helpers = [group.create_task(loop()) for loop in loops]
            if harm:
                group.create_task(self._cluster.do_harm(until=over))
            trees = (self._tree(number, kind, places, is_over) for number, kind in enumerate(kinds))
            await asyncio.gather(*trees, self._burst(burst, len(kinds) // 2, is_over))
            await self._until_evals_have_ended()
            over.set()
            await self._until_given_up_trees_have_ended()
            for helper in helpers:
                helper.cancel()
        self.evidence.harm = {**self._cluster.harm, "provider_faults": self._models.faults.total()}
        await gather(self.evidence, self._app)
        self._app._engine.database.close()

    async def _burst(self, trees, after, is_over):
        """Once `after` other trees have started, start `trees` slow ones at once."""
        while len(self.evidence.asked_at) < after:
            await asyncio.sleep(0.5)
        numbered = enumerate(islice(cycle(workload.BURST_KINDS), trees), labels.FIRST_OF_BURST)
        await asyncio.gather(*(self._tree(number, kind, nullcontext(), is_over) for number, kind in numbered))

    async def _tree(self, number, kind, places, is_over):
        tree = Tree(self._stage, number)
        async with places:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await play_tree(tree, kind, is_over)
            except Exception:  # One tree's surprise must not cost a long round its other findings.
                self._given_up.append(tree)
                self.evidence.surprises.append((tree.id, traceback.format_exc()))
                journal.note(self._folder, f"{tree.id} ({kind}) was given up:\n{traceback.format_exc()}")
            else:
                journal.note(self._folder, f"{tree.id} ({kind}) is over")

    async def _until_given_up_trees_have_ended(self):
        """A tree that still writes while the checks read would fail checks that it has not broken."""
        async with _for_as_long_as_patience_lasts():
            await asyncio.gather(*(tree.until() for tree in self._given_up), return_exceptions=True)

    async def _until_evals_have_ended(self):
        """A start that an outage cut short may have made one too."""
        async with _for_as_long_as_patience_lasts():
            for found in await persistently(partial(self._app.evals.list, limit=10_000)):
                await persistently(partial(self._app.evals.result, found.id))

    async def _decide(self):
        """Decide the calls to `pay`. The scenarios decide the other tools' requests themselves."""
        approvals = self._app.approvals
        while True:
            for approval in await all_pages(approvals.list):
                if approval.tool != "pay":
                    continue
                approves = Random(f"{self._seed} {approval.args['label']}").random() < 0.6
                self.evidence.decisions[approval.args["label"]] = approval.id, approves
                decide = approvals.approve if approves else approvals.reject
                await persistently(partial(decide, approval.id, reason="decided"))
            await asyncio.sleep(1)

    async def _expire_mcp_sessions(self):
        while True:
            await asyncio.sleep(20)
            self._mcp_server.sessions.clear()


@asynccontextmanager
async def _for_as_long_as_patience_lasts():
    """Leave the block quietly if it takes too long. The checks then report whatever has not ended."""
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield


async def play(folder, seed, kinds, *, burst=0, harm=True, sabotage=False, is_over=has_ended):
    """`kinds` has what each tree runs. `burst` is how many more trees start at once in mid-round."""
    (folder / "tools.log").touch()
    (folder / "responses.log").touch()
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(running_postgres())
        provider = await stack.enter_async_context(Provider().serving())
        mcp_server = await stack.enter_async_context(RawServer().serving())
        cluster = Cluster(folder, postgres, provider.url, mcp_server.url, Random(f"{seed} harm"), sabotage)
        stack.push_async_callback(cluster.close)
        await cluster.start_temporal()
        plain_client = await Client.connect(cluster.settings["temporal"])
        await stack.enter_async_context(
            Worker(plain_client, task_queue=PLAIN_QUEUE, activities=[remote_activity(folder)])
        )
        await (played := Round(folder, seed, cluster, provider, mcp_server)).play(kinds, burst, harm, is_over)
    evidence, responses = played.evidence, (folder / "responses.log").read_text().splitlines()
    evidence.tool_starts = read_starts(folder) + [ToolStart("odd.reply", one["label"], one) for one in mcp_server.calls]
    evidence.mcp_requests = mcp_server.log
    evidence.received = [ReceivedResponse(**json.loads(line)) for line in responses]
    (folder / EVIDENCE_FILE).write_bytes(pickle.dumps(evidence))
    return evidence


def mixed(trees, kinds=workload.KINDS):
    return list(islice(cycle(kinds), trees))
