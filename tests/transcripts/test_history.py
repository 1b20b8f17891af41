"""How many messages a turn loads, on a worker that has cached all, some or none of the transcript."""

import pytest

from retinue.testing import call
from retinue_activities.transcripts import history, transcript


@pytest.fixture
def loaded(monkeypatch):
    """Collects the number of messages that each load from the database parses."""
    counts, parse = [], transcript.parse
    monkeypatch.setattr(transcript, "parse", lambda bodies: counts.append(len(found := parse(bodies))) or found)
    monkeypatch.setattr(history, "_FIRST_PAGE", 4)
    return counts


async def requests_of_a_conversation(direct, name, limit):
    turns = iter(range(1000))

    def reply(request):
        return "done" if (turn := next(turns)) in (1, 13) else call("echo", value=f"turn {turn}")

    await direct.agent(name, reply, tools=["echo"], history_limit=limit)
    for question in ("first", "second"):
        assert (await direct.run(name, question, conversation=name)).output == "done"
    return [[message.text for message in request.messages] for request in direct.provider.requests_to(name)]


@pytest.mark.database
@pytest.mark.parametrize("limit", [None, {"messages": 4}, {"tokens": 60}])
async def test_every_worker_sends_the_same_and_loads_no_more_than_it_needs(direct, monkeypatch, loaded, limit):
    direct.tool("echo", lambda value: value)
    put = history.HistoryCache.put

    def put_every_third(cache, run, known):
        if run.turn % 3 == 1:
            put(cache, run, known)

    expected = await requests_of_a_conversation(direct, "warm", limit)
    assert sum(loaded) <= 6

    loaded.clear()
    monkeypatch.setattr(history.HistoryCache, "put", put_every_third)
    assert await requests_of_a_conversation(direct, "behind", limit) == expected
    assert max(loaded) <= 5

    loaded.clear()
    monkeypatch.setattr(history.HistoryCache, "put", lambda *_: None)
    assert await requests_of_a_conversation(direct, "cold", limit) == expected
    assert limit is None or max(loaded) <= 16
