"""A reply that is too slow, endless or too large fails its own run, and does not affect other runs."""

import asyncio
import gzip
import json
from itertools import chain, repeat

import pytest
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from retinue import AgentDefinition
from retinue.testing import ScriptedModel, call
from retinue_activities.requests import reply_limits
from retinue_activities.runtime import message_limits
from retinue_activities.runtime.message_limits import MESSAGE_TOO_LARGE
from retinue_registry.common import limits
from retinue_registry.common.limits import KIB, MIB, REPLY_BYTES
from tests.support.protocols import chat
from tests.support.provider import TOKENS, raw

JSON = "application/json"
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def small_limits(monkeypatch):
    """Lowers the limits, so that a test can exceed them with little data."""
    monkeypatch.setattr(limits, "CALLS_PER_TURN", 5)
    monkeypatch.setattr(reply_limits, "_MAX_CALLS_READ", 20)
    monkeypatch.setattr(reply_limits, "_MAX_VALUES", 1000)
    monkeypatch.setattr(limits, "REPLY_BYTES", 128 * KIB)
    monkeypatch.setattr(message_limits, "MESSAGE_BYTES", 256 * KIB)
    monkeypatch.setattr(message_limits, "STREAM_BYTES", 2 * MIB)


async def failure(runner, **options):
    """Run the agent `a` next to a healthy run, check that its model is not asked again, and return its error."""
    await runner.agent("healthy", "fine")
    run, healthy = await asyncio.gather(runner.run("a", **options), runner.run("healthy"))
    assert (run.status, healthy.output) == ("failed", "fine")
    assert len(runner.provider.requests_to("a")) <= 1
    return run.error


@pytest.mark.parametrize(
    ("step", "reason", "cause"),
    [
        (raw(repeat(b" " * MIB), JSON), "too_large", "16 MiB"),
        ([call("nothing")] * 2500, "too_many_calls", "over 2,000 calls"),
    ],
    ids=["bytes", "calls"],
)
async def test_a_reply_over_a_default_limit_fails_only_its_own_run(world, step, reason, cause):
    await world.agent("a", step)
    error = await failure(world)
    assert (error.reason, cause in error.message) == (reason, True)


@whole_and_streamed
async def test_the_timeout_ends_a_reply_that_trickles(make_direct, stream):
    direct = make_direct(model_attempts=1)
    direct.provider.script("a", raw(repeat(b": keep-alive\n\n" if stream else b" "), pause=0.02))
    model = {"provider": "openai-chat", "model": "a", "settings": {"timeout": "200ms"}}
    await direct.app.agents.save(AgentDefinition(name="a", model=model))
    error = await failure(direct, stream=stream)
    assert (error.reason, "timeout of 200ms" in error.message) == ("unavailable", True)


@whole_and_streamed
async def test_a_body_or_a_line_that_never_ends_is_too_large(direct, small_limits, protocol, stream):
    await direct.agent("a", raw(chain([b'data: "'], repeat(b"x" * 64 * KIB))), protocol=protocol)
    error = await failure(direct, stream=stream)
    assert (error.reason, MESSAGE_TOO_LARGE in error.message) == ("too_large", True)


ENDLESS = {
    "deltas": (lambda: raw(repeat(chat.piece("a", "x" * 64 * KIB))), True, "128 KiB"),
    "events for a whole reply": (lambda: raw(repeat(b": " + b"x" * KIB * 60 + b"\n\n")), False, MESSAGE_TOO_LARGE),
    "events with no content": (lambda: raw(repeat(b": " + b"x" * KIB * 60 + b"\r\n\r\n")), True, "a stream was"),
    "compressed": (
        lambda: raw(repeat(gzip.compress(b" " * MIB)), JSON, content_encoding="gzip"),
        False,
        MESSAGE_TOO_LARGE,
    ),
    "values": (lambda: raw([json.dumps({"choices": [{}] * 5000}).encode()], JSON), False, "JSON values"),
}


@pytest.mark.parametrize("case", ENDLESS)
async def test_a_reply_that_grows_in_any_other_way_is_too_large(direct, small_limits, case):
    step, stream, cause = ENDLESS[case]
    await direct.agent("a", step())
    error = await failure(direct, stream=stream)
    assert (error.reason, cause in error.message) == ("too_large", True)


@pytest.mark.slow
@whole_and_streamed
async def test_text_up_to_the_limit_is_an_answer_and_arguments_count_too(direct, stream):
    text = ('"arguments",' * REPLY_BYTES)[:REPLY_BYTES]
    await direct.agent("full", text)
    assert (await direct.run("full", stream=stream)).output == text
    await direct.agent("a", [call("nothing", text="x" * 4 * MIB)] * 2)
    assert (await failure(direct, stream=stream)).reason == "too_large"


@whole_and_streamed
async def test_a_flood_of_calls_is_dropped_unread(direct, small_limits, protocol, stream):
    await direct.agent("a", [call("nothing")] * 25, protocol=protocol)
    error = await failure(direct, stream=stream)
    assert (error.reason, "over 20 calls" in error.message) == ("too_many_calls", True)


@whole_and_streamed
async def test_one_call_too_many_is_charged(direct, small_limits, protocol, stream):
    await direct.agent("a", [call("nothing")] * 6, protocol=protocol)
    run = await direct.run("a", stream=stream)
    assert (run.error.reason, run.usage.input_tokens + run.usage.output_tokens) == ("too_many_calls", TOKENS)


async def test_the_limits_hold_for_added_providers(direct, small_limits):
    provider = OpenAIProvider(base_url=direct.provider.url, api_key="none")
    direct.app.add_provider("wrapped", lambda name: FallbackModel(OpenAIChatModel(name, provider=provider)))
    direct.app.add_provider("no-http", scripted := ScriptedModel())
    direct.provider.script("a", raw(repeat(b" " * MIB), JSON))
    scripted.script("a", "x" * (limits.REPLY_BYTES + 1))
    for name in ("wrapped", "no-http"):
        await direct.app.agents.save(AgentDefinition(name=name, model=f"{name}:a"))
        assert (await direct.run(name)).error.reason == "too_large"
