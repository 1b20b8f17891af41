"""`app.conversations`, and its HTTP routes."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from itertools import count

import pytest
import sqlalchemy
from cryptography.fernet import Fernet

from retinue import Approvers, RetinueError
from retinue.testing import call
from retinue_registry.common import limits
from retinue_registry.store.conversations import reading
from retinue_registry.store.runs import runs
from retinue_registry.store.tree import events, run_state
from tests.conversations.desk import Desk, notices_in, said
from tests.support.scripts import held, start
from tests.support.stored_trees import COMPLETED
from tests.support.waiting import eventually
from tests.support.web import as_holder, client_of, refusal, token_of

pytestmark = pytest.mark.database


@asynccontextmanager
async def collecting(stream):
    found = []

    async def collect():
        async for one in stream:
            found.append(one)

    task = asyncio.create_task(collect())
    try:
        yield found
    finally:
        task.cancel()
        await asyncio.wait([task])


def ended(found):
    return [event.run_id for event in found if event.kind == "run.ended"]


def spoken(messages):
    return [one.text for one in messages if one.text and one.role != "tool" and not one.notice]


@pytest.mark.slow
async def test_a_conversation_is_read_and_followed_while_a_callee_waits(world):
    desk = await Desk(world, "tool").open()
    waiting, approval = await desk.ask_for_refund()
    conversation = world.app.conversations.get(desk.conversation)
    async with collecting(conversation.events()) as followed:
        assert [one.id for one in await conversation.pending()] == [approval.id]
        assert spoken(await conversation.messages()) == ["refund A-1"]
        news = await desk.say("news")
        await eventually(lambda: ended(followed))
        await desk.approve(approval)
        await eventually(lambda: len(ended(followed)) == 2)
        later = await desk.say("thanks")
        await eventually(lambda: len(ended(followed)) == 3)

    assert ended(followed) == [news.id, waiting.id, later.id]
    assert followed == [event async for event in conversation.events(follow=False)]
    assert followed[6:] == [event async for event in conversation.events(follow=False, after=followed[5].id)]
    assert [event async for event in conversation.events(follow=False, after="latest")] == []
    shown = await conversation.show()
    assert ([run.id for run in shown.runs], shown.pending) == ([waiting.id, news.id, later.id], ())
    transcript = await world.app.runs.get(later.id).transcript()
    assert [(one.text, one.notice) for one in shown.messages] == [(one.text, one.notice) for one in transcript]
    assert [one.run_id for one in shown.messages if one.role == "assistant"] == [
        waiting.id,
        news.id,
        waiting.id,
        later.id,
    ]

    paged = await conversation.messages(limit=1)
    while earlier := await conversation.messages(before=paged[0].id, limit=2):
        paged = earlier + paged
    assert tuple(paged) == shown.messages


async def test_an_idle_follower_makes_no_reads_of_its_own(world, monkeypatch):
    desk = await Desk(world).open()
    await desk.say("hello")
    polls, reads, lengths, progress = [], [], reading.lengths, reading.progress
    monkeypatch.setattr(reading, "lengths", lambda *args: polls.append(1) or lengths(*args))
    monkeypatch.setattr(reading, "progress", lambda *args: reads.append(1) or progress(*args))
    async with collecting(world.app.conversations.get(desk.conversation).events()) as followed:
        await eventually(lambda: ended(followed))
        before, polls[:] = len(reads), []
        await eventually(lambda: len(polls) > 2)
        assert len(reads) == before


async def test_an_event_that_commits_after_a_later_one_is_not_skipped(world):
    database = world.app._engine.database
    if not database.has_concurrent_writers:
        pytest.skip("SQLite commits in the order of the ids.")
    desk = await Desk(world).open()
    waiting, _ = await desk.ask_for_refund()
    other, has_id, may_commit = await desk.say("news"), threading.Event(), threading.Event()

    def log(session, run_id, kind):
        events.add(session, run_state.lock(session, run_id).run, kind)
        if kind == "slow":
            events.latest(session, run_id, kind)  # A read sends the collected writes, which gives the event its id.
            has_id.set()
            may_commit.wait(30)

    slow = asyncio.create_task(database.write(log, waiting.id, "slow"))
    await eventually(has_id.is_set)
    await database.write(log, other.id, "quick")
    async with collecting(world.app.conversations.get(desk.conversation).events()) as followed:
        await asyncio.sleep(0.5)  # A reader that did not wait for the slow writer would pass it now.
        may_commit.set()
        await slow
        await eventually(lambda: followed and followed[-1].kind == "quick")
    assert followed[-2].kind == "slow"


@pytest.mark.parametrize("after_statement", [1, 2])
async def test_a_follower_gets_the_end_of_a_run_that_ends_during_its_read(make_world, monkeypatch, after_statement):
    world = await make_world(worker=False)
    desk, database, loop = await Desk(world).open(), world.app._engine.database, asyncio.get_running_loop()
    handle, progress, reads, statements = await desk.send("hello"), reading.progress, count(1), count(1)

    def end_the_run(*_):
        if next(statements) == after_statement:
            asyncio.run_coroutine_threadsafe(database.write(runs.record_outcome, handle.id, COMPLETED), loop).result()

    def interrupted_progress(session, key):
        if next(reads) == 2:  # The first read only finds where the events start.
            sqlalchemy.event.listen(session.connection(), "after_cursor_execute", end_the_run)
        return progress(session, key)

    monkeypatch.setattr(reading, "progress", interrupted_progress)
    async with collecting(world.app.conversations.get(desk.conversation).events()) as followed:
        assert await eventually(lambda: ended(followed)) == [handle.id]


async def test_a_notice_queues_for_the_latest_agent_and_user_and_is_sent_once(world):
    desk, owner = await Desk(world).open(), {"tenant": "acme", "user": "ann", "metadata": {"plan": "gold"}}
    await world.agent("other", "Hello.")
    await world.run("other", conversation=desk.conversation, **owner)
    working = await desk.send("slowly", **owner)
    conversation, id = world.app.conversations.get(desk.conversation, tenant="acme"), world.id("notice")

    handles = await asyncio.gather(*(conversation.notify("It has shipped.", id=id) for _ in range(2)))
    desk.may_answer.set()
    run = await handles[0].result()
    assert (run.name, run.output, run.model_dump(include=set(owner))) == ("desk", "About: It has shipped.", owner)
    assert notices_in(await conversation.messages()) == ["It has shipped."]

    await world.run("other", conversation=desk.conversation, **owner)
    assert (await conversation.notify("It has shipped.", id=id)).id == id
    assert len((await conversation.show()).runs) == 4
    for text, taken in [("Something else.", id), ("slowly", working.id)]:
        with pytest.raises(RetinueError, match="belongs to another run"):
            await conversation.notify(text, id=taken)


async def test_a_notice_goes_to_the_conversations_user_and_label_after_staff_have_written(world):
    await world.agent("desk", "live")
    await world.app.agents.apply([world.define("desk", "labelled")], label="next")
    await world.run("desk", conversation="c", user="ann", label="next")
    await world.run("desk", conversation="c", user="staff", by="staff")
    run = await (await world.app.conversations.get("c").notify("News.")).result()
    assert (run.user, run.output) == ("ann", "labelled")
    await world.app.labels.delete("next")
    assert (await (await world.app.conversations.get("c").notify("News.")).result()).output == "live"


async def test_the_hook_of_an_ended_task_can_notify_its_conversation(make_world):
    world, may_answer = await make_world(worker=False), asyncio.Event()

    @world.app.on("task.ended")
    async def tell(event):
        conversation = world.app.conversations.get(event.run.conversation, tenant=event.tenant)
        await conversation.notify("Tell the user.", id=f"notice-{event.id}")

    await world.agent("slow", held(may_answer, "the report"))
    await world.agent(
        "chat",
        start("slow"),
        "Started.",
        lambda request: request.messages[-2].text + said(request),
        callable_agents=["slow"],
    )
    async with world.worker():
        await world.run("chat", conversation="c", tenant="acme")
        conversation = world.app.conversations.get("c", tenant="acme")
        async with collecting(conversation.events()) as followed:
            may_answer.set()
            await eventually(lambda: len(ended(followed)) == 2)
    assert '"the report"' in notices_in(await conversation.messages())[0]
    assert (await conversation.messages())[-1].text.endswith("Tell the user.")


async def test_a_conversation_is_read_until_its_last_run_is_pruned(make_world):
    world = await make_world(encryption_keys=[Fernet.generate_key().decode()])
    desk = await Desk(world).open()
    await desk.say("one", user="ann", by="ann")
    await desk.say("two")
    conversation = world.app.conversations.get(desk.conversation)
    await world.app.runs.prune(user="ann")
    shown = await conversation.show()
    assert (spoken(shown.messages), len(shown.runs)) == (["one", "About: one", "two", "About: two"], 1)

    following = aiter(conversation.events(after="latest"))
    next_event = asyncio.ensure_future(anext(following))
    await world.app.runs.prune(conversation=desk.conversation)
    for attempt in (next_event, conversation.messages(), conversation.pending(), conversation.notify("Hello.")):
        with pytest.raises(RetinueError, match="no conversation with the id"):
            await attempt


async def server_sent(client, path, **options):
    async with client.stream("GET", path, **options) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))


@pytest.mark.slow
async def test_a_user_reads_and_follows_only_what_it_may_see_of_its_own_conversation(world, monkeypatch):
    @world.app.tool(approval=True, approvers=Approvers(user=True))
    def move(city: str):
        return "secret result"

    desk, path = await Desk(world).open(), "/api/conversations/a/b"
    await world.agent("mover", call("move", city="Oslo"), "Moved.", tools=["move"])
    for name, role in {"ann": "user", "bob": "user", "staff": "operator"}.items():
        world.app.add_token(
            name, token_of(name), role=role, tenant="acme", **{"agents": ["desk", "mover"]} if role == "user" else {}
        )
    ann, bob, staff = ({"headers": as_holder(token_of(name))} for name in ("ann", "bob", "staff"))

    async with client_of(world.app) as api:

        async def send(who, text, agent="desk"):
            response = await api.post("/api/runs", json={"name": agent, "input": text, "conversation": "a/b"}, **who)
            return await world.app.runs.get(response.json()["id"]).result(until="paused")

        moving = await send(ann, "move", "mover")
        async with collecting(server_sent(api, f"{path}/events", **ann)) as followed:
            await send(ann, "refund A-1")
            await send(staff, "secret of staff")
            [own] = (await api.get(path, **ann)).json()["pending"]
            assert (own["tool"], len((await api.get(path, **staff)).json()["pending"])) == ("move", 2)
            await api.post(f"/api/approvals/{own['id']}/approve", **ann)
            await world.app.runs.get(moving.id).result()
            await world.agent("desk", "It has shipped.")
            notified = (await api.post(f"{path}/notify", json={"text": "secret notice"}, **staff)).json()
            await eventually(
                lambda: followed and (followed[-1]["kind"], followed[-1]["run_id"]) == ("run.ended", notified["id"])
            )

            monkeypatch.setattr(limits, "OPEN_STREAMS", 1)
            assert refusal(await api.get(f"{path}/events", **ann)) == (429, "too_many_streams")

        shown, whole = (await api.get(path, **ann)).json(), (await api.get(path, **staff)).json()
        assert list(shown) == list(whole) == ["id", "messages", "pending", "runs"]
        assert [one["text"] for one in shown["messages"]] == ["move", "refund A-1", "Moved.", "It has shipped."]
        earlier = await api.get(path, params={"before": shown["messages"][2]["id"], "limit": 1}, **ann)
        assert earlier.json()["messages"] == shown["messages"][1:2]
        seen = json.dumps([shown, followed, (await api.get("/api/runs", **ann)).json()])
        assert ("secret" in seen, "managers" in seen, json.dumps(whole["messages"]).count("secret")) == (
            False,
            False,
            4,
        )

        assert refusal(await api.post(f"{path}/notify", json={"text": "Approved."}, **ann)) == (403, "forbidden")
        assert refusal(await api.get(path, params={"before": "x#1.0"}, **ann)) == (422, "invalid_input")
        for rest in ("", "/events"):
            assert refusal(await api.get(path + rest, **bob)) == (404, "unknown_conversation")
    assert desk.paid == []


async def test_a_request_to_correct_an_answer_is_marked_as_a_notice(world):
    await world.agent("counter", "many", '{"count": 3}', output_schema={"type": "object"})
    await world.run("counter", conversation="c")
    messages = await world.app.conversations.get("c").messages()
    assert [one.notice for one in messages if one.role == "user"] == [False, True]
