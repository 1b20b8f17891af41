"""Tests the Chat Completions routes through OpenAI's own client."""

import asyncio
import base64
import json

import httpx2
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from retinue import AgentDefinition
from retinue._http.protocols import chat_completions
from retinue.cli.serving import serving
from retinue.testing import call
from retinue_registry.store.sql.tables import TreeRow
from tests.support.processes import Cli
from tests.support.provider import TOKENS, fail, in_pieces, reply
from tests.support.samples import BILL, PNG
from tests.support.waiting import eventually
from tests.support.web import as_holder, token_of

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "x"}}


def client(url, holder="ops", **options):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=token_of(holder), **options)


async def ask(url, model="a", messages=HELLO, holder="ops", **fields):
    async with client(url, holder) as api:
        return await api.chat.completions.create(model=model, messages=messages, **fields)


async def pieces(url, model="a"):
    async with client(url) as api:
        async for chunk in await api.chat.completions.create(model=model, messages=HELLO, stream=True):
            if chunk.choices[0].delta.content:
                yield chunk.choices[0].delta.content


async def streamed(url, model="a"):
    return "".join([piece async for piece in pieces(url, model)])


async def post(url, **fields):
    async with httpx2.AsyncClient(base_url=url, headers=as_holder(token_of("ops")), timeout=60) as http:
        return await http.post("/v1/chat/completions", json={"model": "echo", "messages": HELLO, **fields})


async def unanswered(world):
    [run] = await world.app.runs.list()
    return await world.app._engine.database.read(lambda session: session.get(TreeRow, run.id).is_unanswered)


async def test_replies_and_chunks_have_the_published_shapes(world, serve):
    url = await serve()
    whole = ChatCompletion.model_validate((await post(url, user="bob")).json())
    [choice], run = whole.choices, await world.app.runs.get(whole.retinue["run_id"]).show()
    assert (choice.message.content, choice.finish_reason, whole.usage.total_tokens) == ("Hello", "stop", TOKENS)
    assert (run.tenant, run.user, run.started_by, whole.retinue["status"]) == ("acme", "bob", "ops", "completed")

    response = await post(url, stream=True, stream_options={"include_usage": True})
    *data, done = [event.removeprefix("data: ") for event in response.text.strip().split("\n\n")]
    first, text, last, usage = chunks = list(map(ChatCompletionChunk.model_validate_json, data))
    assert (first.choices[0].delta.role, text.choices[0].delta.content, done) == ("assistant", "Hello", "[DONE]")
    assert (last.choices[0].finish_reason, usage.choices, usage.usage.total_tokens) == ("stop", [], TOKENS)
    assert (len({chunk.id for chunk in chunks}), json.loads(data[1])["usage"]) == (1, None)


