"""Calls an activity as a function, with the token that Temporal and the workflow would give its attempt."""

from dataclasses import replace
from itertools import count

from temporalio.testing import ActivityEnvironment

from retinue_activities import wire
from retinue_registry.common.system import now

_positions = count(1)


def next_position():
    """Return a position in a workflow that is later than every position so far."""
    return [next(_positions), 1]


async def run_activity(run_id, method, argument, *, position=None, attempt=1, is_local=False):
    """Run one attempt of the activity for this run, and return its reply as JSON."""
    with_position = wire.plain(argument) | {wire.POSITION: position or next_position()}
    return await environment_of(run_id, attempt=attempt, is_local=is_local).run(method, with_position)


def environment_of(run_id, **info):
    """Return an environment whose `run` calls a function as an activity of the run's workflow."""
    environment = ActivityEnvironment()
    environment.info = replace(environment.info, workflow_id=run_id, started_time=now(), **info)
    return environment
