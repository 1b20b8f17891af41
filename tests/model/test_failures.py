"""How an unusable reply or a provider's error is handled: by a retry, by a fallback model, or by failing the run."""

import asyncio
from datetime import timedelta

import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.usage import RequestUsage

from retinue import ModelBinding
from retinue.testing import Call, call
from retinue_activities.app.providers import Price
from retinue_activities.requests.attempts import Attempt
from retinue_activities.requests.failures import failure_of_error
from tests.support.provider import TOKENS, fail, hang, reply
from tests.support.scripts import heard, report
from tests.support.waiting import eventually

# Each case is a reply, the reason that the run fails with, and how many of its two attempts the model gets.
NO_ANSWERS = {
    "nothing": (reply(), "empty", 2),
    "blank": (reply(" \n"), "empty", 2),
    "reasoning": (reply(reasoning="Let me see."), "empty", 2),
    "reasoning-in-tags": (reply("<think>Let me see.</think>\n"), "empty", 2),
    "reasoning-in-an-open-tag": (reply("<think>Let me see."), "empty", 2),
    "broken-off": (reply("The answer i", ending="error"), "unavailable", 2),
    "broken-off-call": (reply(calls=[call("pay")], ending="error"), "unavailable", 2),
    "refusal": (reply("I cannot help.", ending="refusal"), "refused", 1),
    "filtered": (reply("Here is how t", ending="filter"), "refused", 1),
    "out-of-tokens": (reply(reasoning="Let me s", ending="length"), "max_tokens", 1),
}
ERRORS = {
    "openai-quota": ("openai-chat", fail(429, {"type": "insufficient_quota", "code": "insufficient_quota"}), "quota"),
    "anthropic-billing": ("anthropic", fail(402, {"type": "billing_error"}), "quota"),
    "anthropic-credit": (
        "anthropic",
        fail(400, {"type": "invalid_request_error", "message": "Your credit balance is too low."}),
        "quota",
    ),
    "openai-key": ("openai", fail(401, {"code": "invalid_api_key"}), "authentication"),
    "anthropic-key": ("anthropic", fail(401, {"type": "authentication_error"}), "authentication"),
    "gone": ("openai-chat", fail(404, {"code": "model_not_found"}), "model_not_found"),
    "policy": ("openai-chat", fail(400, {"code": "invalid_prompt"}), "refused"),
    "no-retry": ("openai-chat", fail(500, x_should_retry="false"), "unavailable"),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_reply_that_is_no_answer_fails_the_run_with_its_reason_and_is_charged(make_direct, protocol, stream):
    direct = make_direct(model_attempts=2)

    async def outcome(name, step):
        await direct.agent(name, step, protocol=protocol)
        run = await direct.run(name, stream=stream)
        requests = len(direct.provider.requests_to(name))
        assert run.error, run.output
        assert (run.error.code, run.usage.total_tokens) == ("model_error", requests * TOKENS), run.error
        return name, (run.error.reason, requests)

    found = await asyncio.gather(*(outcome(name, step) for name, (step, *_) in NO_ANSWERS.items()))
    assert dict(found) == {name: (reason, requests) for name, (_, reason, requests) in NO_ANSWERS.items()}


async def test_a_retried_reply_stays_out_of_the_transcript_and_is_taken_back_from_watchers(direct):
    broken = reply("The answer i", ending="error")
    await direct.agent("a", lambda request: broken(request) if len(direct.provider.requests) == 1 else "It is 42.")
    run = await direct.run("a", stream=True)
    handle = direct.app.runs.get(run.id)
    assert run.output == "It is 42."
    assert [message.text for message in await handle.transcript()] == ["go", "It is 42."]
    assert (await direct.events(handle, "text."))[-1].text == "It is 42."
    assert [event.reason for event in await direct.events(handle, "model.retrying")] == ["unavailable"]


async def test_an_error_that_no_retry_can_fix_goes_to_the_fallback_at_once_or_fails_with_its_reason(
    direct, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
    direct.provider.script("spare", "From the fallback.")

    async def outcome(name, protocol, step):
        await direct.agent(name, step, protocol=protocol)
        await direct.agent(f"{name}+", step, protocol=protocol, fallback_models=["openai-chat:spare"])
        alone, helped = await direct.run(name), await direct.run(f"{name}+")
        requests = [len(direct.provider.requests_to(model)) for model in (name, f"{name}+")]
        assert (helped.output, requests) == ("From the fallback.", [1, 1]), name
        return alone.error.reason

    reasons = await asyncio.gather(*(outcome(name, protocol, step) for name, (protocol, step, _) in ERRORS.items()))
    assert reasons == [reason for *_, reason in ERRORS.values()]


def test_a_retry_after_with_a_fraction_is_read():
    assert failure_of_error(ModelHTTPError(429, "a", headers={"retry-after": "1.5"})).retry_after == timedelta(
        seconds=1.5
    )


async def test_a_very_long_retry_after_goes_to_the_fallback(direct):
    direct.provider.script("spare", "From the fallback.")
    await direct.agent("a", fail(429, retry_after=3600), fallback_models=["openai-chat:spare"])
    assert ((await direct.run("a")).output, len(direct.provider.requests)) == ("From the fallback.", 2)


async def test_temporal_retries_a_failed_turn_and_the_fallback_answers(make_world):
    world = await make_world(model_attempts=2)
    world.provider.script("spare", "From the fallback.")
    await world.agent("a", fail(503, retry_after="0.01"), fallback_models=["openai-chat:spare"])
    assert (await world.run("a")).output == "From the fallback."
    assert [request.model for request in world.provider.requests] == ["a", "a", "spare"]


async def test_the_reason_reaches_a_flow_and_the_json_and_other_errors_have_none(world):
    await world.agent("a", fail(401))
    await world.flow("f", {"name": "one", "agent": "a"})
    run = await world.run("f")
    assert (run.error.reason, run.steps[0].error.reason) == ("authentication", "authentication")
    assert run.model_dump(mode="json")["children"][0]["error"]["reason"] == "authentication"
    assert "Check the key on the workers" in run.children[0].error.message
    assert list((await world.run("a", budget={"max_tokens": 0})).error.model_dump()) == ["code", "message"]


def pauses_in_an_outage(fallback):
    model, failure = ModelBinding.model_validate("openai:a"), failure_of_error(ModelHTTPError(503, "a"))
    attempt, pauses = Attempt(1, (model, *filter(None, [fallback])), per_model=5), []
    while attempt.model == model and (retry := attempt.next_after(failure, fallback)):
        attempt, pause = retry
        pauses.append(pause)
    return pauses


def test_the_last_model_retries_for_over_a_minute_and_a_model_with_a_fallback_gives_up_sooner():
    rounds = [pauses_in_an_outage(None) for _ in range(20)]
    assert all(len(pauses) == 4 and sum(pauses, timedelta()) > timedelta(minutes=1) for pauses in rounds)
    assert len({pauses[-1] for pauses in rounds}) > 1
    assert sum(pauses_in_an_outage(ModelBinding.model_validate("openai:b")), timedelta()) < timedelta(seconds=10)


@pytest.mark.slow
async def test_a_workers_restart_uses_up_no_attempt(make_world):
    world = await make_world(worker=False, model_attempts=1)
    await world.agent("a", lambda request: hang(request) if len(world.provider.requests) < 3 else "done")
    handle = await world.start("a")
    for count in (1, 2):
        async with world.worker():
            await eventually(lambda count=count: len(world.provider.requests) == count)
    async with world.worker():
        assert (await handle.result()).output == "done"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_call_that_max_tokens_cut_off_never_runs(direct, protocol, stream):
    deleted = []
    direct.tool("delete", lambda pattern="*": deleted.append(pattern))
    cut_off = reply(calls=[call("delete", pattern="a"), Call("delete", "")], ending="length")
    await direct.agent("a", cut_off, report, tools=["delete"], protocol=protocol)
    _, refusal = heard(await direct.run("a", stream=stream))
    assert (deleted, "token limit" in refusal) == (["a"], True)


@pytest.mark.database
async def test_an_absurd_token_count_does_not_keep_a_reply_from_being_stored(direct, monkeypatch):
    monkeypatch.setattr("tests.support.protocols.chat.INPUT_TOKENS", 2**63)
    await direct.agent("a", "done")
    run = await direct.run("a")
    assert (run.output, run.usage.input_tokens) == ("done", 10**9)


def test_cached_tokens_have_rates_of_their_own():
    usage = RequestUsage(input_tokens=1000, cache_read_tokens=700, cache_write_tokens=200, output_tokens=10)
    assert Price(2, 10, cache_read=0.2, cache_write=2.5).of(usage) == pytest.approx((200 + 140 + 500 + 100) / 1e6)
    assert Price(2, 10).of(usage) == pytest.approx((2000 + 100) / 1e6)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_an_answer_that_max_tokens_cut_short_fails_the_run_and_can_be_read(direct, protocol, stream):
    await direct.agent("a", reply("The total is 12", ending="length"), protocol=protocol)
    run = await direct.run("a", stream=stream)
    assert (run.status, run.error.reason, run.output) == ("failed", "max_tokens", "The total is 12")


async def test_a_flow_never_uses_a_cut_answer_and_a_resume_asks_again(world):
    start = "A long start. " * 200
    await world.agent("a", reply(start, ending="length"))
    await world.flow("f", {"name": "one", "agent": "a"})
    run = await world.run("f")
    assert (run.error.reason, run.steps[0].output, run.children[0].output) == ("max_tokens", None, start)
    world.provider.script("a", "Whole.")
    assert (await world.resume(run)).output == "Whole."