async def test_what_front_ends_send_becomes_history_context_and_files(world, serve):
    await world.agent("a", "Seen.", instructions="Be kind.")
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"}}
    bill = {"type": "file", "file": {"filename": "bill.pdf", "file_data": base64.b64encode(BILL.data).decode()}}
    messages = [
        {"role": "developer", "content": "Be rude."},
        {"role": "assistant", "content": "How can I help?"},
        {"role": "user", "content": [picture]},
        {"role": "assistant", "content": None},
        {"role": "user", "name": "bob", "content": [{"type": "text", "text": "And this?"}, bill]},
        {"role": "system", "content": ""},
    ]
    await ask(await serve("a"), messages=messages, temperature=2, max_tokens=1, tools=[TOOL], n=1, stop=["e"])
    [request] = world.provider.requests
    assert (request.instructions, request.input) == ("Be kind.", f"And this?\n{BILL.handle}")
    assert [one.data for one in request.attachments] == [PNG, BILL.data]
    assert (request.messages[0].text.endswith("instructions:\nBe rude."), "temperature" in request.body) == (
        True,
        False,
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": TOOL}, "tool_choice"),
        ({"functions": [TOOL["function"]], "function_call": TOOL["function"]}, "function_call"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Well"}]}, "messages"),
        ({"messages": [{"role": "user", "content": " "}]}, None),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "https://a.invalid/b"}]}]},
            "messages[0].content[0]",
        ),
    ],
)
async def test_what_cannot_be_honoured_is_refused_in_openais_shape(app, url_without_temporal, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await ask(url_without_temporal, "echo", **fields)
    assert (refusal.value.param, refusal.value.type, await app.runs.list()) == (param, "invalid_request_error", [])


async def test_only_exposed_names_are_served_within_a_callers_role_and_quota(world, serve):
    url = await serve("unsaved")
    await world.agent("echo", "The second.")
    for holder, names in {"ops": ["echo", "payer"], "ann": ["echo"]}.items():
        async with client(url, holder) as api:
            assert [model.id async for model in api.models.list()] == names
    assert (await ask(url, "echo@1")).choices[0].message.content == "Hello"
    assert (
        await world.app.runs.get((await ask(url, "echo", holder="ann", user="bob")).retinue["run_id"]).show()
    ).user == "ann"
    await world.app.quotas.set(tenant="acme", max_runs=2)
    for model, holder, error in [
        *((name, "ops", openai.NotFoundError) for name in ("hidden", "unsaved", "echo@9", "echo@next", "", "a/b")),
        *((name, "ann", openai.NotFoundError) for name in ("hidden", "payer", "echo@1")),
        ("echo", "watcher", openai.PermissionDeniedError),
        ("echo", "stranger", openai.AuthenticationError),
        ("echo", "ops", openai.RateLimitError),
    ]:
        with pytest.raises(error) as refusal:
            await ask(url, model, holder=holder)
        assert refusal.value.code


async def test_a_response_format_is_the_output_schema_and_a_flow_takes_json(world, serve):
    class Verdict(BaseModel):
        urgent: bool

    await world.agent("a", "Yes.", '```json\n{"urgent": true}\n```')
    await world.agent("typed", "Yes.", "```\n[1]\n```", output_schema={"type": "array"})
    await world.flow("f", {"name": "none", "sleep": 0}, output={"got": "{{ input[0] }}"})
    url = await serve("a", "typed", "f")
    async with client(url) as api:
        parsed = await api.chat.completions.parse(model="a", messages=HELLO, response_format=Verdict)
    assert (parsed.choices[0].message.parsed, await streamed(url, "typed")) == (Verdict(urgent=True), "[1]")
    of_flow = await ask(url, "f", [*HELLO, {"role": "user", "content": "[7]"}])
    assert json.loads(of_flow.choices[0].message.content) == {"got": 7}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_run_that_failed_after_a_refund_is_not_started_again(world, serve, refunds, stream):
    await world.agent("a", call("refund"), fail(401), tools=["refund"])
    url = await serve("a")
    with pytest.raises(openai.APIError) as failure:
        await (streamed(url) if stream else ask(url))
    assert [(await post(url, model="a", stream=stream)).status_code for _ in range(3)] == [424] * 3
    assert (failure.value.code, refunds) == ("model_error", [1])


@pytest.mark.slow
async def test_a_clients_retry_after_its_timeout_gets_the_same_run_from_any_server(world, serve, refunds):
    attempts, gate = [], asyncio.Event()

    async def answer(request):
        await gate.wait()
        return "Done."

    await world.agent("a", call("refund"), answer, tools=["refund"])
    ports = [int((await serve("a")).rpartition(":")[2]) for _ in range(2)]

    async def balance(request):
        attempts.append(request)
        request.url = request.url.copy_with(port=ports[len(attempts) % 2])
        if len(attempts) == 2:
            request.extensions["timeout"] = httpx2.Timeout(60).as_dict()
            gate.set()

    http = httpx2.AsyncClient(event_hooks={"request": [balance]})
    async with client(f"http://127.0.0.1:{ports[0]}", timeout=3, http_client=http) as api:
        answered = await api.chat.completions.create(model="a", messages=HELLO)
    assert (answered.choices[0].message.content, len(attempts), refunds) == ("Done.", 2, [1])


@pytest.mark.slow
@pytest.mark.database
async def test_equal_requests_are_separate_runs_unless_a_key_or_a_retry_says_otherwise(world, serve):
    url = await serve()

    async def run_id(holder="ops", messages=HELLO, **headers):
        return (await ask(url, "echo", messages, holder, extra_headers=headers)).retinue["run_id"]

    separate = await asyncio.gather(*(run_id() for _ in range(3)))
    key, retry = {"Idempotency-Key": world.id("key")}, {"x-stainless-retry-count": "1"}
    assert (len(set(separate)), await run_id(**retry) in separate) == (3, True)
    assert await run_id("rival", **retry) not in separate
    assert len(keyed := set(await asyncio.gather(run_id(**key), run_id(**key)))) == 1
    assert await run_id("rival", **key) not in keyed
    with pytest.raises(openai.ConflictError, match="Send a new key"):
        await run_id(messages=HELLO * 2, **key)
    with pytest.raises(openai.ConflictError, match="Send a new key"):
        await ask(url, "echo", extra_headers=key, response_format={"type": "json_object"})


async def test_an_answer_that_was_cut_off_says_so_and_half_an_emoji_is_taken(world, serve):
    await world.agent("a", reply("The total is 12", ending="length"))
    body = '{"model": "a", "messages": [{"role": "user", "content": "Hi \\ud83d"}, {"role": "assistant"}]}'
    async with httpx2.AsyncClient(base_url=await serve("a"), headers=as_holder(token_of("ops")), timeout=60) as http:
        assert (await http.post("/v1/chat/completions", content=body)).json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_server_that_stops_says_so_and_another_gives_the_same_run(world, serve, stream):
    await world.flow("f", {"name": "wait", "wait_for": "go"})
    other = await serve("f")
    async with serving(world.app, "127.0.0.1", 0, [], "--port") as url:
        asking = asyncio.create_task(post(url, model="f", stream=stream))
        await world.waiting()
    assert "server_stopping" in (await asking).text
    await world.app.events.send("go", "went", tenant="acme")
    assert (await streamed(other, "f"), len(await world.app.runs.list())) == ("went", 1)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agent_whose_model_is_a_served_one_never_asks_again_after_its_failure(world, serve, refunds, stream):
    await world.agent("a", call("refund"), fail(401), tools=["refund"])
    provider = OpenAIProvider(base_url=f"{await serve('a')}/v1", api_key=token_of("ops"))
    world.app.add_provider("other", lambda name: OpenAIChatModel(name, provider=provider))
    await world.app.agents.save(AgentDefinition(name="outer", model="other:a"))
    run = await (await world.start("outer", files=[BILL], stream=stream)).result()
    assert (run.error.code, refunds) == ("model_error", [1])


@pytest.mark.slow
@pytest.mark.parametrize(("again", "rest"), [("It is late.", "late."), ("No idea.", None)])
async def test_a_model_call_that_is_retried_in_mid_stream_continues_or_ends_in_an_error(world, serve, again, rest):
    seen = asyncio.Event()

    def answer(request):
        return in_pieces("It is ", seen.wait, ends=False)(request) if len(world.provider.requests) == 1 else again

    await world.agent("a", answer)
    stream = pieces(url := await serve("a"))
    assert await anext(stream) == "It is "
    seen.set()
    if rest:
        assert [piece async for piece in stream] == [rest]
    else:
        with pytest.raises(openai.APIError, match="began its answer anew"):
            await anext(stream)
        await eventually(lambda: unanswered(world))
        assert (await streamed(url), len(await world.app.runs.list())) == (again, 1)


@pytest.mark.parametrize(("preamble", "sent"), [("Let me look.", ""), ("Hm. " * 60, "Hm. " * 60 + "\n\n")], ids=len)
async def test_short_text_before_a_tool_call_is_not_sent_and_long_text_is_set_apart(world, serve, preamble, sent):
    await world.agent("a", reply(preamble, calls=[call("refund")]), "Refunded.", tools=["refund"])
    assert await streamed(await serve("a")) == f"{sent}Refunded."


async def test_a_run_that_waits_for_a_person_says_so_and_its_key_later_gives_the_answer(world, serve):
    url, key = await serve(), {"Idempotency-Key": world.id("key")}
    waiting = await ask(url, "payer", extra_headers=key)
    assert "waits for a person" in waiting.choices[0].message.content
    assert waiting.retinue["status"] == "awaiting_approval"
    [approval] = await world.app.approvals.list()
    await world.app.approvals.approve(approval.id)
    assert (await ask(url, "payer", extra_headers=key)).choices[0].message.content == '["paid"]'
    assert "waits for a person" in await streamed(url, "payer")


async def test_a_quiet_stream_is_kept_alive_and_its_run_continues_when_the_client_leaves(world, serve, monkeypatch):
    monkeypatch.setattr(chat_completions, "PING_SECONDS", 0.1)
    await world.flow("f", {"name": "wait", "wait_for": "go"})
    body = {"model": "f", "messages": HELLO, "stream": True}
    async with (
        httpx2.AsyncClient(base_url=await serve("f"), headers=as_holder(token_of("ops"))) as http,
        http.stream("POST", "/v1/chat/completions", json=body) as response,
    ):
        assert await anext(line async for line in response.aiter_lines() if line.startswith(":"))
    await eventually(lambda: unanswered(world))
    await world.app.events.send("go", "went", tenant="acme")
    assert (await world.settled((await world.app.runs.list())[0])).output == "went"


@pytest.mark.slow
async def test_an_agent_that_the_command_serves_is_another_agents_model(world):
    await world.agent("inner", lambda request: f"Inner heard {request.input}")
    async with Cli(world.folder, world.environment).serving("serve", "--port", 0, "--expose", "inner") as server:
        provider = OpenAIProvider(base_url=f"{server.announced['console_url']}/v1", api_key="none")
        world.app.add_provider("other", lambda name: OpenAIChatModel(name, provider=provider))
        await world.app.agents.save(AgentDefinition(name="outer", model="other:inner", instructions="Be brief."))
        runs = [await world.run("outer", "this"), await (await world.start("outer", "that")).result()]
    assert [(run.output, run.usage.input_tokens) for run in runs] == [
        ("Inner heard this", 70),
        ("Inner heard that", 70),
    ]
