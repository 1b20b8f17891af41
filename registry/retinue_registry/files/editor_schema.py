"""The JSON Schema of definition files, which editors use for completion and validation."""

from typing import Any

from pydantic import TypeAdapter

from retinue_registry.definitions.flows import Definition
from retinue_registry.definitions.schedules import ScheduleDefinition

_SHORT_FORMS = {
    "ModelBinding": {"type": "string", "pattern": ":", "description": "provider:model"},
    "CallableAgentReference": {"type": "string", "description": "name, or name@version"},
    "HistoryLimit": {"type": "integer", "minimum": 1},
}


def file_schema() -> dict[str, Any]:
    """Return the JSON Schema of a file that holds one definition or a list of them, including the short forms."""
    schema = TypeAdapter[Any](Definition | ScheduleDefinition).json_schema()
    models = schema.pop("$defs")
    for name in ("FlowDefinition", "ScheduleDefinition"):
        models[name]["required"].append("kind")
    for name, short_form in _SHORT_FORMS.items():
        models[name] = {"anyOf": [short_form, models[name]]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Retinue definitions",
        "anyOf": [schema, {"type": "array", "items": schema}],
        "$defs": models,
    }
