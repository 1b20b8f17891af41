"""`retinue chat`."""

import secrets
import shlex
from typing import Annotated, Any

import typer

from retinue.cli.command import command
from retinue.cli.commands.starting import Conversation, Files, Label, Metadata, Tenant, User, read_files
from retinue.cli.connecting import wait_for_worker
from retinue.cli.loading import load_app
from retinue.cli.options import By, Groups, actor
from retinue.cli.terminal.foreground import Foreground
from retinue.cli.terminal.lines import read_line
from retinue.cli.terminal.output import Output, plain
from retinue.cli.terminal.views import output_view
from retinue_registry.common.errors import Finding, RetinueError
from retinue_registry.common.json_values import parse_json
from retinue_registry.records.files import File, check_given

commands = typer.Typer()


@command(commands)
async def chat(
    output: Output,
    name: Annotated[str, typer.Argument(metavar="NAME[@V]")],
    paths: Files = None,
    conversation: Conversation = None,
    label: Label = None,
    tenant: Tenant = None,
    user: User = None,
    metadata: Metadata = None,
    by: By = None,
    groups: Groups = None,
) -> int:
    """Chat with an agent, a line at a time. `/file PATH` attaches a file to your next message. Ctrl-D exits."""
    app, runs, files = load_app(), [], read_files(paths)
    context = None if metadata is None else parse_json(metadata, "--metadata")
    conversation = conversation or f"chat-{secrets.token_hex(6)}"
    await app.agents.get(f"{name}@{label}" if label and "@" not in name else name)
    async with app:
        if not await wait_for_worker(app):
            raise RetinueError("no_worker", app._engine.no_worker_advice)
        output.note(plain(f"Ctrl-D ends this. To come back, add --conversation {shlex.quote(conversation)}", "dim"))
        while (line := await read_line(output, "> ")) is not None:
            if not line:
                continue
            owner: dict[str, Any] = {
                "tenant": tenant,
                "user": user,
                "by": by,
                "metadata": context,
                "conversation": conversation,
            }
            if line.startswith("/file "):
                try:  # A terminal quotes or escapes the path of a file that is dropped on it.
                    files = check_given(
                        [*files, File(line.removeprefix("/file ").strip().strip("'\"").replace("\\ ", " "))]
                    )
                except RetinueError as error:
                    output.note(plain(error.message, "red"))
                continue
            handle = await app.start(name, line, files=files, **owner, label=label, queue=True, stream=output.is_live)
            files = []
            runs.append(run := await Foreground(output, app, handle, actor(by, groups)).wait())
            if run.error is None:
                output.say(output_view(run))
            elif not output.as_json:
                output.refuse([Finding(run.error.code, run.error.message)])
    output.result(runs)
    return 1 if any(run.error for run in runs) else 0
