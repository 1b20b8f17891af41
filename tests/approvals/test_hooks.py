import pytest

from retinue import Retinue, RetinueError
from retinue_activities.upkeep import hook_dispatcher
from tests.support.waiting import eventually


@pytest.fixture
async def world(make_world, monkeypatch):
    monkeypatch.setattr(hook_dispatcher, "_POLL_SECONDS", 0.05)
    return await make_world(worker=False)


@pytest.mark.database
async def test_hooks_are_notified_of_requests_decisions_expiries_and_ended_roots(world, payer):
    await payer()
    world.app.tool(name="hasty", approval=True, expires="1ms")(lambda: None)
    await world.tool_user("impatient", "hasty")
    await world.caller("top", "impatient", approvals="escalate")
    received = []
    for kind in ("approval.requested", "approval.decided", "approval.expired", "run.ended"):
        world.app.on(kind)(
            lambda event: received.append((event.kind, event.run.name if event.run else event.approval.agent))
        )

    async with world.worker():
        await world.run("top")
        handle = await world.start("payer")
        await world.app.approvals.approve((await world.pending(handle))[0].id)
        await eventually(lambda: len(received) == 6)

    assert sorted(received) == [
        *(("approval.decided", "payer"), ("approval.expired", "impatient")),
        *(("approval.requested", "impatient"), ("approval.requested", "payer")),
        *(("run.ended", "payer"), ("run.ended", "top")),
    ]


async def test_a_hook_that_always_fails_is_retried_with_one_id_and_holds_nothing_up(world, payer, monkeypatch, clock):
    monkeypatch.setenv("RETINUE_TEMPORAL_UI_URL", "https://temporal.example")
    world.app = Retinue(**world.settings)
    paid, failures, successes = await payer(), [], []
    world.app.on("approval.requested")(lambda event: failures.append((event.id, event.url)) or 1 / 0)
    world.app.on("approval.requested")(lambda event: successes.append(event.id))

    async with world.worker():
        handle = await world.start("payer")
        [approval] = await world.pending(handle)
        await world.app.approvals.approve(approval.id)
        await handle.result()
        await eventually(lambda: clock.advance(seconds=0.5) or len(failures) >= 3)

    assert (set(failures), len(successes), paid) == ({(successes[0], approval.url)}, 1, [300])
    assert approval.url.startswith("https://temporal.example/")


def test_an_unknown_event_is_refused_at_decoration():
    with pytest.raises(RetinueError, match=r"Did you mean 'approval\.requested'"):
        Retinue().on("approval.request")(print)
