"""Decides whether a provider can be asked to enforce the output schema.

The schema is also in the model's instructions, whether or not the provider enforces it.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai.models import Model

# These hosts enforce a schema only on the final answer. A local server enforces it on every token, so the model cannot
# call a tool.
_HOSTS_WITH_TOOLS = ("api.openai.com", "api.anthropic.com")
_TYPE_KEYWORDS = {"type", "$ref", "anyOf", "enum", "const"}
_UNSUPPORTED_KEYWORDS = {
    *("patternProperties", "propertyNames", "unevaluatedProperties", "dependentSchemas", "dependentRequired"),
    *("allOf", "oneOf", "not", "if", "prefixItems", "contains", "$dynamicRef"),
}


def is_possible(model: Model, schema: Mapping[str, Any]) -> bool:
    """Return whether the model's provider can enforce this schema without changing its meaning.

    For example, providers forbid extra properties in every object, so a schema for a map would allow only `{}`.
    """
    has_object_at_root = schema.get("type") == "object"
    return bool(model.profile.get("supports_json_schema_output") and has_object_at_root and _is_expressible(schema))


def leaves_tools_usable(model: Model) -> bool:
    """Return whether the model can still call tools while its provider enforces an output schema."""
    return urlsplit(model.base_url or "").hostname in _HOSTS_WITH_TOOLS


def _is_expressible(schema: object) -> bool:
    """Return whether a schema and all its subschemas use only the features that providers can enforce."""
    if (
        not isinstance(schema, Mapping)
        or _TYPE_KEYWORDS.isdisjoint(schema)
        or not _UNSUPPORTED_KEYWORDS.isdisjoint(schema)
    ):
        return False
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    fields = schema.get("properties", {})
    is_open = not fields or schema.get("additionalProperties") not in (None, False)
    if "object" in types and (is_open or not fields.keys() >= set(schema.get("required", ()))):
        return False
    return ("array" not in types or "items" in schema) and all(map(_is_expressible, _subschemas(schema)))


def _subschemas(schema: Mapping[str, Any]) -> Iterator[object]:
    for keyword in ("properties", "$defs", "definitions"):
        yield from schema.get(keyword, {}).values()
    yield from schema.get("anyOf", ())
    yield from [schema["items"]] if "items" in schema else []
