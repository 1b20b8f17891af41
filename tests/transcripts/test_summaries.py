"""With `overflow: summarize`, a model writes a summary of the messages that exceed the history limit."""

import asyncio
import re
from collections import Counter
from itertools import chain, count, cycle, pairwise

import pytest
from cryptography.fernet import Fernet

from retinue import CompilationError
from retinue.testing import call
from retinue_registry.definitions.flows import parse_definition
from tests.support.dumps import dump
from tests.support.provider import TOKENS, fail, hang, reply
from tests.support.waiting import eventually


def span(request):
    """Answer with a summary that names the first and the last of the numbered messages that it covers."""
    numbers = [int(number) for number in re.findall(r"#(\d+)", request.input)]
    return f"Summary of #{min(numbers)} to #{max(numbers)}."


def limit(**size):
    return {**size, "overflow": "summarize", "model": "openai-chat:scribe"}


def texts(request):
    return [message.text or "" for message in request.messages]


def times_summarized(runner):
    return Counter(n for one in runner.provider.requests_to("scribe") for n in re.findall(r"user: #(\d+)", one.input))


async def talk(runner, numbers):
    return [await runner.run("a", f"#{number} {'word ' * 10}", conversation="c") for number in numbers]


@pytest.mark.slow
@pytest.mark.database
@pytest.mark.parametrize("size", [{"tokens": 200}, {"messages": 12}], ids=str)
async def test_requests_stay_under_the_limit_lose_nothing_and_keep_their_start(make_direct, size):
    direct = make_direct(encryption_keys=[Fernet.generate_key().decode()])
    direct.provider.script("scribe", span)
    await direct.agent("a", "Noted.", history_limit=limit(**size))
    runs = await talk(direct, range(20))
    sent, made = list(map(texts, direct.provider.requests_to("a"))), len(direct.provider.requests_to("scribe"))
    for number, messages in enumerate(sent):
        assert len("".join(messages)) <= 3 * size.get("tokens", 1000)
        assert len(messages) <= size.get("messages", 100) + 1
        summarized = re.search(r"Summary of #0 to #(\d+)", messages[0])
        asked = [int(text.split()[0][1:]) for text in messages if text.startswith("#")]
        assert asked == list(range(int(summarized[1]) + 1 if summarized else 0, number + 1))
    assert 2 <= made == sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sent)) <= 6
    assert set(times_summarized(direct).values()) == {1}
    assert sum(run.usage.input_tokens + run.usage.output_tokens for run in runs) == (20 + made) * TOKENS
    assert [kind for run in runs for kind in await direct.kinds(run, "history.")] == ["history.summarized"] * made
    for run, messages in zip(runs, sent, strict=True):
        assert [one.text for one in (await direct.app.runs.get(run.id).request()).messages] == messages
    assert len(await direct.app.runs.get(runs[-1].id).transcript()) == 40
    assert "Summary of" not in repr(await dump(direct.app))
    await direct.app.runs.prune(0)
    assert (await dump(direct.app))["retinue_summaries"] == []


async def test_within_one_long_run_the_question_stays_and_no_call_is_split_from_its_result(direct, protocol):
    turns = count()
    direct.tool("echo", lambda value: value)
    direct.provider.script("scribe", span)

    def work(request):
        return [call("echo", value=f"#{turn}")] * 2 if (turn := next(turns)) < 12 else "Done."

    await direct.agent("a", work, tools=["echo"], history_limit=limit(messages=7), protocol=protocol)
    assert (await direct.run("a", "The task.")).output == "Done."
    assert {request.input for request in direct.provider.requests_to("a")} == {"The task."}
    assert "Summary of #0 to #" in texts(direct.provider.requests_to("a")[-1])[0]


@pytest.mark.parametrize(
    "failure", [fail(500), fail(400), " ", reply("The us", ending="length")], ids=["down", "refused", "blank", "cut"]
)
async def test_a_turn_with_no_summary_is_trimmed_and_the_next_turn_makes_the_summary(direct, failure):
    direct.provider.script("scribe", failure)
    await direct.agent("a", "Noted.", history_limit=limit(messages=4))
    runs = await talk(direct, range(4))
    assert (runs[-1].output, await direct.kinds(runs[-1], "history.")) == ("Noted.", ["history.trimmed"])
    changes = [change for _, change in await direct.changes(*runs)]
    assert (len(changes), changes[-1]) == (len(direct.provider.requests_to("scribe")), "later_turn")
    direct.provider.script("scribe", span)
    await talk(direct, [4])
    assert "Summary of #0 to #3" in texts(direct.provider.requests_to("a")[-1])[0]


async def test_a_summary_is_not_made_again_by_the_worker_that_takes_over(make_world):
    world = await make_world(worker=False)
    world.provider.script("scribe", span)
    await world.agent("a", "Noted.", history_limit=limit(messages=4))
    async with world.worker():
        await talk(world, range(2))
        world.provider.script("a", hang)
        talking = asyncio.create_task(talk(world, [2]))
        await eventually(lambda: len(world.provider.requests_to("a")) == 3)
        world.provider.script("a", "Noted.")
    async with world.worker():
        [run] = await talking
    assert (run.output, times_summarized(world)) == ("Noted.", {"0": 1, "1": 1})


@pytest.mark.slow
async def test_a_summarizer_with_a_small_window_is_given_less_and_forks_and_evals_reuse_its_work(world):
    world.provider.script("scribe", span)
    world.provider.windows["scribe"] = 2000
    await world.agent("a", "Noted.", history_limit=limit(tokens=1000))
    runs = [await world.run("a", f"#{number} {'word ' * 100}", conversation="c") for number in range(7)]
    sent, made = texts(world.provider.requests[-1]), len(world.provider.requests_to("scribe"))
    assert (world.provider.overflows > 0, "Summary of #0" in sent[0]) == (True, True)
    await (await world.app.runs.fork(runs[-1].id, turn=1)).result()
    await world.app.eval("a", from_runs=1)
    assert [texts(request) for request in world.provider.requests[-2:]] == [sent] * 2
    assert len(world.provider.requests_to("scribe")) == made


