from datetime import timedelta

import pytest

from retinue import AgentDefinition
from retinue.testing import ScriptedModel, call
from tests.support.provider import TOKENS, Disconnect, HttpError, fail
from tests.support.waiting import eventually


def failing_once(error):
    errors = [error]

    def step(request):
        if errors:
            raise errors.pop()
        return "done"

    return step


@pytest.mark.parametrize(
    "error",
    [
        HttpError(408),
        HttpError(409),
        HttpError(400, headers={"x-should-retry": "true"}),
        HttpError(429),
        HttpError(500),
        HttpError(529),
        Disconnect(),
    ],
    ids=repr,
)
async def test_408_409_429_5xx_and_lost_connections_are_retried(direct, error):
    await direct.agent("a", failing_once(error))
    run = await direct.run("a")
    assert (run.output, len(direct.provider.requests), run.usage.total_tokens) == ("done", 2, TOKENS)
    assert direct.provider.requests[0].body == direct.provider.requests[1].body


async def test_retry_after_sets_the_pause_before_the_next_attempt(direct):
    await direct.agent("a", failing_once(HttpError(429, headers={"retry-after": "2"})))
    await direct.run("a")
    [pause] = direct.pauses
    assert timedelta(seconds=2) <= pause <= timedelta(seconds=2.5)


async def test_by_default_the_provider_sees_at_most_5_requests(direct):
    await direct.agent("a", fail(503, retry_after="0.01"))
    run = await direct.run("a")
    assert (run.error.code, len(direct.provider.requests)) == ("model_error", 5)
    assert "failed 5 times" in run.error.message


@pytest.mark.parametrize("status", [400, 401, 404, 422])
async def test_other_4xx_fail_at_once_with_model_error(direct, status):
    await direct.agent("a", fail(status))
    run = await direct.run("a")
    assert (run.status, run.error.code, len(direct.provider.requests)) == ("failed", "model_error", 1)


async def test_max_turns_fails_with_max_turns_exceeded(world):
    await world.agent("a", call("nothing"), max_turns=3)
    assert ((await world.run("a")).error.code, len(world.provider.requests)) == ("max_turns_exceeded", 3)


async def test_an_answer_on_the_last_turn_counts(direct):
    await direct.agent("a", call("nothing"), "done", max_turns=2)
    assert (await direct.run("a")).output == "done"


async def test_too_many_calls_in_one_turn_fail_the_run(direct):
    await direct.agent("a", [call("nothing")] * 501)
    assert "made 501 calls in one turn, and the limit is 500" in (await direct.run("a")).error.message


async def test_the_models_settings_reach_the_provider(direct):
    direct.provider.script("m", "done")
    model = {"provider": "openai-chat", "model": "m", "settings": {"temperature": 0, "stop_sequences": ["END"]}}
    await direct.app.agents.save(AgentDefinition(name="a", model=model))
    await direct.run("a")
    body = direct.provider.requests[0].body
    assert (body["temperature"], body["stop"]) == (0, ["END"])


async def test_a_key_missing_on_the_worker_fails_the_run_and_names_the_variable(world):
    await world.app.agents.save(AgentDefinition(name="a", model="anthropic:claude-sonnet-4-5"))
    error = (await world.run("a")).error
    assert error.code == "provider_not_configured"
    assert error.message.endswith("Set the `ANTHROPIC_API_KEY` environment variable where the worker runs.")


async def test_add_provider_adds_one(direct):
    model = ScriptedModel()
    model.script("echo", call("nothing"), lambda prompt: f"{prompt.instructions} {prompt.input} {prompt.results[0]}")
    direct.app.add_provider("mine", model)
    await direct.app.agents.save(AgentDefinition(name="a", model="mine:echo", instructions="Say:"))
    assert (await direct.run("a", "hello")).output == "Say: hello There is no tool named 'nothing'."


async def test_a_retry_is_an_event_and_temporal_waits_for_its_pause(world):
    await world.agent("a", fail(429, retry_after=3600))
    handle = await world.start("a")
    [event] = await eventually(lambda: world.events(handle, "model.retrying"))
    assert (event.attempt, event.retry_after, "429" in event.error) == (1, "1h", True)

    async def retry_interval():
        [activity] = (await (await world.workflow(handle)).describe()).raw_description.pending_activities
        if activity.attempt == 2:
            return activity.next_attempt_schedule_time.ToDatetime() - activity.last_attempt_complete_time.ToDatetime()
        return None

    assert (await eventually(retry_interval)).total_seconds() == pytest.approx(3600, abs=60)
