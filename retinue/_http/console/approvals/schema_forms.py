"""Builds HTML forms from a JSON Schema. An unchanged field keeps its exact value, whatever the browser sends."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from retinue._http.console.pages import as_json
from retinue_registry.common import json_values
from retinue_registry.common.field_errors import InvalidValue, Problem, in_one_line, path_of
from retinue_registry.common.names import escape_controls
from retinue_registry.common.schema_dialects import referred_to

Kind = Literal["text", "number", "choice", "list", "json"]

NOTHING: Any = object()
"""Marks a field that has no value, which is different from a field whose value is null."""

_MOST_FIELDS = 100
_DEEPEST = 3
_MOST_REFERENCES = 10


@dataclass(frozen=True)
class Field:
    name: str
    path: tuple[str, ...]
    kind: Kind
    value: Any
    hint: str = ""
    choices: tuple[Any, ...] = ()
    required: bool = True
    nullable: bool = False

    @property
    def label(self) -> str:
        return path_of(self.path)

    @property
    def initial(self) -> str:
        """Return the text that the field shows before anyone edits it."""
        if self.value is NOTHING or (self.value is None and self.kind != "json"):
            return ""
        if self.kind in ("text", "list"):
            return str(self.value) if self.kind == "text" else "\n".join(self.value)
        return json.dumps(self.value) if self.kind == "choice" else as_json(self.value)

    @property
    def options(self) -> list[tuple[str, Any]]:
        """Return the options of a choice field, as pairs of the text that is submitted and the value that is shown."""
        shown = {json.dumps(choice): choice for choice in self.choices if choice is not None}
        shown |= {key: words for key, words in (("true", "Yes"), ("false", "No")) if key in shown}
        blank = [("", "")] if self.nullable or not (self.initial and self.required) else []
        return [*blank, *({self.initial: self.value} | shown if self.initial not in (*shown, "") else shown).items()]

    def is_changed(self, typed: Mapping[str, str]) -> bool:
        return typed.get(self.name, self.initial) != self.initial

    def parse(self, text: str) -> Any:
        """Convert submitted text to the field's value, or to `NOTHING` if an optional field was left blank.

        Raises `ValueError` with a message for the person who filled in the form.
        """
        if not text.strip() and not self.required:
            return NOTHING
        if self.kind == "list":
            with suppress(ValueError):
                if isinstance(value := json_values.loads(text), list):
                    return value
            return [line.strip() for line in text.splitlines() if line.strip()]
        if not text.strip() and self.nullable:
            return None
        if self.kind == "text":
            return text
        try:
            value = json_values.loads(text)
        except ValueError as error:
            if self.kind == "json" and text.lstrip().startswith(("{", "[", '"')):
                raise ValueError(f"This is not JSON: {error}") from None
            value = text if self.kind == "json" and text.strip() else NOTHING
        if value is NOTHING or (self.kind == "number" and type(value) not in (int, float)):
            raise ValueError("Write a number, such as 1250 or 49.5" if self.kind == "number" else "Fill this in")
        return value


class SchemaForm:
    """A form for editing a JSON value. `parts` has a field for each property, and `whole` edits the entire value."""

    def __init__(self, name: str, schema: Mapping[str, Any], value: Any = NOTHING) -> None:
        self._name, self._root = name, dict(schema)
        parts = list(islice(self._fields((), schema, value, required=True), _MOST_FIELDS + 1))
        has_parts = 0 < len(parts) <= _MOST_FIELDS and parts[0].path
        self.whole = parts[0] if len(parts) == 1 and not has_parts else Field(name, (), "json", value)
        self.parts = parts if has_parts else []

    def read(self, typed: Mapping[str, str]) -> Any:
        """Return the form's value with the submitted changes applied, or raise `InvalidValue` if a field is invalid.

        `typed` maps each field's name to the text that was submitted for it.
        """
        fields = self.parts or [self.whole]
        if self.parts and self.whole.is_changed(typed):
            if any(field.is_changed(typed) for field in self.parts):
                raise InvalidValue("invalid_input", "Both the fields and the JSON were changed. Undo one of the two.")
            fields = [self.whole]
        holder, problems = {} if self.whole.value is NOTHING else {"": copy.deepcopy(self.whole.value)}, []
        for field in fields:
            is_missing = field.value is NOTHING and field.required
            try:
                if field.is_changed(typed) or (is_missing and (field.kind == "list" or field.nullable)):
                    _put(holder, ("", *field.path), field.parse(typed.get(field.name, "")))
                elif is_missing:
                    raise ValueError("Fill this in")
            except ValueError as error:
                problems.append(Problem(field.label, str(error)))
        if problems:
            raise InvalidValue("invalid_input", in_one_line(problems), problems)
        return holder.get("", {})

    def field_name_for(self, problem: Problem, typed: Mapping[str, str]) -> str:
        """Return the name of the form field beside which a validation problem should be shown.

        That is the field for the whole JSON value if the submitted form `typed` changed it, or if no other field covers
        the problem's path.
        """
        parts = [] if self.whole.is_changed(typed) else self.parts
        owners = (one for one in parts if f"{problem.path}.".startswith((f"{one.label}.", f"{one.label}[")))
        return next(owners, self.whole).name

    def _fields(self, path: tuple[str, ...], given: Any, value: Any, required: bool) -> Iterator[Field]:
        """Yield the fields for the value at `path`, whose schema is `given`. An object gets a field per property."""
        schema, nullable = self._resolved(given)
        properties = schema.get("properties")
        is_object = isinstance(value, dict) or (value is NOTHING and required)
        if properties and isinstance(properties, dict) and is_object and len(path) < _DEEPEST:
            needed = schema["required"] if isinstance(schema.get("required"), list) else []
            for key, inner in properties.items():
                yield from self._fields((*path, key), inner, _part(value, key), key in needed)
            return
        choices = [True, False] if schema.get("type") == "boolean" else schema.get("enum")
        kind = "choice" if choices and isinstance(choices, list) else self._kind(schema, value)
        name = ".".join([self._name, *(key.encode(errors="replace").hex() for key in path)])
        hint = self._hint(schema, required)
        yield Field(name, path, kind, value, hint, tuple(choices or ()) if kind == "choice" else (), required, nullable)

    def _hint(self, schema: Mapping[str, Any], required: bool) -> str:
        parts = [str(schema.get("description") or _FORMAT_HINTS.get(str(schema.get("format")), ""))]
        if choices := self._resolved(schema.get("items"))[0].get("enum"):
            parts.append(f"Each is one of {json.dumps(choices, ensure_ascii=False)}.")
        if not required and schema.get("default") is not None:
            parts.append(f"Left empty, it is {json.dumps(schema['default'], ensure_ascii=False)}.")
        return " ".join(filter(None, parts))

    def _kind(self, schema: Mapping[str, Any], value: Any) -> Kind:
        """Choose the kind of input that can show and edit `value` without changing it."""
        declared = schema.get("type") if value is NOTHING or value is None else None
        if declared == "string" or _is_plain(value):
            return "text"
        if declared in ("number", "integer") or type(value) in (int, float):
            return "number"
        if self._resolved(schema.get("items"))[0].get("type") != "string":
            return "json"
        is_lines = isinstance(value, list) and all(
            _is_plain(one) and [one.strip()] == one.splitlines() for one in value
        )
        return "list" if declared == "array" or is_lines else "json"

    def _resolved(self, given: Any) -> tuple[dict[str, Any], bool]:
        """Return a schema with its `$ref`s and single-member unions resolved, and whether the schema allows null."""
        schema, nullable = dict(given) if isinstance(given, Mapping) else {}, False
        for _ in range(_MOST_REFERENCES):
            if isinstance(reference := schema.pop("$ref", None), str):
                members = [referred_to(self._root, reference)]
            elif isinstance(schema.get("type"), list):
                members = [{"type": name} for name in schema.pop("type")]
            else:
                members = schema.pop("anyOf", None) or schema.pop("oneOf", None) or schema.pop("allOf", None) or []
            others = [one for one in members if isinstance(one, Mapping) and one.get("type") != "null"]
            nullable |= {"type": "null"} in members
            if others and all("const" in one for one in others):
                schema["enum"] = [one["const"] for one in others]
            if len(others) != 1:
                break
            schema = {**others[0], **schema}
        return schema, nullable


_FORMAT_HINTS = {"date": "Such as 2026-03-31", "date-time": "Such as 2026-03-31T14:00Z", "time": "Such as 14:00"}


def _is_plain(value: Any) -> bool:
    """Return whether a value is a string that a text field can show unchanged. Other strings are edited as JSON."""
    return isinstance(value, str) and escape_controls(value) == value


def _part(value: Any, key: str) -> Any:
    return NOTHING if value is NOTHING else value.get(key, NOTHING)


def _put(holder: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    """Set the value at `path` in nested dictionaries, or remove the key if the value is `NOTHING`."""
    for key in path[:-1]:
        holder = holder.setdefault(key, {})
    if value is NOTHING:
        holder.pop(path[-1], None)
    else:
        holder[path[-1]] = value
