"""Converts a provider's complete response into the server-sent events that would stream it."""

import json


def as_stream(response):
    events = {"response": _responses, "chat.completion": _chat, None: _anthropic}[response.get("object")](response)
    named = (("event: " + event["type"] + "\n" if "type" in event else "", json.dumps(event)) for event in events)
    return "".join(f"{name}data: {data}\n\n" for name, data in named).encode()


def _chat(response):
    [choice] = response["choices"]
    calls = [{"index": index, **call} for index, call in enumerate(choice["message"].get("tool_calls", []))]
    chunk = response | {"object": "chat.completion.chunk"}
    yield chunk | {"choices": [{"index": 0, "delta": choice["message"] | {"tool_calls": calls or None}}], "usage": None}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}


def _responses(response):
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        at = {"item_id": item["id"], "output_index": index}
        empty = {"summary": [], "encrypted_content": None, "arguments": "", "content": []}
        yield {"type": "response.output_item.added", "item": {key: empty.get(key, item[key]) for key in item}, **at}
        for part in item.get("summary", []):
            yield {
                "type": "response.reasoning_summary_part.added",
                "summary_index": 0,
                "part": part | {"text": ""},
                **at,
            }
            yield {"type": "response.reasoning_summary_text.delta", "summary_index": 0, "delta": part["text"], **at}
        for part in item.get("content", []):
            if part["type"] == "refusal":
                yield {"type": "response.refusal.delta", "content_index": 0, "delta": part["refusal"], **at}
                yield {"type": "response.refusal.done", "content_index": 0, "refusal": part["refusal"], **at}
                continue
            yield {
                "type": "response.output_text.delta",
                "content_index": 0,
                "delta": part["text"],
                "logprobs": [],
                **at,
            }
        if "arguments" in item:
            yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **at}
        yield {"type": "response.output_item.done", "item": item, **at}
    yield {"type": f"response.{response['status']}", "response": response}


def _anthropic(response):
    yield {"type": "message_start", "message": response | {"content": [], "stop_reason": None}}
    for index, block in enumerate(response["content"]):
        empty = {"thinking": "", "signature": "", "text": "", "input": {}}
        yield {
            "type": "content_block_start",
            "index": index,
            "content_block": {key: empty.get(key, block[key]) for key in block},
        }
        for key in (key for key in empty if key in block):
            as_json = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
            delta = as_json if key == "input" else {"type": f"{key}_delta", key: block[key]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": response["stop_reason"]}, "usage": response["usage"]}
    yield {"type": "message_stop"}
