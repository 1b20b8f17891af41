"""What programs can depend on: Python's names, the command line and the HTTP API. One line is one promise."""

import dataclasses
import inspect
import tempfile
from enum import Enum

import typer
from pydantic import BaseModel

import retinue
from docs import generate_api
from retinue.cli import cli


def surface():
    lines = {*_command("retinue", typer.main.get_command(cli)), *_routes()}
    for module in generate_api.MODULES:
        for name in module.__all__:
            lines.update(_python(f"{module.__name__}.{name}", getattr(module, name)))
    app = retinue.Retinue()
    for name in generate_api.PARTS_OF_APP:
        lines.update(_members(f"app.{name}", type(getattr(app, name))))
    return sorted(lines)


def _python(path, value):
    yield path
    if inspect.isclass(value):
        yield from _members(path, value)
        if "__init__" in vars(value) and not dataclasses.is_dataclass(value):
            yield from _parameters(path, value.__init__)
    elif inspect.isfunction(value):
        yield from _parameters(path, value)


def _members(path, cls):
    if issubclass(cls, BaseModel):
        yield from (f"{path}.{name}" for name in cls.model_fields)
    if dataclasses.is_dataclass(cls):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(cls) if field.name[0] != "_")
    for base in (base for base in cls.__mro__ if base.__module__.startswith("retinue")):
        for name, member in vars(base).items():
            if not name.startswith(("_", "model_")):
                yield from (
                    _python(f"{path}.{name}", member) if not isinstance(member, Enum) else [f"{path}.{name} = {member}"]
                )


def _parameters(path, function):
    if inspect.iscoroutinefunction(function):
        yield f"{path} is async"
    for at, parameter in enumerate(generate_api.parameters_of(function)):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {at}"
        yield f"{path}({parameter.name}) {place}, {'required' if parameter.default is parameter.empty else 'optional'}"


def _command(path, command):
    yield path
    for at, parameter in enumerate(command.params):
        is_option = parameter.opts[0].startswith("-")
        yield from (f"{path} {name}" for name in (parameter.opts if is_option else [f"argument {at}"]))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", subcommand)


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        document = retinue.Retinue(temporal="embedded", state_dir=folder).asgi().openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {one['in']} {one['name']}" for one in operation.get("parameters", []))
    for name, schema in document["components"]["schemas"].items():
        yield from (f"HTTP {name}.{field}" for field in schema.get("properties", ()))
