"""Limits the size of what a provider or an MCP server sends over HTTP, as it is read and after decompression.

A message is a whole response body, or one event of a stream.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from retinue_registry.common.limits import KIB, MESSAGE_BYTES, STREAM_BYTES, format_size

if TYPE_CHECKING:
    import httpx2


MESSAGE_TOO_LARGE = f"a message was larger than the limit of {format_size(MESSAGE_BYTES)}"

_STREAM_TOO_LARGE = f"a stream was larger than the limit of {format_size(STREAM_BYTES)}"
_BYTES_AT_A_TIME = 64 * KIB


def limit_messages(
    response: "httpx2.Response", refusal: Callable[[str], Exception], check: Callable[[bytes], None] = lambda _: None
) -> None:
    """Make reading `response` raise `refusal(cause)` once a message or the whole stream is too large.

    A message is the whole body, or one server-sent event of a stream. `check` is called with each message before the
    reader gets the end of that message. The HTTP client has no hook after decompression, so this function wraps the
    method that every way of reading goes through.
    """
    read_chunks, read_whole = response.aiter_bytes, response.aread
    is_read_whole = False  # The content type cannot tell a body from a stream, because a server can send any type.

    async def aread() -> bytes:
        nonlocal is_read_whole
        is_read_whole = True
        return await read_whole()

    async def aiter_bytes(*args: Any, **options: Any) -> AsyncIterator[bytes]:
        unfinished, total, last = bytearray(), 0, b""
        async with aclosing(read_chunks(*args, **options)) as chunks:
            async for chunk in chunks:
                if (total := total + len(chunk)) > STREAM_BYTES:
                    raise refusal(_STREAM_TOO_LARGE)
                for start in range(0, len(chunk), _BYTES_AT_A_TIME):
                    piece = chunk[start : start + _BYTES_AT_A_TIME]
                    end = 0 if is_read_whole else _end_of_last_event(last, piece)
                    if len(unfinished) + (end or len(piece)) > MESSAGE_BYTES:
                        raise refusal(MESSAGE_TOO_LARGE)
                    if end:
                        check(bytes(unfinished) + piece[:end])
                        unfinished.clear()
                    unfinished += piece[end:]
                    last = piece[-1:]
                    yield piece
                    if len(piece) == _BYTES_AT_A_TIME:  # One read can decompress to enough pieces to block the loop.
                        await asyncio.sleep(0)
        check(bytes(unfinished))

    vars(response).update(aread=aread, aiter_bytes=aiter_bytes)


def _end_of_last_event(before: bytes, piece: bytes) -> int:
    """Return the offset just after the last blank line in `piece`, which ends a server-sent event, or 0 if none.

    `before` is the byte that preceded the piece. A line ends in CR, LF or both.
    """
    text = before + piece
    found = max(text.rfind(pair) for pair in (b"\n\n", b"\r\r", b"\n\r"))
    return 0 if found < 0 else found + 2 - len(before)
