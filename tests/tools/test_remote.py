"""Activities and workflows of a plain Temporal worker, as tools."""

import asyncio
import sys
from pathlib import Path

import pytest
from cryptography.fernet import Fernet
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

from retinue import FlowDefinition, Retinue, RetinueError
from retinue.testing import call
from retinue_activities.runtime.failures import retryable
from retinue_activities.tool_calls import remote
from tests.support.refusals import refused
from tests.support.scripts import heard, report
from tests.support.waiting import eventually
from tests.tools import plain_worker
from tests.tools.plain_worker import Render, transcribe


@pytest.fixture
async def world(make_world):
    """A world with an encryption key, which the plain worker does not have."""
    Path("remote.log").touch()
    world = await make_world(encryption_keys=[Fernet.generate_key().decode()])
    world.gpu = world.id("gpu")
    return world


@pytest.fixture
async def gpu(world, temporal):
    process = await asyncio.create_subprocess_exec(
        sys.executable, plain_worker.__file__, temporal, world.gpu, stdout=asyncio.subprocess.PIPE
    )
    assert await process.stdout.readline() == b"ready\n"
    yield process
    if process.returncode is None:
        process.kill()
    await process.wait()


async def worker_in_this_process(world, *activities):
    return Worker(await Client.connect(world.settings["temporal"]), task_queue=world.gpu, activities=activities)


def starts():
    return [line.split() for line in Path("remote.log").read_text().splitlines()]


async def transcriber(world, *urls, **options):
    world.app.add_activity_tool(transcribe, task_queue=world.gpu, in_the_clear=True, name="transcribe", **options)
    await world.agent("a", [call("transcribe", clip={"url": url}) for url in urls], report, tools=["transcribe"])


@pytest.mark.slow
async def test_remote_tools_run_as_activities_and_child_workflows_and_pass_the_same_checks(world, gpu):
    await transcriber(world, "fine", "refuse", "crash", "private", 7)
    world.app.add_workflow_tool(Render.run, task_queue=world.gpu, in_the_clear=True, approval=True)
    world.app.authorize(lambda ctx, call: "private" not in str(call.args))
    await world.flow("f", {"name": "listen", "agent": "a"}, {"name": "draw", "tool": "Render", "args": {"scene": "a"}})
    handle = await world.start("f")
    await world.app.approvals.approve((await world.pending(handle))[0].id, args={"scene": "b"})
    run = await handle.result()

    assert run.output == "rendered b"
    *results, invalid = heard(run.children[0])
    assert results == [
        '{"text":"10s of en"}',
        "That is no sound.",
        "The tool 'transcribe' failed.",
        "The call to 'transcribe' was denied.",
    ]
    assert ("clip.url" in invalid, sorted(url for url, _ in starts())) == (True, ["crash", "fine", "refuse"])
    [offered] = (await world.app.runs.request(run.children[0].id)).tools
    assert (offered.description, list(offered.parameters["properties"])) == (
        "Turn speech into text.",
        ["clip", "language"],
    )
    events = [event for one in run.walk() for event in (await world.histories(one))[0].events]
    assert {event.activity_task_scheduled_event_attributes.activity_type.name for event in events} == {
        "",
        "retinue.call_model",
        "gpu_transcribe",
    }
    assert "Render" in {
        event.start_child_workflow_execution_initiated_event_attributes.workflow_type.name for event in events
    }
    assert (await world.app.eval("f", from_runs=1)).repeated == 1  # The flow again proposes the scene that was edited.
    assert len(starts()) == 3


@pytest.mark.slow
async def test_a_lost_activity_is_unknown_and_starts_once(world, gpu):
    await transcriber(world, "endless", heartbeat_timeout="1s", timeout="3h")
    handle = await world.start("a")
    await eventually(starts)
    gpu.kill()
    assert ("Its outcome is unknown" in heard(await handle.result())[0], len(starts())) == (True, 1)


@pytest.mark.slow
async def test_retries_start_the_activity_again_under_the_same_id(world, gpu):
    await transcriber(world, "crash", retries=2)
    run = await world.run("a")
    assert (len(starts()), len({id for _, id in starts()})) == (3, 1)
    assert await world.kinds(run, "tool.") == ["tool.started", "tool.retrying"] * 2 + ["tool.started", "tool.failed"]


