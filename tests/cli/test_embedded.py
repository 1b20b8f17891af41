"""`init`, `demo` and `dev`, and commands that own the embedded server."""

import asyncio
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from retinue._server.embedded import embedded_server
from retinue._server.temporal_binary import temporal_binary
from retinue.testing import call
from tests.support import losing_a_port
from tests.support.refusals import refused
from tests.support.scripts import start
from tests.support.waiting import eventually

ANY_PORTS = ("--port", 0, "--ui-port", 0, "--console-port", 0)


def read(url):
    with urllib.request.urlopen(url) as response:
        return response.read()


def read_from_web_ui(url):
    """Return `None` while the Web UI waits to connect again. It starts before the server, whose port refuses it."""
    try:
        return read(url)
    except urllib.error.HTTPError as error:
        if error.code != 503:
            raise
        return None


def is_listening(address):
    host, _, port = address.removeprefix("http://").partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@pytest.mark.slow
async def test_the_project_that_init_writes_runs_as_it_is(cli):
    cli.cold = True
    await cli.ok("init")
    await cli.ok("apply", "agents")
    assert "two tides a day" in (await cli.ok("run", "writer", "Write about tides.", "--conversation", "c")).out
    assert "tectonic plates" in (await cli.ok("run", "writer", "And volcanoes?", "--conversation", "c")).out

    cli.cold = False
    (await cli("init")).refused("file_exists")
    assert "retinue dev" in (await cli("run", "writer", "go", "--detach")).refused("no_server")


@pytest.mark.slow
async def test_a_missing_key_is_named_before_anything_starts(cli):
    Path("a.yaml").write_text("{name: a, model: 'openai:gpt-5'}")
    await cli.ok("apply", "a.yaml")
    assert "OPENAI_API_KEY" in (await cli("run", "a", "go")).refused("provider_not_configured")
    assert (await cli.ok("runs", "list", "--json")).json == []


@pytest.mark.slow
async def test_the_demo_runs_its_scenes_on_the_model_given_and_leaves_the_folder_alone(cli, provider):
    provider.script("real", lambda request: [call(name, query="tides") for name in request.tools], "Done.")

    runs = (await cli.ok("demo", "--model", "openai-chat:real", "--json")).json

    assert [[(child["name"], child["version"], child["status"]) for child in run["children"]] for run in runs[:4]] == [
        [("researcher", 1, "completed"), ("editor", 1, "completed")],
        [("researcher", 1, "completed"), ("editor", 2, "completed")],
        [("archivist", 1, "cancelled")],
        [("librarian", 1, "timed_out")],
    ]
    assert [run["output"] for run in runs[:4]] == ["Done."] * 4
    assert (runs[4]["name"], runs[4]["version"], runs[4]["output"]) == ("cashier", 1, "Refunded.")
    assert (runs[5]["output"], len(runs[5]["children"])) == (["ebb", "flow", "SURGE", "CALM"], 2)
    assert (runs[6]["name"], runs[6]["version"], runs[6]["output"]) == ("billing", 1, "Paid 30 dollars.")
    assert list(Path().iterdir()) == []


@pytest.mark.slow
async def test_dev_is_shared_by_commands_keeps_its_state_and_leaves_no_process(cli):
    await cli.ok("init")
    await cli.ok("apply", "agents")

    async with cli.serving("dev", *ANY_PORTS) as dev:
        run = (await cli.ok("run", "writer", "tides", "--id", "first", "--json")).json
        assert run["url"] == f"{dev.announced['ui_url']}/namespaces/default/workflows/first"
        assert b"writer@1" in await asyncio.to_thread(read, f"{dev.announced['console_url']}/runs")
        (await cli("dev", *ANY_PORTS)).refused("server_in_use")
        dev.send_signal(signal.SIGINT)
        assert await dev.wait() == 0
    assert not is_listening(dev.announced["temporal"])

    async with cli.serving("dev", *ANY_PORTS) as dev:
        page = f"{dev.announced['ui_url']}/api/v1/namespaces/default/workflows/first"
        assert b"COMPLETED" in await eventually(lambda: asyncio.to_thread(read_from_web_ui, page))
        dev.kill()
        await eventually(lambda: not is_listening(dev.announced["temporal"]))


@pytest.mark.parametrize(
    "first_start",
    ["exit 2", f'exec "{sys.executable}" -I "{losing_a_port.__file__}" "$real" "$@"'],
    ids=["before its banner", "after its banner, for want of a port"],
)
async def test_a_server_that_exits_as_it_starts_is_started_again(monkeypatch, first_start):
    real = await temporal_binary()
    Path("temporal").write_text(f'#!/bin/sh\nreal="{real}"\nmkdir tried && {first_start}\nexec "$real" "$@"\n')
    Path("temporal").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    async with embedded_server(Path("server")) as server:
        assert (Path("server/tried").exists(), is_listening(server.address)) == (True, True)


@pytest.mark.slow
async def test_a_first_start_that_was_interrupted_is_fixed_as_the_error_says_and_a_later_death_is_noticed():
    database = Path("temporal.db").absolute()
    database.write_text("Damaged, but it may hold runs." * 100)
    assert "delete" not in await refused("temporal_unavailable", embedded_server(Path.cwd()).__aenter__())

    database.write_bytes(b"")
    assert f"delete {database}" in await refused("temporal_unavailable", embedded_server(Path.cwd()).__aenter__())

    database.unlink()
    async with embedded_server(Path.cwd()) as server:
        assert is_listening(server.address)

        server.process.stdin.close()
        assert "has stopped" in await refused("temporal_unavailable", server.watch())


@pytest.mark.slow
async def test_run_keeps_its_own_worker_until_the_background_tasks_have_ended(cli, provider):
    async def after_its_caller(request):
        await eventually(lambda: len(provider.requests_to("caller")) == 2)
        await asyncio.sleep(3)  # Longer than a worker's grace.
        return "late"

    provider.script("caller", start("task"), "early")
    provider.script("task", after_its_caller)
    Path("a.yaml").write_text(
        "[{name: caller, model: 'openai-chat:caller', callable_agents: [task]},"
        " {name: task, model: 'openai-chat:task'}]"
    )
    await cli.ok("apply", "a.yaml")
    assert (await cli.ok("run", "caller", "go")).out == "early\n"
    assert (await cli.ok("runs", "list", "--json")).json[0]["children"][0]["output"] == "late"


@pytest.mark.slow
async def test_dev_names_a_port_that_is_taken(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in (await cli("dev", *ANY_PORTS, "--ui-port", port)).refused("port_in_use")


@pytest.mark.slow
async def test_a_second_owner_of_the_embedded_server_is_refused(app, cli):
    async with app:
        result = await cli("run", "a", "go", RETINUE_STATE_DIR=str(app._engine.settings.state_dir))
    assert "retinue dev" in result.refused("server_in_use")


@pytest.mark.parametrize("code", ["import retinue; retinue.Retinue().tool(name='x')(lambda: 1)", "import retinue.cli"])
def test_starting_loads_neither_temporal_nor_sql_nor_a_provider(code):
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True)
    assert {"temporalio", "sqlalchemy", "pydantic_ai", "openai", "authlib"}.isdisjoint(loaded.split())
