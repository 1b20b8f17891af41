from tests.support.waiting import eventually


async def wait_until_idle(world, run):
    """Wait until a run's workflow has no task or activity pending.

    A task that reaches a worker as it stops is lost, and Temporal repeats it only after ten seconds.
    """

    async def is_idle():
        described = (await (await world.workflow(run)).describe()).raw_description
        return not (described.HasField("pending_workflow_task") or described.pending_activities)

    await eventually(is_idle)