@pytest.mark.slow
async def test_a_claim_whose_reply_the_workflow_never_received_still_starts_the_activity(world, monkeypatch):
    prepare_call, failures = remote.prepare_call, [retryable("worker_shutdown", "The worker gave the activity up.")]

    def after_a_death(*arguments):
        if failures:
            raise failures.pop()
        return prepare_call(*arguments)

    monkeypatch.setattr(remote, "prepare_call", after_a_death)
    await transcriber(world, "fine")
    async with await worker_in_this_process(world, transcribe):
        run = await world.run("a")
    assert (heard(run), len(starts()), failures) == (['{"text":"10s of en"}'], 1, [])


async def test_a_call_with_no_worker_on_its_queue_did_not_run(world):
    await transcriber(world, "fine", timeout="100ms")
    assert heard(await world.run("a")) == ["The call to 'transcribe' did not run. No worker took it within 100ms."]


@pytest.mark.slow
async def test_remote_calls_are_cancelled_with_their_run_and_a_resume_does_not_start_them_again(world, gpu):
    world.app.add_activity_tool(
        transcribe, task_queue=world.gpu, in_the_clear=True, timeout="1h", heartbeat_timeout="1m"
    )
    world.app.add_workflow_tool(Render.run, task_queue=world.gpu, in_the_clear=True, timeout="1h")
    calls = [call("gpu_transcribe", clip={"url": "endless"}), call("Render", scene="endless")]
    await world.agent("a", calls, report, tools=["gpu_transcribe", "Render"])
    handle = await world.start("a")

    async def child_events(kind):
        return [
            event
            for event in (await world.histories(handle))[0].events
            if event.HasField(f"child_workflow_execution_{kind}_event_attributes")
        ]

    await eventually(starts)
    await eventually(lambda: child_events("started"))
    assert (await world.cancel(handle)).status == "cancelled"
    assert (starts()[-1], len(await child_events("canceled"))) == (["cancelled"], 1)
    assert all("Its outcome is unknown" in text for text in heard(await world.resume(handle)))
    assert len(starts()) == 2


async def test_the_kit_runs_activity_tools_on_its_own_queue(app, retinue_kit):
    app.add_activity_tool(transcribe, task_queue="gpu")
    async with retinue_kit(app, activities=[transcribe]) as kit:
        await kit.apply(
            FlowDefinition(name="f", steps=[{"name": "a", "tool": "gpu_transcribe", "args": {"clip": {"url": "a"}}}])
        )
        assert (await kit.run("f")).output == {"text": "10s of en"}


def test_what_temporal_does_not_know_is_refused(app):
    with pytest.raises(RetinueError, match=r"Pass an @activity\.defn function"):
        app.add_activity_tool(starts)
    with pytest.raises(RetinueError, match=r"Pass the run method of a @workflow\.defn class"):
        app.add_workflow_tool(transcribe)


@pytest.mark.slow
async def test_an_activity_that_its_workers_shutdown_cuts_off_is_unknown(world):
    started = asyncio.Event()

    @activity.defn
    async def charge() -> None:
        started.set()
        await asyncio.Event().wait()

    world.app.add_activity_tool(charge, task_queue=world.gpu, in_the_clear=True)
    await world.tool_user("a", "charge")
    async with await worker_in_this_process(world, charge):
        handle = await world.start("a")
        await started.wait()
    assert "Its outcome is unknown" in (await handle.result()).output


async def test_bytes_and_nan_from_an_activity_read_as_they_do_from_an_ordinary_tool(world):
    @activity.defn
    async def odd(binary: bool):
        return b"\xff\x00" if binary else [float("nan")]

    world.app.add_activity_tool(odd, task_queue=world.gpu, in_the_clear=True)
    steps = [{"name": name, "tool": "odd", "args": {"binary": name == "bytes"}} for name in ("bytes", "nan")]
    await world.flow("f", *steps)
    async with await worker_in_this_process(world, odd):
        assert [step.output for step in (await world.run("f")).steps] == ["base64:/wA=", [None]]


@pytest.mark.parametrize(("method", "tool"), [("add_activity_tool", transcribe), ("add_workflow_tool", Render.run)])
async def test_with_encryption_a_tool_must_be_declared_to_be_in_the_clear(method, tool, tmp_path, monkeypatch):
    key = Fernet.generate_key().decode()
    with pytest.raises(RetinueError, match=f"in_the_clear=True to {method}"):
        getattr(Retinue(encryption_keys=[key]), method)(tool)

    monkeypatch.setenv("RETINUE_ENCRYPTION_KEYS", key)
    getattr(app := Retinue(state_dir=tmp_path), method)(tool)

    async def use():
        await app.check()

    assert "in_the_clear=True" in await refused("invalid_tool", use())
