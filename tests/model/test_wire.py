"""What each provider is sent after a tool call. A reasoning model needs its own reasoning back, unchanged."""

import json

import pytest

from retinue import AgentDefinition, ModelBinding, ToolError
from tests.support.protocols.streams import as_stream
from tests.support.provider import raw


@pytest.fixture(params=["whole", "streamed"])
def exchange(direct, monkeypatch, request):
    """Runs an agent against two canned responses, and returns the body of the second request."""
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
    stream = request.param == "streamed"

    def tide(port: str):
        direct.clear_caches()  # The next turn then reads the first response back from the database.
        if port != "Oslo":
            raise ToolError("No such port.")
        return "High."

    async def exchange(model, *canned):
        steps = [
            raw([as_stream(one)]) if stream else raw([json.dumps(one).encode()], "application/json") for one in canned
        ]
        direct.provider.script(ModelBinding.model_validate(model).model, *steps)
        direct.tool("tide", tide)
        await direct.app.agents.save(AgentDefinition(name="a", model=model, instructions="Be brief.", tools=["tide"]))
        run = await direct.run("a", "Tides?", stream=stream)
        assert run.output == "Done.", run.error
        return direct.provider.requests[1].body

    return exchange


async def test_openai_responses_gets_its_reasoning_item_before_each_call_and_an_output_for_each(exchange):
    def response(*output):
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": "gpt-5",
            "status": "completed",
            "output": output,
            "usage": usage,
        }

    reasoning = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [{"type": "summary_text", "text": "Look."}],
        "encrypted_content": "sealed",
    }
    calls = [
        {
            "type": "function_call",
            "id": f"fc_{port}",
            "call_id": f"call_{port}",
            "name": "tide",
            "arguments": f'{{"port":"{port}"}}',
        }
        for port in ("Oslo", "Bern")
    ]
    answer = {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "Done.", "annotations": []}],
    }

    sent = await exchange("openai:gpt-5", response(reasoning, *calls), response(answer))

    question, *echoed, high, failed = sent["input"]
    assert (sent["instructions"], question["content"], "reasoning.encrypted_content" in sent["include"]) == (
        "Be brief.",
        "Tides?",
        True,
    )
    assert [{key: item[key] for key in given} for item, given in zip(echoed, [reasoning, *calls], strict=True)] == [
        reasoning,
        *calls,
    ]
    assert high == {"type": "function_call_output", "call_id": "call_Oslo", "output": "High."}
    assert (failed["call_id"], "No such port." in failed["output"]) == ("call_Bern", True)


async def test_openai_chat_gets_a_tool_message_for_each_call_right_after_the_calls(exchange):
    def response(message, finish_reason):
        choices = [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}]
        return {"id": "c", "object": "chat.completion", "created": 1, "model": "gpt-5", "choices": choices}

    calls = [
        {"id": f"call_{port}", "type": "function", "function": {"name": "tide", "arguments": f'{{"port":"{port}"}}'}}
        for port in ("Oslo", "Bern")
    ]

    sent = await exchange(
        "openai-chat:gpt-5", response({"tool_calls": calls}, "tool_calls"), response({"content": "Done."}, "stop")
    )

    instructions, question, assistant, high, failed = sent["messages"]
    assert (instructions["content"], question["content"], assistant["tool_calls"]) == ("Be brief.", "Tides?", calls)
    assert high == {"role": "tool", "tool_call_id": "call_Oslo", "content": "High."}
    assert (failed["tool_call_id"], "No such port." in failed["content"]) == ("call_Bern", True)


async def test_anthropic_gets_its_thinking_blocks_unchanged_and_all_results_in_one_message(exchange):
    def response(content, stop_reason):
        usage = {"input_tokens": 1, "output_tokens": 1}
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "claude-sonnet-4-5",
            "content": content,
            "stop_reason": stop_reason,
            "usage": usage,
        }

    blocks = [
        {"type": "thinking", "thinking": "Look.", "signature": "signed"},
        {"type": "redacted_thinking", "data": "sealed"},
        *(
            {"type": "tool_use", "id": f"toolu_{port}", "name": "tide", "input": {"port": port}}
            for port in ("Oslo", "Bern")
        ),
    ]
    model = {"provider": "anthropic", "model": "claude-sonnet-4-5", "settings": {"thinking": "low", "max_tokens": 4000}}

    sent = await exchange(
        model, response(blocks, "tool_use"), response([{"type": "text", "text": "Done."}], "end_turn")
    )

    _, assistant, results = sent["messages"]
    assert (assistant, sent["thinking"]["type"]) == ({"role": "assistant", "content": blocks}, "enabled")
    assert (
        results["role"],
        [(block["type"], block["tool_use_id"], block["is_error"]) for block in results["content"]],
    ) == ("user", [("tool_result", "toolu_Oslo", False), ("tool_result", "toolu_Bern", True)])
