"""`run` and `runs`, against the server that TEMPORAL_ADDRESS names."""

import asyncio
import socket

import pytest

from retinue.testing import call
from tests.support.processes import Cli
from tests.support.provider import TOKENS, fail, hang
from tests.support.steps import each
from tests.support.waiting import eventually


@pytest.fixture
def cli(world):
    return Cli(world.folder, world.environment)


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.slow
async def test_a_run_is_reported_as_one_json_tree_and_can_be_inspected(world, cli):
    await world.agent("callee", lambda request: request.input.upper())
    steps = [lambda request: call("callee", query=request.input), lambda request: request.results[0]]
    await world.agent("caller", *steps, callable_agents=["callee@1"], sub_agents={"call_mode": "tool"})

    run = (await cli.ok("run", "caller", "-", "--id", "order-17", "--json", stdin=b"\xef\xbb\xbfhello")).json

    assert run.keys() >= {"error", "depth", "parent_id", "usage", "url"}
    assert [run[key] for key in ("id", "name", "version", "status", "output")] == [
        *("order-17", "caller", 1, "completed", "HELLO")
    ]
    assert run["tree_usage"]["input_tokens"] + run["tree_usage"]["output_tokens"] == 3 * TOKENS
    assert [(child["name"], child["depth"], child["parent_id"]) for child in run["children"]] == [
        ("callee", 1, "order-17")
    ]
    assert "└─ callee@1 (pinned)  completed" in (await cli.ok("runs", "show", "order-17")).out
    assert (await cli.ok("runs", "list", "--json")).json == [run]
    assert (await cli.ok("runs", "wait", "order-17")).out == "HELLO\n"
    assert "child.completed" in [event["kind"] for event in (await cli.ok("runs", "events", "order-17", "--json")).json]
    assert (await cli.ok("runs", "transcript", "order-17")).out.splitlines() == [
        *("user: hello", 'assistant: → callee({"query": "hello"})', "tool: HELLO", "assistant: HELLO")
    ]
    (await cli("run", "caller", "other", "--id", "order-17")).refused("run_id_conflict")


@pytest.mark.slow
async def test_a_run_that_does_not_complete_exits_with_1(world, cli):
    await world.agent("broken", fail(400))
    (await cli("run", "broken", "go")).refused("model_error")

    result = await cli("run", "broken", "go", "--max-tokens", 0, "--json")
    assert (result.status, result.json["error"]["code"]) == (1, "run_budget_exceeded")


async def test_the_hint_after_a_spent_budget_gives_a_command_that_works(world, cli):
    await world.agent("a", "done")
    spent = await cli("run", "a", "go", "--id", "first", "--max-tokens", 0)
    assert "retinue runs resume first (with a higher limit, such as --max-tokens" in spent.err
    await cli.ok("runs", "resume", "first", "--max-tokens", 1000)
    assert "It was resumed: retinue runs show 'first~resume1'" in (await cli("runs", "wait", "first")).err


@pytest.mark.slow
async def test_with_no_worker_a_run_is_refused_unless_detached_and_a_cancel_says_that_it_must_wait(world, cli):
    await world.agent("a", "done")
    refusal, _ = await asyncio.gather(  # Each command waits some seconds for a worker, so they run together.
        cli("run", "a", "go", RETINUE_TASK_QUEUE="nobody"),
        cli.ok("run", "a", "go", "--id", "queued", "--detach", RETINUE_TASK_QUEUE="idle"),
    )
    assert "retinue worker" in refusal.refused("no_worker")
    assert [run.id for run in await world.app.runs.list()] == ["queued"]

    cancelled = await cli.ok("runs", "cancel", "queued", RETINUE_TASK_QUEUE="idle")
    assert "once a worker has it. No worker is serving the queue 'idle'" in cancelled.out


async def test_a_detached_run_is_cancelled_from_another_process(world, cli):
    await world.agent("slow", hang)
    run_id = (await cli.ok("run", "slow", "go", "--detach")).out.strip()
    await eventually(lambda: world.provider.requests)

    await cli.ok("runs", "cancel", run_id)

    waited = await cli("runs", "wait", run_id, "--json")
    assert (waited.status, waited.json["status"]) == (1, "cancelled")


async def test_what_cannot_be_reached_is_named_without_its_password(world, cli, closed_port):
    await world.agent("a", "hello")
    address = f"127.0.0.1:{closed_port}"
    assert address in (await cli("run", "a", "go", TEMPORAL_ADDRESS=address)).refused("temporal_unavailable")

    result = await cli("runs", "list", RETINUE_DATABASE_URL=f"postgresql://me:secret@{address}/db")
    assert address in result.refused("database_unavailable")
    assert "secret" not in result.err

    unset = await cli("runs", "list", RETINUE_DATABASE_URL="")
    assert "RETINUE_DATABASE_URL" in unset.refused("invalid_setting")


@pytest.mark.slow
async def test_a_flow_is_shown_as_a_tree_and_resumed(world, cli):
    await world.agent("a", lambda request: fail(400)(request) if request.input == "2" else "fine")
    await world.flow("f", each("all", "{{ input }}", {"name": "one", "agent": "a", "input": "{{ item }}"}))

    failed = (await cli("run", "f", "[1, 2, 3]", "--json-input", "--id", "flow-1")).refused("step_failed")
    assert "└─ all  failed: model_error  ████████░░░░░░░░░░░░░░░░ 1/3" in failed
    assert "one[0]: a@1  completed" in failed
    await world.agent("a", "fixed")

    resumed = (await cli.ok("runs", "resume", "flow-1", "--version", "latest", "--max-runs", 9, "--json")).json
    assert (resumed["output"], resumed["resumed_from"]) == (["fine", "fixed", "fixed"], "flow-1")
    assert [flow["name"] for flow in (await cli.ok("flows", "list", "--json")).json] == ["f"]


async def test_chat_keeps_a_conversation_that_run_can_continue(world, cli):
    await world.agent("a", lambda request: f"{request.turn}: {request.input}")
    assert (await cli.ok("chat", "a", "--conversation", "c", stdin=b"one\n\ntwo\n")).out == "1: one\n2: two\n"
    streamed = await cli.ok("run", "a", "three", "--conversation", "c", "--stream")
    assert (streamed.out, streamed.err.partition("\n")[0]) == ("3: three\n", "3: three")


async def test_a_run_whose_queue_no_worker_polls_says_so(make_world):
    world = await make_world(worker=False)
    await world.agent("idle", hang)
    run, cli = await world.start("idle"), Cli(world.folder, world.environment)

    shown = await cli.ok("runs", "show", run.id, RETINUE_TASK_QUEUE="another")

    assert f"No worker is polling the queue '{world.app._engine.settings.task_queue}'" in shown.out
