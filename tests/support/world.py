"""One test's app, with its own queue and database, a provider, and shorthand for using them."""

import asyncio
import threading
import uuid
from datetime import timedelta

from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowExecutionStatus
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from retinue import AgentDefinition, FlowDefinition, Retinue
from retinue.testing import call
from retinue_workflows.workflows import WORKFLOWS
from tests.support.scripts import delegation, report
from tests.support.waiting import eventually


class World:
    def __init__(self, address, folder, provider, database_url=None, data_converter=DataConverter.default, **options):
        self.data_converter = data_converter
        self.provider = provider
        self.folder = folder
        self.settings = {
            "temporal": address,
            "database_url": database_url or f"sqlite:///{folder / 'retinue.db'}",
            "task_queue": f"test-{uuid.uuid4()}",
        }
        self.app = Retinue(**self.settings, **options)
        self.release = threading.Event()
        """Set when the test ends, so that tools which are stuck on purpose end too."""

    @property
    def environment(self):
        """For a process that is to share this world."""
        return {
            "TEMPORAL_ADDRESS": self.settings["temporal"],
            "RETINUE_DATABASE_URL": self.settings["database_url"],
            "RETINUE_TASK_QUEUE": self.settings["task_queue"],
        }

    def id(self, name):
        """A run's id that no other test uses. They all share one Temporal server."""
        return f"{self.settings['task_queue'][-12:]}-{name}"

    def define(self, name, *steps, model=None, protocol="openai-chat", **fields):
        """A definition whose model follows these steps. Each call makes a model of its own, unless one is named."""
        if model is None:
            model = name if not self.provider.has_script(name) else f"{name}-{uuid.uuid4().hex[:6]}"
        self.provider.script(model, *steps)
        return AgentDefinition(name=name, model=f"{protocol}:{model}", **fields)

    async def agent(self, name, *steps, **fields):
        return await self.app.agents.save(self.define(name, *steps, **fields))

    async def flow(self, name, *steps, **fields):
        return await self.app.flows.save(FlowDefinition(name=name, steps=steps, **fields))

    async def tool_user(self, name, tool, /, **args):
        """An agent that calls one tool, and reports the result."""
        return await self.agent(name, call(tool, **args), report, tools=[tool])

    async def caller(self, name, *callees, mode="tool", budget=None, times=1, **sub_agents):
        """An agent that calls all its callees at once, and reports their answers."""
        steps = delegation(mode, [callee.partition("@")[0] for callee in callees] * times)
        settings = {"call_mode": mode, **sub_agents}
        return await self.agent(name, *steps, callable_agents=callees, sub_agents=settings, budget=budget or {})

    async def run(self, name, input="go", **options):
        return await self.app.run(name, input, **options)

    async def start(self, name, input="go", **options):
        return await self.app.start(name, input, **options)

    async def events(self, run, prefix=""):
        found = self.app.runs.get(run.id).events(follow=False)
        return [event async for event in found if event.kind.startswith(prefix)]

    async def kinds(self, run, prefix=""):
        return [event.kind for event in await self.events(run, prefix)]

    async def tree_when(self, run, condition):
        async def check():
            shown = await self.app.runs.get(run.id).show()
            return shown if condition(shown) else None

        return await eventually(check)

    async def pending(self, run, count=1):
        """The tree's pending approvals, oldest first, once there are this many."""

        async def check():
            found = await self.app.approvals.list(run_id=run.id)
            return found[::-1] if len(found) == count else None

        return await eventually(check)

    async def waiting(self, count=1, **filters):
        """The steps that wait for events, once there are this many."""

        async def check():
            found = await self.app.events.waits(limit=10_000, **filters)
            return found if len(found) == count else None

        return await eventually(check)

    async def resume(self, run, **options):
        return await (await self.app.runs.resume(run.id, **options)).result()

    async def cancel(self, run):
        await self.app.runs.get(run.id).cancel()
        return await self.settled(run)

    def worker(self):
        return self.app._engine.worker(grace=timedelta())

    async def settled(self, run):
        """The tree, once every run in it has ended."""
        return await self.tree_when(run, lambda shown: all(found.status.ended for found in shown.walk()))

    async def workflow(self, run):
        return (await self.app._engine.client()).get_workflow_handle(run.id)

    async def until_idle(self, run):
        """Wait until the run's workflow has no task. A task that a stopping worker drops is repeated after 10 s."""

        async def check():
            described = (await (await self.workflow(run)).describe()).raw_description
            return not (described.HasField("pending_workflow_task") or described.pending_activities)

        await eventually(check)

    async def closed_as(self, run):
        async def check():
            status = (await (await self.workflow(run)).describe()).status
            return status is not WorkflowExecutionStatus.RUNNING and status.name

        return await eventually(check)

    async def histories(self, run):
        """One for each execution of the run, newest first."""
        client, found, execution = await self.app._engine.client(), [], None
        while not found or execution:
            found.append(await client.get_workflow_handle(run.id, run_id=execution).fetch_history())
            execution = found[-1].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return found

    async def replay_everything(self):
        """Every workflow that the test ran must replay, and must never have crashed."""
        runs = [run for root in await self.app.runs.list(limit=1000) for run in root.walk()]
        histories = [history for found in await asyncio.gather(*map(self.histories_if_any, runs)) for history in found]

        async def each():
            for history in histories:
                yield history

        for history in histories:
            for event in history.events:
                if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
                    assert not event.workflow_task_failed_event_attributes.failure.stack_trace, event
        if histories:
            replayer = Replayer(
                workflows=WORKFLOWS,
                workflow_runner=UnsandboxedWorkflowRunner(),  # As in a worker that has only Retinue's workflows.
                data_converter=self.app.data_converter(self.data_converter),
                build_id="replay",
            )
            await replayer.replay_workflows(each())

    async def histories_if_any(self, run):
        try:
            return await self.histories(run)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return []
