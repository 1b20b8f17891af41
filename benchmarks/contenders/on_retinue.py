"""Retinue as users get it: stored agents, records, and the budget."""

from contextlib import asynccontextmanager
from functools import cache

from benchmarks import setups, workloads
from benchmarks.function_model import instant_model
from retinue import AgentDefinition, Retinue
from retinue_activities.app.installation import Installation
from retinue_activities.model.prompt_and_tools import PromptAndTools
from retinue_activities.model.sent_requests import Envelope
from retinue_registry.store.tree.samples import TreeLabels


async def fetch(size: int) -> str:
    """Fetch some text."""
    return workloads.tool_result(size)


async def no_labels(*_):
    return TreeLabels()


@cache
def app_at(place):
    if setups.current.without == "labels":
        Installation._labels_for = no_labels
    if setups.current.without == "requests":
        PromptAndTools.as_json, Envelope.fingerprint = lambda prompt: {}, None
    app = Retinue(temporal=place.address, database_url=place.database_url, task_queue=place.task_queue)
    app.add_provider("instant", lambda name: instant_model())
    app.tool(fetch, local=setups.current.local)
    return app


@asynccontextmanager
async def worker(place):
    def agent(name, **fields):
        return AgentDefinition(name=name, model="instant:model", instructions=workloads.INSTRUCTIONS, **fields)

    app, caller = app_at(place), agent("caller", callable_agents=["helper"], sub_agents={"call_mode": "tool"})
    await app._engine.database.upgrade()
    await app.agents.apply([agent("helper"), caller, agent("fetcher", tools=["fetch"], max_turns=10_000)])
    if setups.current.tenant:
        await app.quotas.set(tenant="*", max_runs=10**9, max_tokens=10**12)
    async with app.worker():
        yield


@asynccontextmanager
async def client(place):
    async def run(name, id, conversation):
        workload = workloads.WORKLOADS[name]
        agent = "fetcher" if workload.turns else "caller" if workload.children else "helper"
        if not workload.seconds:
            return (await app.run(agent, name, id=id, tenant=setups.current.tenant)).output
        handle = await app.start(agent, name, id=id, conversation=conversation)
        return "".join([event.text async for event in handle.events() if event.kind == "text.delta"])

    async with app_at(place) as app:
        yield run
