"""The files and the schema in a request, and the rules that providers' docs give for them."""

import base64
from typing import NamedTuple

from tests.support.protocols.conversation import require

_SIGNATURES = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF-",
}


class Attachment(NamedTuple):
    media_type: str
    data: bytes

    @property
    def is_damaged(self):
        return not self.data.startswith(_SIGNATURES[self.media_type])


def attachment(kind, media_type, encoded, most_bytes):
    """Check and decode a Base64 file. `kind` is `image` or `application`, and `most_bytes` limits the encoded size."""
    require(media_type in _SIGNATURES and media_type.startswith(kind), f"Unsupported type: {media_type}")
    require(0 < len(encoded) <= most_bytes, f"A file is empty, or exceeds {most_bytes} bytes")
    return Attachment(media_type, base64.b64decode(encoded, validate=True))


def from_data_url(kind, url):
    media_type, _, encoded = url.removeprefix("data:").partition(";base64,")
    return attachment(kind, media_type, encoded, 50_000_000)


def check_closed(schema, *, all_required):
    """Require every object in a schema to forbid extra properties, as providers do before they enforce a schema."""
    if isinstance(schema, dict) and schema.get("type") == "object":
        require(schema.get("additionalProperties") is False, "additionalProperties must be false")
        is_complete = set(schema.get("required", ())) == set(schema.get("properties", ()))
        require(is_complete or not all_required, "Every property must be required")
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        check_closed(inner, all_required=all_required)


def openai_schema(format):
    if format is None:
        return None
    require(format["schema"].get("type") == "object", "The schema's root must be an object")
    if format.get("strict"):
        check_closed(format["schema"], all_required=True)
    return format["schema"]
