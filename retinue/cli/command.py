"""The decorator that gives every command `--json`, an event loop, and error messages without a traceback."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import typer

from retinue.cli.interrupts import run_interruptibly
from retinue.cli.terminal.output import Output
from retinue_registry.common.errors import Finding, RetinueError

Command = Callable[..., Coroutine[Any, Any, int | None]]

_JSON_FLAG = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print one JSON value.")],
)
_INTERRUPTED = 130


def command(
    group: typer.Typer, name: str | None = None, **flag_groups: Callable[..., None]
) -> Callable[[Command], Command]:
    """Return a decorator that registers an async function as a command of `group`.

    The function takes an `Output` first, and may return an exit status. Each of `flag_groups` maps one of its
    parameters to a function whose signature declares flags. The command gets those flags, and the parameter receives
    their values as a dict. A flag that the command's function declares itself is left out of the dict.
    """

    def register(function: Command) -> Command:
        own = inspect.signature(function).parameters
        flags = {
            parameter: [flag for flag in inspect.signature(signature).parameters.values() if flag.name not in own]
            for parameter, signature in flag_groups.items()
        }

        @functools.wraps(function)
        def run(*, as_json: bool, **arguments: Any) -> None:
            output = Output(as_json)
            arguments |= {
                parameter: {flag.name: arguments.pop(flag.name) for flag in flags[parameter]} for parameter in flags
            }
            try:
                status = run_interruptibly(function(output, **arguments))
            except RetinueError as error:
                output.refuse(error.findings)
                status = 1
            except (asyncio.CancelledError, KeyboardInterrupt):
                output.refuse([Finding("interrupted", "The command was interrupted.")])
                status = _INTERRUPTED
            raise typer.Exit(status or 0)

        declared = [flag for one in list(own.values())[1:] for flag in flags.get(one.name, [one])]
        parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*declared, _JSON_FLAG)]
        run.__dict__["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        group.command(name)(run)
        return function

    return register
