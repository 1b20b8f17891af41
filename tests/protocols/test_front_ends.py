"""What chat front ends and gateways do around a request: side tasks, retries, and asking again."""

import asyncio
import base64

import httpx2
import openai
import pytest

from retinue._http.protocols import mcp_tools
from retinue._http.protocols.side_tasks import is_side_task
from retinue.testing import call
from retinue_activities.tools.tool import DEFAULT_TIMEOUT
from tests.protocols.test_chat_completions import HELLO, ask, client, post
from tests.support.processes import Cli
from tests.support.provider import fail, reply
from tests.support.web import as_holder, token_of

JSON = {"response_format": {"type": "json_object"}}
TITLE = "### Task:\nGenerate a concise title summarizing the chat history.\n<chat_history>\nUSER: Refund me."


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (TITLE, True),
        ("### Task:\nGenerate 1-3 broad tags categorizing the main themes", True),
        ("### Task:\nName this chat in Danish.\n### Chat History:\nUSER: Refund me.", True),
        ("Provide a concise, 5-word-or-less title for the conversation, using title case", True),
        ("You are a professional conversation summarizer. Generate a concise title that", True),
        ("### Task:\nRespond to the user query using the provided context\n### Chat History:", False),
        ("### Task:\nAnalyze the chat history and refund order 7.", False),
        ("### Task:\nGenerate an invoice for order 7.", False),
        (f"What does this prompt do? {TITLE}", False),
    ],
)
def test_a_front_ends_own_prompts_are_told_from_a_users(prompt, expected):
    assert is_side_task(prompt) is expected


async def test_a_request_for_a_title_gets_no_tools_and_runs_no_flow(world, serve, refunds):
    await world.agent("a", call("refund"), "Refunds", tools=["refund"], callable_agents=["echo"])
    await world.flow("f", {"name": "pay", "tool": "refund"})
    url, title = await serve("a", "f"), [{"role": "user", "content": TITLE}]
    assert (await ask(url, "a", title)).choices[0].message.content == "Refunds"
    with pytest.raises(openai.BadRequestError, match="another model"):
        await ask(url, "f", title)
    assert (refunds, world.provider.requests[0].body.get("tools")) == ([], None)
    await ask(url)
    assert refunds == [1]


@pytest.mark.database
async def test_waiting_for_an_approval_is_no_json_answer_and_asking_again_gets_the_same_run(world, serve):
    await world.agent("a", call("pay"), '{"paid": true}', tools=["pay"])
    url = await serve("a")
    for _ in range(2):
        with pytest.raises(openai.APIStatusError) as waiting:
            await ask(url, **JSON)
        assert (waiting.value.status_code, waiting.value.code) == (424, "awaiting_approval")
    async with client(url) as api:
        with pytest.raises(openai.APIError, match="waits for a person"):
            _ = [one async for one in await api.chat.completions.create(model="a", messages=HELLO, stream=True, **JSON)]
    [approval] = await world.app.approvals.list()
    await world.app.approvals.approve(approval.id)
    assert (await ask(url, **JSON)).choices[0].message.content.replace(" ", "") == '{"paid":true}'
    assert len(await world.app.runs.list()) == 1


@pytest.mark.slow
@pytest.mark.database
async def test_only_a_failure_after_a_write_is_given_again_and_no_old_result_is(world, serve, refunds, clock):
    await world.agent("a", call("refund"), fail(401), tools=["refund"])
    await world.agent("down", fail(401))
    url = await serve("a", "down")

    async def run_id(model):
        return (await post(url, model=model)).json()["retinue"]["run_id"]

    assert await run_id("down") != await run_id("down")
    failed, answered = await run_id("a"), await run_id("echo")
    clock.advance(minutes=2)
    assert await run_id("a") == failed
    assert (await ask(url, "echo", extra_headers={"x-stainless-retry-count": "1"})).retinue["run_id"] != answered
    clock.advance(minutes=4)
    assert (await run_id("a") != failed, refunds) == (True, [1, 1])


async def test_a_stream_that_max_tokens_cut_short_has_its_text_and_says_so(world, serve):
    await world.agent("a", reply("The total is 12", ending="length"))
    async with client(await serve("a")) as api:
        chunks = await api.chat.completions.create(model="a", messages=HELLO, stream=True)
        choices = [chunk.choices[0] async for chunk in chunks]
        whole = (await api.chat.completions.create(model="a", messages=HELLO, **JSON)).choices[0]
    assert "".join(one.delta.content or "" for one in choices) == whole.message.content == "The total is 12"
    assert choices[-1].finish_reason == whole.finish_reason == "length"


@pytest.mark.slow
async def test_an_equal_request_is_new_while_the_first_server_lives_and_a_retry_once_it_is_killed(world):
    await world.flow("f", {"name": "wait", "wait_for": "go"})
    command, body = ("serve", "--port", 0, "--expose", "f"), {"model": "f", "messages": HELLO, "stream": True}
    cli = Cli(world.folder, world.environment)
    async with cli.serving(*command) as first, cli.serving(*command) as second, httpx2.AsyncClient(timeout=60) as http:

        async def open_stream(server):
            request = http.build_request("POST", f"{server.announced['console_url']}/v1/chat/completions", json=body)
            lines = (await http.send(request, stream=True)).aiter_lines()
            return (await anext(lines)).split('"id": "')[1].partition('"')[0], lines

        (original, _lines), (separate, _other_lines) = await open_stream(first), await open_stream(second)
        first.kill()
        await asyncio.wait_for(first.wait(), 10)
        assert (await open_stream(second))[0] == original != separate
    assert len(await world.app.runs.list()) == 2


def test_an_mcp_call_returns_before_retinues_own_client_gives_up():
    assert DEFAULT_TIMEOUT - 5 > mcp_tools.WAIT_SECONDS


async def test_an_answer_says_why_a_file_was_left_out(world, serve):
    await world.agent("a", "I see nothing.")
    damaged = base64.b64encode(b"\xff\xd8\xff\xe0\x00\x10JFIF\x00" + bytes(50)).decode()
    content = [{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{damaged}"}}]
    answer = await post(await serve("a"), model="a", messages=[{"role": "user", "content": content}])
    assert list(answer.json()["retinue"]["files_refused"].values()) == ["damaged"]


async def test_a_flows_input_keeps_its_digits_over_both_protocols(world, serve):
    await world.flow("f", {"name": "pause", "sleep": 0}, output="Paid {{ input.sum }}")
    url, given = await serve("f"), '{"sum": 12345678901234567.89}'
    chat = await post(url, model="f", messages=[{"role": "user", "content": given}])
    params = f'{{"name": "f", "arguments": {{"input": {given}}}}}'
    body = f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}'
    types = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(headers=as_holder(token_of("ops")) | types, timeout=60) as http:
        tool = await http.post(f"{url}/mcp", content=body)
    assert ["Paid 12345678901234567.89" in answer.text for answer in (chat, tool)] == [True, True]
