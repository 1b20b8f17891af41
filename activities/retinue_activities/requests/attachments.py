"""Chooses which files go with a request to a model, and adds them to its messages.

The transcript holds only the files' handles. A file is attached when a message mentions its handle.
"""

import asyncio
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cachetools import LRUCache
from pydantic_ai.messages import BinaryContent, ModelMessage, ModelRequest, ModelResponse, UserContent, UserPromptPart
from pydantic_ai.models import Model
from sqlmodel import Session

from retinue_activities.transcripts.transcript import last_response_metadata, text_of, with_metadata
from retinue_registry.common.limits import FILES_AT_ONCE, MIB, RUN_FILE_BYTES
from retinue_registry.records.files import FileInfo, handles_in
from retinue_registry.store.content import files

_METADATA_KEY = "retinue_refused_files"
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/x-sh")
_TEXT_BYTES = 1 * MIB
# These sizes are before Base64 encoding. After encoding, Anthropic accepts 5 MB for a picture and 32 MB for a request,
# and Gemini accepts 20 MB for a request.
_PICTURE_BYTES = {"anthropic": 5 * MIB * 3 // 4, "bedrock": 3_750_000}
_REQUEST_BYTES = {"google": 14_000_000, "google-cloud": 14_000_000}
_MAX_MENTIONED = 200
_TRIED_ALONE = 3
_CACHED_BYTES = 64 * MIB
_LARGE_REQUEST_BYTES, _LARGE_REQUESTS_AT_ONCE = 4 * MIB, 4


@dataclass(frozen=True)
class Attachments:
    """The files that a request's messages mention, and which of them one model is sent."""

    model: Model
    mentioned: list[FileInfo]
    """The files that the messages mention, with the most recently mentioned file last."""
    new: frozenset[str]
    """The handles that the last message mentions."""
    refused: Mapping[str, list[str]] = field(default_factory=dict)
    """For each model, the handles that it has refused in this conversation and that were not mentioned again."""

    @classmethod
    def read(cls, session: Session, lineage: str, history: Sequence[ModelMessage], model: Model) -> "Attachments":
        """Look up the files whose handles (ids in text) occur in the history's user messages and tool results.

        Only the 200 most recently mentioned handles are looked up, among the files linked to `lineage`, which
        identifies the run's conversation. The result also has the files that models refused in earlier turns.
        """
        handles = list(
            dict.fromkeys(handle for message in reversed(history) for handle in _handles_in_message(message)[::-1])
        )
        refused = last_response_metadata(history, _METADATA_KEY)
        found = files.linked(session, lineage, handles[:_MAX_MENTIONED][::-1])
        new = frozenset(_handles_in_message(history[-1]))
        return cls(model, found, new, {key: [one for one in own if one not in new] for key, own in refused.items()})

    @cached_property
    def left_out(self) -> dict[str, str]:
        """Map the handle of each mentioned file whose content is not sent to the model to the reason.

        If the request has no room for all files, the most recently mentioned files get the room.
        """
        room, slots, reasons = _REQUEST_BYTES.get(self.model.system, RUN_FILE_BYTES + 2 * MIB), FILES_AT_ONCE, {}
        for info in reversed(self.mentioned):
            if reason := self._why_unsendable(info) or ((info.size > room or not slots) and "there is no room for it"):
                reasons[info.handle] = reason
            else:
                room, slots = room - info.size, slots - 1
        return reasons

    @property
    def shown(self) -> list[FileInfo]:
        """Return the files whose content is sent to the model."""
        return [info for info in self.mentioned if info.handle not in self.left_out]

    @property
    def notes(self) -> dict[str, str]:
        """Map each file's handle to the text that describes the file to the model."""
        return {info.handle: _describe(info, self.left_out.get(info.handle)) for info in self.mentioned}

    def with_fewer_files(self) -> Iterator["Attachments"]:
        """Yield copies that leave out different sets of files, to try in order after the provider rejects a request.

        No provider reliably says which file it rejected, or even that a file was the cause.
        """
        shown = [info.handle for info in self.shown]
        new, old = [one for one in shown if one in self.new], [one for one in shown if one not in self.new]
        all_but_one = ([other for other in shown if other != one] for one in new[::-1][:_TRIED_ALONE])
        tries = [old, *([one] for one in new), *all_but_one, new, shown]
        for handles in dict.fromkeys(tuple(one) for one in tries if one):
            own = [*self.refused.get(self._key, []), *handles][-_MAX_MENTIONED:]
            yield replace(self, refused={**self.refused, self._key: own})

    def saved_on(self, response: ModelResponse) -> ModelResponse:
        """Return the response with the handles of the files that providers have refused in its metadata.

        Later turns read that metadata, and leave those files out.
        """
        return with_metadata(response, _METADATA_KEY, self.refused)

    def added_to(self, messages: list[ModelMessage], contents: Mapping[str, UserContent]) -> list[ModelMessage]:
        """Return the messages with each file's description and content added to the first message that mentions it.

        `contents` maps a file's handle to its content. A file that is not in `contents` gets only its description.
        Using the first mention keeps the start of the request the same from turn to turn, which prompt caches need.
        """
        notes, result = self.notes, []
        for message in messages:
            content: list[Any] = []
            for handle in _handles_in_message(message) if notes else []:
                if note := notes.pop(handle, None):
                    content += [note, contents[handle]] if handle in contents else [note]
            parts: Any = [*message.parts, UserPromptPart(content)]
            result.append(replace(message, parts=parts) if content else message)
        return result

    @property
    def _key(self) -> str:
        return f"{self.model.system}:{self.model.model_name}"

    def _why_unsendable(self, info: FileInfo) -> str | None:
        """Return why the model cannot be sent this file however much room there is, or `None` if it can be sent."""
        profile: Mapping[str, Any] = self.model.profile
        if info.handle in self.refused.get(self._key, ()):
            return "your provider refused it"
        if is_text(info):
            return "it is too long" if info.size > _TEXT_BYTES else None
        kind = "image" if info.is_picture else "document" if info.media_type == "application/pdf" else None
        types = profile.get(f"supported_{kind}_media_types") or [info.media_type]
        if not (kind and profile.get(f"supports_{kind}_input") is not False and info.media_type in types and info.size):
            return "you cannot read this type"
        is_too_large = info.is_picture and info.size > _PICTURE_BYTES.get(self.model.system, RUN_FILE_BYTES)
        return "it is too large for you" if is_too_large else None


def mentions_files(history: Sequence[ModelMessage]) -> bool:
    """Return whether any user message or tool result in the history contains a file's handle."""
    return any(map(_handles_in_message, history))


def is_text(info: FileInfo) -> bool:
    return info.media_type.startswith(_TEXT_TYPES) or info.media_type.endswith(("+json", "+xml"))


def _handles_in_message(message: ModelMessage) -> list[str]:
    """Return the file handles in a user message or in tool results. Handles in a model's response are ignored."""
    parts = message.parts if isinstance(message, ModelRequest) else []
    return [handle for part in parts for handle in handles_in(text_of(part))]


def _describe(info: FileInfo, left_out_because: str | None) -> str:
    """Return the text that tells the model a file's name, type and size, and whether its content follows."""
    name = json.dumps(info.name, ensure_ascii=False)
    about = f"The file {info.handle} is {name} ({info.media_type}, {info.size:,} bytes)."
    if left_out_because:
        return f"{about} Its content is left out, because {left_out_because}. You can still pass its handle on."
    return f"{about} Its content follows."


class FileCache:
    """A worker's cache of file contents. It also limits how many requests with large files are sent at once."""

    def __init__(self) -> None:
        self._cache: LRUCache[str, bytes] = LRUCache(_CACHED_BYTES, len)
        self._lock = threading.Lock()
        self._large_requests = asyncio.Semaphore(_LARGE_REQUESTS_AT_ONCE)

    def limit_large_requests(self, shown: Sequence[FileInfo]) -> AbstractAsyncContextManager[object]:
        """Return a context manager that limits how many requests with large files are in flight at once.

        `shown` has the files that this request sends. If they are small in total, the context manager does nothing. A
        request holds several copies of each file in memory while it is encoded and sent.
        """
        return self._large_requests if sum(info.size for info in shown) > _LARGE_REQUEST_BYTES else nullcontext()

    def read(self, session: Session, shown: Sequence[FileInfo]) -> dict[str, UserContent]:
        """Map each file's handle to its content as a model takes it. Files that are not cached are loaded."""
        return {info.handle: _as_content(info, self._bytes(session, info)) for info in shown}

    def _bytes(self, session: Session, info: FileInfo) -> bytes:
        with self._lock:
            data = self._cache.get(info.id)
        if data is None:
            data = files.load(session, info).data
            with self._lock:
                self._cache[info.id] = data
        return data


def _as_content(info: FileInfo, data: bytes) -> UserContent:
    """Return a text file as a string, with a warning if it could not be decoded, and any other file as bytes."""
    if is_text(info):
        text = data.decode(json.detect_encoding(data), errors="replace")
        if "\ufffd" in text:
            return f"(The file is not UTF-8, so each \ufffd is a character that could not be read. Say so.)\n{text}"
        return text if text.strip() else "(no text)"
    return BinaryContent(data, media_type=info.media_type, identifier=info.handle)
