import asyncio
import json
import re
import socket
import sys

import pytest

from retinue._server.embedded import listen
from retinue.testing import call
from tests.support.provider import fail, hang, in_pieces
from tests.support.refusals import refused
from tests.support.scripts import report
from tests.support.sources import agent
from tests.support.web import client_of, refusal


@pytest.fixture
async def api(world):
    async with client_of(world.app) as client:
        yield client


@pytest.fixture
async def api_without_temporal(app):
    async with client_of(app) as client:
        yield client


@pytest.mark.database
async def test_definitions_are_saved_paged_compared_and_rolled_back_with_if_match(api_without_temporal):
    api = api_without_temporal

    async def save(name, instructions, **headers):
        body = {"definition": {"model": "openai:gpt-5", "instructions": instructions}}
        return await api.put(f"/api/agents/{name}", json=body, headers=headers)

    for name, instructions in [("a", "one"), ("a", "two"), ("b", ""), ("c", "")]:
        await save(name, instructions)
    assert refusal(await save("a", "lost", **{"if-match": '"1"'})) == (412, "version_conflict")
    assert refusal(await api.delete("/api/agents/a", headers={"if-match": '"1"'})) == (412, "version_conflict")
    assert "+instructions: two" in (await api.get("/api/agents/a/diff")).json()["diff"]

    etag = (await api.get("/api/agents/a")).headers["etag"]
    rollbacks = [
        await api.post("/api/agents/a/rollback", json={"version": 1}, headers={"if-match": etag}) for _ in range(2)
    ]
    assert (rollbacks[0].json()["version"], rollbacks[1].status_code) == (3, 412)

    first = (await api.get("/api/agents", params={"limit": 2})).json()
    second = (await api.get("/api/agents", params={"limit": 2, "after": first["next"]})).json()
    assert ([one["name"] for one in first["items"] + second["items"]], second["next"]) == (["a", "b", "c"], None)

    invalid = await api.post(
        "/api/validate", json={"definitions": [{"name": "x", "model": "openai:x", "callable_agents": ["a@9"]}]}
    )
    assert (*refusal(invalid), invalid.json()["errors"][0]["path"]) == (
        422,
        "callable_agent_version_not_found",
        "callable_agents[0].version",
    )
    assert refusal(await api.get("/api/flows/nothing")) == (404, "unknown_agent")


@pytest.mark.database
async def test_runs_are_started_listed_cancelled_and_resumed(world, api):
    await world.agent("slow", hang)
    await world.agent(
        "flaky", lambda request: "fixed" if len(world.provider.requests_to("flaky")) > 1 else fail(400)(request)
    )
    run_id = f"orders/{world.settings['task_queue']}"
    assert (await api.post("/api/runs", json={"name": "slow", "input": "go", "id": run_id})).status_code == 202
    assert refusal(await api.post("/api/runs", json={"name": "slow", "input": "other", "id": run_id})) == (
        409,
        "run_id_conflict",
    )
    await api.post(f"/api/runs/{run_id}/cancel")
    await world.app.runs.get(run_id).result()
    assert (await api.get(f"/api/runs/{run_id}")).json()["status"] == "cancelled"

    failed = await world.run("flaky")
    resumed = (await api.post(f"/api/runs/{failed.id}/resume")).json()
    assert (await world.app.runs.get(resumed["id"]).result()).output == "fixed"

    newest = (await api.get("/api/runs", params={"limit": 2})).json()
    oldest = (await api.get("/api/runs", params={"after": newest["next"]})).json()
    assert [run["id"] for run in newest["items"] + oldest["items"]] == [resumed["id"], failed.id, run_id]
    assert (await api.get("/api/health")).json() == {"database": True, "temporal": True, "worker": True}


async def test_events_stream_and_are_picked_up_with_last_event_id(world, api):
    gate = asyncio.Event()
    await world.agent("a", in_pieces("One\n\nevent: forged\n", gate.wait, "two."))
    url = f"/api/runs/{(await world.start('a')).id}/events"

    async def data_of(response):
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))

    async with api.stream("GET", url) as response:
        first = await anext(event async for event in data_of(response) if event["kind"] == "text.delta")
    gate.set()
    async with api.stream("GET", url, headers={"last-event-id": str(first["id"])}) as response:
        rest = [event async for event in data_of(response)]

    assert [first["text"], *(event.get("text", event["kind"]) for event in rest)] == [
        "One\n\nevent: forged\n",
        "two.",
        "model.responded",
        "run.ended",
    ]
    assert refusal(await api.get("/api/runs/nothing/events")) == (404, "unknown_run")


async def test_an_oversized_body_gets_413_whether_or_not_its_length_is_given(api_without_temporal):
    api = api_without_temporal

    async def endless():
        for _ in range(11):
            yield b" " * 2**20

    for content in (b" " * 11 * 2**20, endless()):
        response = await api.post("/api/runs", content=content, headers={"content-type": "application/json"})
        assert refusal(response) == (413, "limit_exceeded")


def test_an_accepted_connection_sends_small_responses_without_delay():
    with listen("127.0.0.1", 0, "--port") as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_the_api_keeps_to_its_openapi_document_whatever_it_is_sent(world, api, tmp_path):
    world.app.tool(name="pay", approval=True)(lambda amount: None)
    await world.agent("payer", call("pay", amount=1), report, tools=["pay"])
    await world.agent("echo", "hello")
    done = await world.run("echo")
    [approval] = await world.pending(await world.start("payer"))
    known = [("/api/agents/", "name", "echo"), ("/api/runs/", "id", done.id), ("/api/approvals/", "id", approval.id)]
    existing = "".join(
        f'[[operations]]\ninclude-path-regex = "^{path}"\nparameters = {{ "path.{name}" = "{value}" }}\n'
        for path, name, value in known
    )

    fuzzer = "import gc; gc.set_threshold(50_000); from schemathesis.cli import schemathesis; schemathesis()"

    paths = (await api.get("/api/openapi.json")).json()["paths"]
    with_known_ids = r"^/api/(agents|runs|approvals)/\{"

    # The first round sends real ids to the routes that take them. The second sends random values to every route.
    for config, selected in [(existing, with_known_ids), ("", "^/api/")]:
        (tmp_path / "schemathesis.toml").write_text(config)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", fuzzer),
            *("run", f"{api.base_url}/api/openapi.json", "--seed", "1", "--max-examples", "12", "--phases", "fuzzing"),
            "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
            *("--suppress-health-check=all", "--include-path-regex", selected),
            stdout=asyncio.subprocess.PIPE,
        )
        printed, _ = await process.communicate()
        assert process.returncode == 0, printed.decode()
        operations = sum(len(methods) for path, methods in paths.items() if re.match(selected, path))
        assert f"Tested: {operations}\n" in printed.decode(), printed.decode()


async def test_a_refusal_advises_in_the_terms_of_the_surface_that_was_used(app, cli):
    await app.agents.apply([agent("editor"), agent("writer", "editor")])

    in_python = await refused("agent_in_use", app.agents.delete("editor"))
    async with client_of(app) as api:
        [over_http] = (await api.delete("/api/agents/editor")).json()["errors"]
    result = await cli("agents", "delete", "editor", RETINUE_DATABASE_URL=app._engine.settings.database_url)

    assert in_python.endswith("Remove those calls or pins, or force the delete.")
    assert over_http["message"] == f"{in_python} Add ?force=true for that."
    assert f"{in_python} Use --force for that." in result.refused("agent_in_use")
