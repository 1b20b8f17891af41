"""Runs that something other than Retinue starts."""

import asyncio
import dataclasses
import importlib
import json
import subprocess
import sys
import uuid
import zlib
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleSpec,
    WorkflowFailureError,
)
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import Replayer, Worker

from retinue import Retinue, RetinueError, RetinuePlugin
from retinue._server.temporal_binary import temporal_binary
from retinue.testing import TestKit
from tests.support.provider import fail, hang
from tests.support.waiting import eventually


class Zip(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"zip"}, data=zlib.compress(one.SerializeToString())) for one in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(one.data)) for one in payloads]


ZIPPED = dataclasses.replace(DataConverter.default, payload_codec=Zip())


async def start(client, queue, name, kind="agent", **options):
    return await client.start_workflow("Triage", args=[kind, name, options], id=str(uuid.uuid4()), task_queue=queue)


@pytest.mark.slow
async def test_a_sandboxed_workflow_with_its_own_codec_runs_agents_and_flows(make_world, workflows):
    world = await make_world(worker=False, data_converter=ZIPPED)
    await world.agent("triage", '{"urgent": true}', output_schema={})
    await world.agent("broken", fail(400))
    await world.agent("slow", hang)
    await world.flow("f", {"name": "a", "agent": "triage"})
    client = await Client.connect(world.settings["temporal"], data_converter=ZIPPED, plugins=[RetinuePlugin(world.app)])
    assert client.data_converter is ZIPPED
    queue = world.settings["task_queue"]

    async with Worker(client, task_queue=queue, workflows=[workflows.Triage], build_id="test"):
        handles = [
            await start(client, queue, "triage@1"),
            await start(client, queue, "f", "flow"),
            await start(client, queue, "broken"),
            await start(client, queue, "nobody"),
            await start(client, queue, "f"),
            await start(client, queue, "triage", budget={"max_tokens": 0}),
            await start(client, queue, "triage", budget={"max_tokes": 0}),
            await start(client, queue, "slow", timeout="200ms"),
        ]
        assert [await handle.result() for handle in handles] == [
            *("triage@1: Verdict(urgent=True), 100 tokens", "f@1: Verdict(urgent=True), 100 tokens"),
            *(
                "caught model_error, invalid_request",
                "caught unknown_agent",
                "caught wrong_kind",
                "caught run_budget_exceeded",
            ),
            *("caught invalid_input", "caught child_deadline_exceeded"),
        ]

        handles.append(cancelled := await start(client, queue, "slow", id=(run_id := str(uuid.uuid4()))))
        await eventually(lambda: len(world.provider.requests_to("slow")) > len(world.provider.aborted))
        await cancelled.cancel()
        with pytest.raises(WorkflowFailureError):
            await cancelled.result()
        assert (await cancelled.describe()).status.name == "CANCELED"
        assert (await world.app.runs.get(run_id).result()).status == "cancelled"

    replayer = Replayer(workflows=[workflows.Triage], data_converter=ZIPPED, plugins=[RetinuePlugin()], build_id="test")
    for handle in handles:
        await replayer.replay_workflow(await handle.fetch_history())


async def test_a_worker_that_only_calls_agents_needs_no_database(world, workflows):
    await world.agent("triage", '{"urgent": false}')
    client = await Client.connect(world.settings["temporal"], plugins=[RetinuePlugin()])
    async with Worker(client, task_queue=(queue := str(uuid.uuid4())), workflows=[workflows.Triage], build_id="test"):
        handle = await start(client, queue, "triage", task_queue=world.settings["task_queue"])
        assert "Verdict(urgent=False)" in await handle.result()
    assert not Path(".retinue").exists()


async def test_an_app_that_cannot_start_stops_the_users_worker(temporal):
    client = await Client.connect(temporal, plugins=[RetinuePlugin(Retinue(lifespan=lambda: 1 / 0))])
    with pytest.raises(RetinueError, match="lifespan"):
        async with Worker(client, task_queue=str(uuid.uuid4()), build_id="test"):
            await asyncio.Event().wait()


async def test_a_schedule_and_temporals_cli_start_a_flow_with_plain_json(world):
    world.app.tool(name="greet")(lambda who: f"Hello, {who}.")
    await world.flow("f", {"name": "a", "tool": "greet", "args": {"who": "{{ input.who }}"}})
    client, queue = await Client.connect(world.settings["temporal"]), world.settings["task_queue"]

    action = ScheduleActionStartWorkflow(
        "RetinueFlow", {"name": "f", "input": {"who": "schedule"}}, id=queue, task_queue=queue
    )
    await client.create_schedule(queue, Schedule(action, ScheduleSpec()), trigger_immediately=True)
    command = await asyncio.create_subprocess_exec(
        *(await temporal_binary(), "workflow", "start", "--address", world.settings["temporal"], "--task-queue", queue),
        *("--type", "RetinueFlow", "--workflow-id", f"cli-{queue}"),
        *("--input", json.dumps({"name": "f@1", "input": {"who": "shell"}})),
    )

    assert await command.wait() == 0
    assert (await client.get_workflow_handle(f"cli-{queue}").result())["output"] == "Hello, shell."

    async def outputs():
        return {run.output for run in await world.app.runs.list()} == {"Hello, schedule.", "Hello, shell."}

    await eventually(outputs)


async def test_a_malformed_request_fails_its_workflow_at_once(world):
    await world.agent("a", "hello")
    client = await world.app._engine.client()
    for args in ([], ["text"], [{"agent": "a", "input": "go"}], [{"name": "a", "input": 5}]):
        with pytest.raises(WorkflowFailureError) as failure:
            await client.execute_workflow(
                "RetinueAgent", args=args, id=str(uuid.uuid4()), task_queue=world.settings["task_queue"]
            )
        assert failure.value.cause.type == "invalid_input", args


async def test_a_workflows_file_can_register_tools_and_ask_for_decimals(retinue_temporal, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "project")
    billing = importlib.import_module("billing")
    async with TestKit(billing.app, temporal=retinue_temporal, workflows=[billing.Total]) as kit:
        kit.stub("adder", '{"amount": 12345678901234567.80}')
        total = await kit.client.execute_workflow(billing.Total.run, id=kit.task_queue, task_queue=kit.task_queue)
    assert total == "Decimal('12345678901234567.80')"


def test_a_name_that_is_first_used_in_the_sandbox_is_imported_outside_it():
    program = """
import retinue, sys
from retinue._engine.sandbox import WORKFLOW_RUNNER
from temporalio.worker.workflow_sandbox._importer import Importer, RestrictionContext

with Importer(WORKFLOW_RUNNER.restrictions, RestrictionContext()).applied():
    inside = retinue.workflow, retinue.RetinuePlugin
assert inside == (sys.modules["retinue.workflow"], sys.modules["retinue._plugin"].RetinuePlugin)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
