import asyncio
import os
import signal
import sys

import pytest

from retinue.testing import call
from tests.mcp.conftest import Tools
from tests.support.mcp_raw_server import text
from tests.support.scripts import heard, report
from tests.support.waiting import eventually

PAGE = {"body": "<html>", "kind": "text/html"}
ERROR = {"error": {"code": -32603, "message": "Broken."}}
OUTCOMES = [
    *(({"status": status, **PAGE}, "NotStarted") for status in (302, 401, 403, 405, 413, 429)),
    *(({"status": status, **PAGE}, "OutcomeUnknown") for status in (202, 408, 500, 502, 503, 504, 524)),
    ({"status": 429, **ERROR}, "NotStarted"),
    ({"status": 504, **ERROR}, "OutcomeUnknown"),
    *(({"status": status, **ERROR}, "ToolError") for status in (400, 404, 500)),
    ({"status": 400, "error": {"code": -32602, "message": "Bad arguments."}}, "ToolError"),
    ({"status": 200, **PAGE}, "UnreadableResult"),
    ({"status": 200, "body": "{"}, "UnreadableResult"),
    ({"status": 200, "body": ": and no answer\n\n", "kind": "text/event-stream"}, "OutcomeUnknown"),
    ({"drop": True}, "OutcomeUnknown"),
]


async def test_each_failure_says_whether_the_tool_ran_is_sent_once_and_spares_a_running_call(connect, server):
    tools = connect()
    running = asyncio.create_task(tools.call(hold=True, result=text("held")))
    await eventually(lambda: server.calls)

    assert [(args, (await tools.outcome(**args)).partition(":")[0]) for args, _ in OUTCOMES] == OUTCOMES

    server.release.set()
    assert (await running, server.calls[1:]) == ("held", [args for args, _ in OUTCOMES])


async def test_a_run_sends_a_call_again_only_if_its_outcome_is_unknown(world, server):
    world.app.add_mcp_server("s", url=server.url, retries=1)
    replies = [{"result": {"content": "odd"}}, {"result": 5}, {"status": 429}, {"status": 504}]
    await world.agent("a", [call("s_reply", **args) for args in replies], report, tools=["s.*"])
    odd, unreadable, limited, lost = heard(await world.run("a"))
    assert odd == "odd"
    assert ("not be read" in unreadable, "did not run" in limited, "is unknown" in lost) == (True, True, True)
    assert [server.calls.count(args) for args in replies] == [1, 1, 1, 2]


@pytest.mark.parametrize("status", [404, 400])
async def test_calls_that_find_their_session_expired_run_once_in_one_new_session(connect, server, status):
    tools, server.expired_status = connect(), status
    await tools.tools_for_model()
    server.sessions.clear()
    assert await asyncio.gather(*(tools.call(result=text(word)) for word in "abc")) == ["a", "b", "c"]
    assert (len(server.calls), server.received["initialize"]) == (3, 2)


async def test_a_call_that_no_session_admits_or_that_cannot_connect_did_not_start(connect, server):
    tools, server.refusals = connect(), {"tools/call": 404}
    assert (await tools.outcome()).startswith("NotStarted: The MCP server 's' turned it away (HTTP 404")
    await tools.registry.current_tool("s.reply")
    with server.refusing_connections():
        assert await tools.outcome() == "NotStarted: The MCP server 's' is unavailable."
        await tools.registry.disconnect()


async def test_the_log_says_why_a_handshake_failed(connect, server, caplog):
    server.refusals = {"initialize": 401}
    assert await connect().outcome() == "NotStarted: The MCP server 's' is unavailable."
    assert "HTTP 401. It needs other credentials" in caplog.text


async def test_a_call_to_a_server_that_never_finishes_its_handshake_did_not_start():
    tools = Tools(command=[sys.executable, "-c", "import sys; sys.stdin.read()"], timeout=0.2)
    assert await tools.outcome() == "NotStarted: The MCP server 's' is unavailable."
    await tools.registry.disconnect()


@pytest.mark.parametrize("flags", [[], ["--exit-at-probe"]])
async def test_a_process_that_died_is_started_again_and_loses_only_the_call_that_it_had(connect, flags):
    tools = connect("stdio", *flags)
    os.kill(first := int(await tools.call()), signal.SIGKILL)
    [session] = tools.registry.servers["s"]._connection._sessions
    await eventually(lambda: not session.takes_requests)

    second = int(await tools.call())
    assert (await tools.outcome(drop=True)).startswith("OutcomeUnknown")
    assert len({first, second, int(await tools.call())}) == 3