async def test_a_summary_that_spends_the_budget_ends_the_run_and_a_resume_uses_it(world):
    world.provider.script("scribe", span)
    await world.agent("a", "Noted.", history_limit=limit(messages=4))
    await talk(world, range(2))
    run = await world.run("a", "#2", conversation="c", budget={"max_tokens": TOKENS})
    assert (run.error.code, len(world.provider.requests_to("a"))) == ("run_budget_exceeded", 2)
    assert (await world.resume(run, budget={"max_tokens": None})).output == "Noted."
    assert len(world.provider.requests_to("scribe")) == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"overflow": "summarize"}, "Say when"), ({"tokens": 9, "model": "openai:x"}, "Add `overflow: summarize`")],
)
def test_a_limit_that_cannot_work_is_refused(fields, words):
    with pytest.raises(CompilationError, match=words):
        parse_definition({"name": "a", "model": "openai:x", "history_limit": fields})


def chat(count, rule="Answer in Danish."):
    pairs = [[("user", f"#{number} {'word ' * 10}"), ("assistant", "Noted.")] for number in range(count)]
    return [{"role": role, "content": text} for role, text in [("system", rule), *chain(*pairs)]]


async def test_a_long_message_is_read_to_its_end_in_pieces_that_fit(direct):
    direct.provider.script("scribe", span)
    direct.provider.windows["scribe"] = 3000
    await direct.agent("a", "Noted.", history_limit=limit(tokens=200))
    await direct.run("a", " ".join(f"#{number}" for number in range(1000, 2500)), conversation="c")
    await talk(direct, [2500])
    read = {number for one in direct.provider.requests_to("scribe") for number in re.findall(r"#(\d+)", one.input)}
    assert (read, direct.provider.overflows > 0) == (set(map(str, range(1000, 2500))), True)
    assert "Summary of #1000 to #2499" in texts(direct.provider.requests_to("a")[-1])[0]


@pytest.mark.parametrize(("words", "used"), [((50, 2), 2), ((45, 50), 45), ((99, 99), None)], ids=str)
async def test_a_summary_over_its_size_is_asked_for_again_and_is_never_cut(direct, words, used):
    lengths = cycle(words)
    direct.provider.script("scribe", lambda _: f"{'fact ' * next(lengths)}END")
    await direct.agent("a", "Noted.", history_limit=limit(tokens=200))
    run = await direct.run("a", history=chat(8))
    sent = [text.partition("\n")[2] for text in texts(direct.provider.requests_to("a")[-1]) if "fact" in text]
    assert sent == ([f"{'fact ' * used}END"] if used else [])
    assert await direct.kinds(run, "history.") == ["history.summarized" if used else "history.trimmed"]
    assert (await direct.changes(run))[0] == ("too_large", "shorter_summary")


@pytest.mark.database
@pytest.mark.parametrize("size", [limit(messages=6), limit(tokens=200), {"messages": 4}, {"tokens": 60}, None], ids=str)
async def test_a_callers_system_messages_are_always_sent_whole(direct, size):
    rules, turns = [f"Rule one. {'x' * 900}", "Rule two."], count()
    history = chat(40, rules[0])
    history.insert(9, {"role": "developer", "content": rules[1]})
    direct.provider.script("scribe", lambda _: "So far.")
    direct.provider.windows["a"] = 4000
    direct.tool("echo", lambda value: value)
    script = lambda _: call("echo", value="x") if next(turns) < 4 else "Done."  # noqa: E731
    await direct.agent("a", script, tools=["echo"], history_limit=size)
    run = await direct.run("a", history=history)
    shown = await direct.app.runs.get(run.id).request()
    for sent in [*map(texts, direct.provider.requests_to("a")[-5:]), [one.text for one in shown.messages]]:
        assert [text.partition("\n")[2] for text in sent if "Rule" in text] == rules
        assert not any(text.startswith("#0 ") for text in sent)
    assert not any("Rule" in one.input for one in direct.provider.requests_to("scribe"))


@pytest.mark.slow
@pytest.mark.database
async def test_a_history_that_is_sent_again_reuses_the_summaries_of_its_own_user(make_direct):
    direct = make_direct(encryption_keys=[Fernet.generate_key().decode()])
    direct.provider.script("scribe", span)
    await direct.agent("a", "Noted.", history_limit=limit(tokens=200))

    async def new_summaries(number, tenant="acme", user="ann"):
        before, history = len(direct.provider.requests_to("scribe")), chat(number, f"It is {number} o'clock.")
        await direct.run("a", f"#{number} {'word ' * 10}", history=history, tenant=tenant, user=user)
        return len(direct.provider.requests_to("scribe")) - before

    assert 2 <= sum([await new_summaries(number) for number in range(16)]) <= 4
    assert set(times_summarized(direct).values()) == {1}
    rule, summary, *_ = texts(direct.provider.requests_to("a")[-1])
    assert ("15 o'clock" in rule, "Summary of #0" in summary, await new_summaries(15)) == (True, True, 0)
    assert (await new_summaries(15, user="bob") > 0, await new_summaries(15, tenant="globex") > 0) == (True, True)
    assert not re.search("Summary of|o'clock", repr(await dump(direct.app)))
    await direct.app.runs.prune(0)
    assert await new_summaries(15) > 0
