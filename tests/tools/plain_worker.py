"""A Temporal worker that knows nothing of Retinue. Run it with an address and a task queue."""

import asyncio
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@dataclass
class Clip:
    url: str
    seconds: int = 10


def log(line):
    with Path("remote.log").open("a") as file:
        print(line, file=file)


@activity.defn(name="gpu_transcribe")
async def transcribe(clip: Clip, language: str = "en") -> dict:
    """Turn speech into text."""
    log(f"{clip.url} {activity.info().activity_id}")
    if clip.url == "refuse":
        raise ApplicationError("That is no sound.", non_retryable=True)
    if clip.url == "crash":
        raise ValueError("secret detail")
    try:
        while clip.url == "endless":
            activity.heartbeat()
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        log("cancelled")
        raise
    return {"text": f"{clip.seconds}s of {language}"}


@workflow.defn
class Render:
    """Render a scene."""

    @workflow.run
    async def run(self, scene: str) -> str:
        await workflow.wait_condition(lambda: scene != "endless")
        return f"rendered {scene}"


async def main(address, task_queue):
    client = await Client.connect(address)
    runner = UnsandboxedWorkflowRunner()
    async with Worker(
        client,
        task_queue=task_queue,
        activities=[transcribe],
        workflows=[Render],
        workflow_runner=runner,
        max_heartbeat_throttle_interval=timedelta(milliseconds=100),  # A cancel arrives in the reply to a heartbeat.
    ):
        assert not [name for name in sys.modules if name.startswith("retinue")]
        print("ready", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
