"""Anthropic's Messages API."""

import json
from contextlib import suppress

from retinue.testing import Call
from tests.support.protocols.attachments import attachment, check_closed
from tests.support.protocols.conversation import INPUT_TOKENS, OUTPUT_TOKENS, Conversation, Message, check, require

MOST_BYTES = 32_000_000
OVERFLOW = {"type": "invalid_request_error", "message": "prompt is too long: 200001 tokens > 200000 maximum"}

# Anthropic has no stop reason for a request that fails halfway. The closest reason is `pause_turn`.
_STOP_REASONS = {"length": "max_tokens", "error": "pause_turn", "filter": "refusal", "refusal": "refusal"}


def read(body):
    messages = []
    for message in body["messages"]:
        blocks = _blocks(message["content"])
        require(blocks, "All messages must have non-empty content")
        require(blocks[-1]["type"] != "thinking", "The final block of a message cannot be thinking")
        texts = [_text([block]) for block in blocks if block["type"] == "text"]
        if message["role"] == "assistant":
            uses = [block for block in blocks if block["type"] == "tool_use"]
            require(all(isinstance(use["input"], dict) for use in uses), "A call's input must be an object")
            require(all(block.get("signature") for block in blocks if block["type"] == "thinking"), "Unsigned thinking")
            calls = [Call(use["name"], use["input"], use["id"]) for use in uses]
            messages.append(Message("assistant", "".join(texts) or None, calls))
            continue
        for block in blocks:
            if block["type"] == "tool_result":
                text = _text(_blocks(block["content"]))
                require(text or not block.get("is_error"), "A result cannot be empty if is_error is true")
                messages.append(Message("tool", text, answers=block["tool_use_id"]))
            elif block is not blocks[0] and messages[-1].files:
                messages[-1] = Message.of_user([*messages[-1].files, _part(block)])
            else:
                messages.append(Message.of_user([_part(block)]))
    tools = [(tool["name"], tool.get("description")) for tool in body.get("tools", [])]
    check_closed(schema := body.get("output_config", {}).get("format", {}).get("schema"), all_required=False)
    conversation = Conversation(_text(_blocks(body.get("system"))), messages, tools, schema)
    check(conversation, id_pattern=r"[A-Za-z0-9_-]+")
    return conversation


def _part(block):
    if block["type"] == "text":
        return _text([block])
    kind, most_bytes = ("image", 5 * 2**20) if block["type"] == "image" else ("application", MOST_BYTES)
    return attachment(kind, block["source"]["media_type"], block["source"]["data"], most_bytes)


def _blocks(content):
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []


def _text(blocks):
    require(all(block["text"].strip() for block in blocks), "Text blocks must contain non-whitespace text")
    return "".join(block["text"] for block in blocks)


def write(model, reply):
    content = [{"type": "thinking", "thinking": reply.reasoning, "signature": "signed"}] if reply.reasoning else []
    if reply.text is not None:
        content.append({"type": "text", "text": reply.text})
    content += [{"type": "tool_use", "id": one.id, "name": one.tool, "input": _input(one.args)} for one in reply.calls]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": _STOP_REASONS.get(reply.ending, "tool_use" if reply.calls else "end_turn"),
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }


def _input(args):
    """Parse a call's arguments as Anthropic does, which gives an empty object if the arguments were cut off."""
    with suppress(ValueError):
        if isinstance(value := json.loads(args), dict):
            return value
    return {}


def error(fields):
    return {"type": "error", "error": fields}
