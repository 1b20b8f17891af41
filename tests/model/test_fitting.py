"""Whatever a model replies, its provider accepts the next request. The `provider` fixture checks every request."""

import asyncio
import json
from itertools import cycle
from random import Random

import httpx2
import pytest

from retinue import AgentDefinition
from retinue.testing import Call, ScriptedModel, call
from tests.support.protocols.conversation import Reply
from tests.support.provider import HttpError, reply
from tests.support.scripts import heard, report

PROTOCOLS = ["openai-chat", "openai", "anthropic"]
IDS = [None, None, "call_0", "call_0", "", "functions.echo:0", "x" * 100, "é"]
NAMES = ["echo", "echo", "echo", "silent", "fails", "multi_tool_use.parallel", "2nd", "no such", "y" * 100]
ARGUMENTS = [
    '{"text": "a"}',
    "",
    " ",
    '{"text": ',
    "[1]",
    "null",
    '{"text": NaN}',
    '{"text": 1e999}',
    '{"text": "\\ud800"}',
]
TEXTS = [None, None, "", " \n", "Some text."]
ENDINGS = ["stop"] * 8 + ["length", "error", "filter", "refusal"]


def any_reply(random):
    if random.random() < 0.15:
        return HttpError(random.choice([401, 404, 500]), headers={"retry-after-ms": "1"})
    calls = [Call(*map(random.choice, (NAMES, ARGUMENTS, IDS))) for _ in range(random.choice([0, 0, 1, 1, 3]))]
    text = random.choice(TEXTS) if calls or random.random() < 0.4 else f"Answer {random.random()}."
    return Reply(text, calls, random.choice([None, "Let me see."]), random.choice(ENDINGS))


def is_answer(said):
    return isinstance(said, Reply) and said.ending == "stop" and not said.calls and (said.text or "").strip()


@pytest.mark.slow
@pytest.mark.parametrize("first", PROTOCOLS)
async def test_any_replies_leave_the_next_request_valid_and_the_runs_status_correct(make_direct, monkeypatch, first):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
    direct = make_direct(model_attempts=1)
    direct.tool("echo", lambda text="": text)
    direct.tool("silent", lambda text="": " ")
    direct.tool("fails", lambda text="": 1 / 0)

    async def converse(second):
        random, said, statuses = Random(f"{first} {second}"), [], []

        def step(request):
            said.append(any_reply(random))
            raise said[-1]

        name, tools = f"to-{second}", ["echo", "silent", "fails"]
        await direct.agent(name, step, protocol=first, fallback_models=[f"{second}:{name}"], tools=tools, max_turns=4)
        for number in range(10):
            run = await direct.run(name, f"Message {number}", conversation=name, stream=bool(number % 2))
            statuses.append(run.status)
            if is_answer(said[-1]):
                assert (run.status, run.output) == ("completed", said[-1].text), run.error
            else:
                assert run.error.code in ("model_error", "max_turns_exceeded"), (run.error, said[-1])
                assert run.error.reason not in ("invalid_request", "invalid_response"), (run.error, said[-1])
        return statuses

    statuses = await asyncio.gather(*(converse(second) for second in PROTOCOLS if second != first))
    assert {status for some in statuses for status in some} == {"completed", "failed"}


@pytest.mark.database
async def test_calls_with_malformed_names_arguments_and_ids_each_get_a_result(world):
    world.app.tool(name="echo", local=True)(lambda text="": text)
    world.app.tool(name="silent", local=True)(lambda text="": " ")
    world.app.tool(name="fails", local=True)(lambda text="": 1 / 0)
    calls = [*(Call("echo", *pair) for pair in zip(ARGUMENTS, cycle(IDS))), *(Call(name, "{}") for name in NAMES[3:])]
    await world.agent("a", calls, report, tools=["echo", "silent", "fails"])
    assert len(heard(await world.run("a"))) == len(calls)


def chat_call(id, name="t"):
    return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": name, "arguments": "{}"}}]}


def chat_pair(id, name="t"):
    return [chat_call(id, name), {"role": "tool", "tool_call_id": id, "content": "x"}]


def anthropic_pair(id):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "t", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "x"}]},
    ]


