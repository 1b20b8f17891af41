"""An oversized message from an MCP server affects only the call or the tool that the message is about."""

import asyncio

import pytest

from retinue_activities.mcp import stdio_lines
from retinue_registry.common.limits import KIB, MCP_TOOLS, MESSAGE_BYTES, MIB
from retinue_registry.schemas import json_schemas
from tests.support.mcp_raw_server import REPLY, text


@pytest.mark.parametrize(
    ("transport", "args", "outcome"),
    [
        ("json", {}, "UnreadableResult"),
        ("sse", {}, "OutcomeUnknown"),
        ("stdio", {}, "UnreadableResult"),
        ("stdio", {"id_last": True}, "UnreadableResult"),
    ],
)
async def test_a_message_over_the_limit_ends_its_call_and_no_other(connect, transport, args, outcome):
    tools = connect(transport)
    process = await tools.call()
    refused, beside = await asyncio.gather(tools.outcome(size=MESSAGE_BYTES, **args), tools.call(result=text("é")))
    assert (refused[:100].partition(":")[0], "limit of 16 MiB" in refused) == (outcome, True)
    assert (beside, await tools.call()) == ("é", process)


@pytest.mark.slow
async def test_a_process_whose_line_never_ends_is_stopped_and_started_again(connect, monkeypatch):
    monkeypatch.setattr(stdio_lines, "STREAM_BYTES", MESSAGE_BYTES + 2 * MIB)
    tools = connect("stdio")
    first = await tools.call()
    [session] = tools.registry.servers["s"]._connection._sessions
    assert (await tools.outcome(endless=True)).startswith("OutcomeUnknown")
    await asyncio.wait([session.holder])
    assert await tools.call() != first


async def test_a_list_of_tools_ends_at_the_limit(connect, server, caplog):
    server.pages = [[{**REPLY, "name": f"t{page}_{n}"} for n in range(600)] for page in range(5)]
    assert (len(await connect().tools_for_model()), server.received["tools/list"]) == (MCP_TOOLS, 2)
    assert "'number 1001'. This tool and all later ones are left out" in caplog.text


async def test_a_list_of_large_pages_ends_at_the_size_limit(connect, server, caplog):
    server.pages = [[{**REPLY, "name": f"t{page}", "title": "x" * 6 * MIB}] for page in range(5)]
    assert list(await connect().tools_for_model()) == ["s_t0", "s_t1"]
    assert "'number 3'. This tool and all later ones are left out" in caplog.text


async def test_a_tool_that_is_too_large_is_left_out_or_cut_down(connect, server, caplog):
    large = {"type": "object", "description": "x" * 256 * KIB}
    levels = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}} for n in range(15)}
    server.pages = [
        [
            {**REPLY, "name": "n" * 257},
            {"name": "large", "inputSchema": large},
            {"name": "doubling", "inputSchema": {"$ref": "#/$defs/0", "$defs": levels | {"15": {}}}},
            {**REPLY, "name": "wordy", "description": "x" * MIB},
            {**REPLY, "outputSchema": large},
        ]
    ]
    offered = await connect().tools_for_model()
    assert (list(offered), len(offered["s_wordy"].definition.description)) == (["s_wordy", "s_reply"], 32_000)
    for name in ("number 1", "large", "doubling", "wordy", "reply"):
        assert f"has a faulty tool, '{name}'" in caplog.text


async def test_a_result_that_takes_too_long_to_check_is_passed_on(connect, server, caplog, monkeypatch):
    monkeypatch.setattr(json_schemas, "_CHECK_SECONDS", 0.1)
    server.pages = [[{**REPLY, "outputSchema": {"properties": {"n": {"pattern": "(?=.*x)a"}}}}]]
    result = {"n": "a" * 200_000}
    assert await connect().call(result={"structuredContent": result}) == result
    assert "takes too long" in caplog.text
