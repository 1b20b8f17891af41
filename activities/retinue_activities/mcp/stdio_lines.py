"""Limits the length of the lines that an MCP server writes to stdout, while they are being read.

The MCP SDK buffers a line of any length. The text encoding is its only hook that runs earlier, so the limit is
implemented as a codec.
"""

import codecs
import json
import re
from typing import TYPE_CHECKING

import anyio
from mcp import types

from retinue_activities.runtime.message_limits import MESSAGE_TOO_LARGE
from retinue_registry.common.limits import KIB, MESSAGE_BYTES, STREAM_BYTES

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

ENCODING = "retinue_mcp_lines"

_ID = rb'"id"\s*:\s*(\d{1,18}|"[\w-]*")\s*'
_VERSION = rb'(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?'
_START_OF_ANSWER = re.compile(rb'\s*\{\s*%b(?:%b,\s*)?%b"(?:result|error)"' % (_VERSION, _ID, _VERSION))
_ID_AT_END = re.compile(rb'%b(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}\s*$' % _ID)


class _LineDecoder(codecs.IncrementalDecoder):
    """Decodes UTF-8 one whole line at a time, and replaces a response that is too long with a JSON-RPC error."""

    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._line = bytearray()
        self._size = 0

    def decode(self, input: "ReadableBuffer", final: bool = False) -> str:
        *ends, rest = bytes(input).split(b"\n")
        lines = "".join(f"{self._finish(end)}\n" for end in ends)
        self._extend(rest)
        return lines

    def _extend(self, piece: bytes) -> None:
        """Add bytes to the line being read. Once the line is over the size limit, keep only its start and its end.

        Raises `BrokenResourceError`, which ends the session, if the line also exceeds the limit for a whole stream.
        """
        self._size += len(piece)
        self._line += piece
        if self._size > STREAM_BYTES:
            raise anyio.BrokenResourceError  # An endless line blocks every other response, so end the session.
        if self._size > MESSAGE_BYTES:
            del self._line[KIB:-KIB]  # A response's id is at the start or at the end of its line.

    def _finish(self, end: bytes) -> str:
        """Add the last bytes of the line that is being read, and return the decoded line.

        For a line that is too long, return a JSON-RPC error for the request that it answers, or else an empty string.
        """
        self._extend(end)
        line, size, self._line, self._size = self._line, self._size, bytearray(), 0
        return line.decode(errors=self.errors) if size <= MESSAGE_BYTES else _error_in_place_of(bytes(line))


def _error_in_place_of(line: bytes) -> str:
    """Return a JSON-RPC error for the request that an oversized line answers.

    Returns an empty string if the line is not a response, or if the request's id cannot be found.
    """
    start, end = _START_OF_ANSWER.match(line), _ID_AT_END.search(line)
    if not start or not (request_id := start[1] or (end and end[1])):
        return ""
    error = json.dumps({"code": types.PARSE_ERROR, "message": MESSAGE_TOO_LARGE})
    return f'{{"jsonrpc": "2.0", "id": {request_id.decode()}, "error": {error}}}'


_UTF_8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF_8.encode, _UTF_8.decode, incrementaldecoder=_LineDecoder, name=ENCODING)
codecs.register({ENCODING: _CODEC}.get)
