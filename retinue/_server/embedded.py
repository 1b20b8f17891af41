"""The embedded server: Temporal's development server, on loopback, with its state in the project."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout

from retinue._server.temporal_binary import temporal_binary
from retinue_activities.temporal_ui import SEARCH_ATTRIBUTES
from retinue_registry.common.errors import RetinueError

_HOST = "127.0.0.1"
_DATABASE = "temporal.db"
_START_SECONDS = 60
# The server picks ports for its own services before it binds them, and exits if a connection takes one meanwhile.
_START_ATTEMPTS = 3
_LOCK_SECONDS = 1  # A process that only checks for a running server holds the lock briefly.

_TUNING = {
    # By default, the server looks for each kind of task 20 times a second, which adds 50 ms to every step.
    "history.transferProcessorMaxPollRPS": 10_000,
    "history.timerProcessorMaxPollRPS": 10_000,
    "history.visibilityProcessorMaxPollRPS": 10_000,
    # By default, no timer fires in under a second.
    "history.timerProcessorMaxTimeShift": "10ms",
    "system.enableActivityEagerExecution": True,
    # By default, a backlog is served in order, so one tenant's burst delays every other tenant.
    "matching.enableFairness": True,
}


@dataclass(frozen=True)
class Server:
    address: str
    ui_url: str | None
    console_url: str | None


@dataclass(frozen=True)
class OwnServer(Server):
    process: "subprocess.Popen[bytes]"
    log: Path

    async def watch(self) -> NoReturn:
        """Wait until the server's process exits, and then raise `temporal_unavailable`."""
        while self.process.poll() is None:
            await asyncio.sleep(0.5)
        raise RetinueError("temporal_unavailable", f"The embedded server has stopped. See {self.log}, and start again.")


def running_dev_server(state_dir: Path) -> Server | None:
    """Return the server of the project's `retinue dev`, or `None` if that command is not running."""
    with suppress(FileNotFoundError):
        advertised = Server(**json.loads((state_dir / "dev.json").read_bytes()))
        try:
            with FileLock(state_dir / "server.lock", timeout=0):
                return None  # The lock is free, so the process that wrote dev.json was killed.
        except Timeout:
            return advertised
    return None


@contextmanager
def advertise(state_dir: Path, server: Server, console_url: str) -> Iterator[None]:
    """Publish the server's addresses in dev.json until the block ends, so that other commands can connect to it."""
    draft = state_dir / "dev.json.new"
    draft.write_text(json.dumps({"address": server.address, "ui_url": server.ui_url, "console_url": console_url}))
    draft.replace(state_dir / "dev.json")
    try:
        yield
    finally:
        (state_dir / "dev.json").unlink(missing_ok=True)


@asynccontextmanager
async def embedded_server(
    state_dir: Path,
    *,
    port: int = 0,
    ui_port: int | None = None,
    config: Mapping[str, object] | None = None,
    tuned: bool = True,
) -> AsyncIterator[OwnServer]:
    """Run the embedded Temporal server until the block ends.

    A port of 0 means any free port. If `ui_port` is `None`, there is no Web UI. If `tuned` is false, the server keeps
    Temporal's default settings, as a cluster would.
    """
    with _lock_state_dir(state_dir):
        settings = {**(_TUNING if tuned else {}), **(config or {})}
        options = [
            *(f"--search-attribute={name}={kind}" for name, kind in SEARCH_ATTRIBUTES.items() if tuned),
            *(f"--dynamic-config-value={key}={json.dumps(value)}" for key, value in settings.items()),
        ]
        for _ in range(_START_ATTEMPTS):
            server = await _start(state_dir, port, ui_port, options)
            with server.process:  # Leaving this block closes the guardian's standard input, which stops the server.
                if await _becomes_ready(server):
                    yield server
                    return
                if server.process.poll() is None:
                    break
        raise _did_not_start(server.log)


def _did_not_start(log: Path) -> RetinueError:
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    message = f"The embedded server did not start: {last_line} See {log}."
    if "no such table" in last_line:  # The server makes its tables only when it makes the file.
        database = log.with_name(_DATABASE)
        message += f" If its first start here was interrupted, it holds no run yet: delete {database}, and start again."
    return RetinueError("temporal_unavailable", message)


async def _start(state_dir: Path, port: int, ui_port: int | None, options: list[str]) -> OwnServer:
    port = _free_port(port, "--port")
    ui_port = None if ui_port is None else _free_port(ui_port, "--ui-port")
    command = [
        await temporal_binary(),
        *("server", "start-dev", f"--ip={_HOST}", f"--port={port}", f"--db-filename={_DATABASE}"),
        "--log-level=error",  # By default, the server logs nothing, not even why it is about to die.
        f"--ui-port={ui_port}" if ui_port else "--headless",
        *("--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=NORMAL", *options),
    ]
    log = state_dir / "temporal.log"
    with log.open("wb") as output:
        # The server gets its own session, so that it keeps running while Ctrl-C shuts the worker down.
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("guardian.py"), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=state_dir,
            start_new_session=True,
        )
    return OwnServer(f"{_HOST}:{port}", f"http://{_HOST}:{ui_port}" if ui_port else None, None, process, log)


@contextmanager
def _lock_state_dir(state_dir: Path) -> Iterator[None]:
    # Two servers would both start on one SQLite file, and then stall every run.
    lock = FileLock(state_dir / "server.lock", timeout=_LOCK_SECONDS, thread_local=False)
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        message = (
            f"Another process is running the embedded server of {state_dir}. Wait for it to end. "
            "To run several commands at once, start `retinue dev` first."
        )
        raise RetinueError("server_in_use", message) from None
    except OSError as error:
        message = f"Cannot keep state in {state_dir}: {error.strerror}. Set RETINUE_STATE_DIR to another folder."
        raise RetinueError("invalid_setting", message) from None
    try:
        (state_dir / "dev.json").unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def _free_port(port: int, option: str) -> int:
    with listen(_HOST, port, option) as probe:
        return int(probe.getsockname()[1])


def listen(host: str, port: int, option: str) -> socket.socket:
    """Return a socket that listens on `host` and `port`, or raise `port_in_use` if that fails.

    `option` is the command-line flag that the error suggests for choosing another port.
    """
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        # A failed name lookup has a negative errno, which `os.strerror` does not know.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        message = f"Cannot use port {port} on {host}: {cause}. Free it, or choose another with {option}."
        raise RetinueError("port_in_use", message) from None
    # Connections inherit this option. Without it, each response on a kept-alive connection waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _becomes_ready(server: OwnServer) -> bool:
    give_up_at = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < give_up_at:
        output = server.log.read_bytes()
        # The banner comes last, once the Web UI listens too. A server that lost a port may print it and then die.
        if b"Metrics:" in output and b"Failed to start gRPC listener" not in output:
            return True
        await asyncio.sleep(0.05)
    return False
