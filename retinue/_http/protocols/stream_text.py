"""Decides which of a run's text is safe to stream to a client that cannot take back text it has received."""

from retinue_registry.common.errors import RetinueError
from retinue_registry.records.runs import Event

PREAMBLE_CHARACTERS = 200
"""Text shorter than this is held back, because it may be only the model's introduction to a tool call."""

_BREAK = "\n\n"


class StreamText:
    """Buffers the text that a run streams, and tracks how much of the text the client has been sent."""

    def __init__(self, held_back: int) -> None:
        """Hold back each turn's text until it has `held_back` characters, or is known to be the final answer."""
        self._held_back = held_back
        self._turn = 0
        self._text = ""
        self._sent = ""
        """The text of the current turn that the client has been sent."""
        self._has_sent = False

    def note(self, event: Event) -> None:
        """Update the buffer from a `text.delta` or `text.reset` event. Other events are ignored."""
        if event.kind not in ("text.delta", "text.reset"):
            return
        if event.details["turn"] != self._turn:
            self._turn, self._text, self._sent = event.details["turn"], "", ""
        self._text = self._text + event.details["text"] if event.kind == "text.delta" else ""

    def next_piece(self) -> str:
        """Return the buffered text that can be sent now, which may be empty.

        A retried model request is invisible to the client as long as it repeats the text that was already sent. If the
        new text differs, this method raises `stream_restarted`.
        """
        is_behind = self._sent.startswith(self._text)
        return "" if is_behind or (len(self._text) < self._held_back and not self._sent) else self.up_to(self._text)

    def leave_turn(self) -> None:
        """Forget which text of the model's current turn was sent, so that the next text is sent as a new paragraph."""
        self._sent = ""

    def up_to(self, text: str) -> str:
        """Return the part of `text`, the model's whole text so far in this turn, that the client has not been sent.

        That part then counts as sent. It starts with a paragraph break if it follows an earlier turn's text. Raises
        `stream_restarted` if `text` does not start with what was already sent in this turn.
        """
        if not text.startswith(self._sent):
            message = (
                "The model began its answer anew, so discard what was sent. Repeat the request to get the new one."
            )
            raise RetinueError("stream_restarted", message)
        piece = (_BREAK if self._has_sent and not self._sent else "") + text[len(self._sent) :]
        self._sent, self._has_sent = text, True
        return piece