@pytest.mark.parametrize(
    ("path", "messages", "problem"),
    [
        ("chat/completions", chat_pair("x" * 41), "Invalid call id"),
        ("chat/completions", chat_pair("a", "a.b"), "Invalid name"),
        ("chat/completions", [chat_call("a"), {"role": "user", "content": "Well?"}], "no result"),
        ("messages", anthropic_pair("a.b"), "Invalid call id"),
        ("messages", anthropic_pair("a") * 2, "must be unique"),
        ("messages", [{"role": "user", "content": " "}], "non-whitespace"),
    ],
)
async def test_the_scripted_provider_rejects_what_real_providers_reject(provider, path, messages, problem):
    body = {"model": "m", "messages": [{"role": "user", "content": "go"}, *messages]}
    async with httpx2.AsyncClient(headers={"authorization": "Bearer k", "x-api-key": "k"}) as client:
        response = await client.post(f"{provider.url}/{path}", json=body)
    assert (response.status_code, problem in provider.invalid.pop()) == (400, True)


async def test_a_tool_whose_name_starts_with_a_digit_is_renamed_and_can_be_called_by_either_name(world):
    world.app.tool(name="3d_print")(lambda query: "printed")
    await world.agent("2nd-opinion", "I agree.")

    def calls(request):
        return [call(name, query="?") for name in [*request.tools, "2nd_opinion"]]

    fields = {"tools": ["3d_print"], "callable_agents": ["2nd-opinion"], "sub_agents": {"call_mode": "tool"}}
    await world.agent("a", calls, report, **fields)
    assert heard(await world.run("a")) == ["printed", "I agree.", "I agree."]


def refuse_something_bad(request):
    said = [message.text for message in request.messages if message.role == "user"]
    if request.messages[-1].text == "Something bad.":
        return call("search", query="Something bad.")
    return reply(ending="refusal")(request) if "Something bad." in json.dumps(request.body) else json.dumps(said)


async def test_a_refused_message_is_left_out_of_the_conversations_later_runs(direct, protocol):
    await direct.agent("a", refuse_something_bad, protocol=protocol)
    await direct.run("a", "Hello.", conversation="c")
    assert (await direct.run("a", "Something bad.", conversation="c")).error.reason == "refused"
    said = json.loads((await direct.run("a", "Sorry.", conversation="c")).output)
    assert said == ["Hello.", "[Left out, because the model refused it.]", "Sorry."]


async def test_a_resume_sends_a_refused_message_again_and_the_next_run_does_not(world):
    await world.agent("a", refuse_something_bad)
    await world.run("a", "Hello.", conversation="c")
    refused = await world.run("a", "Something bad.", conversation="c")
    again = await world.resume(refused)
    assert (refused.error.reason, again.error.reason) == ("refused", "refused")
    said = json.loads((await world.run("a", "Sorry.", conversation="c")).output)
    assert said == ["Hello.", "[Left out, because the model refused it.]", "Sorry."]


@pytest.mark.parametrize("digits", ["9" * 5000, "1e5000", f'"{"9" * 5000}"'], ids=["number", "exponent", "text"])
async def test_a_huge_number_in_a_call_is_refused_and_the_transcript_can_still_be_read(world, digits):
    @world.app.tool(approval=True)
    def pay(amount: int): ...

    await world.agent("a", Call("pay", f'{{"amount": {digits}}}'), report, tools=["pay"])
    handle = await world.start("a")
    assert "invalid, so it did not run" in heard(await handle.result())[0]
    assert json.dumps([message.model_dump(mode="json") for message in await handle.transcript()])


async def test_a_huge_number_from_a_tool_fails_the_step_that_cannot_use_it(world):
    world.app.tool(name="power")(lambda: 10**5000)

    @world.app.tool
    def pay(amount: int): ...

    using = {"name": "b", "tool": "pay", "args": {"amount": "{{ steps.a.output }}"}}
    await world.flow("f", {"name": "a", "tool": "power"}, using)
    run = await world.run("f")
    assert (run.steps[1].error.code, "0" * 5000 in run.model_dump_json()) == ("invalid_arguments", True)


async def test_a_reply_that_cannot_be_stored_fails_its_run(make_direct):
    direct, model = make_direct(model_attempts=1), ScriptedModel()
    model.script("huge", call("pay", amount=10**5000))
    direct.app.add_provider("scripted", model)
    await direct.app.agents.save(AgentDefinition(name="a", model="scripted:huge"))
    assert (await direct.run("a")).error.reason == "invalid_response"
