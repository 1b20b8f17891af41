"""Loads a transcript as its latest summary plus the later messages, and chooses which messages to summarize next.

Each summary frees half of the history limit. Until that half fills up, requests only grow at the end, so the provider's
prompt cache keeps working.
"""

from dataclasses import dataclass

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, UserPromptPart
from sqlmodel import Session, col, select

from retinue_activities.transcripts import transcript
from retinue_activities.transcripts.history_limit import (
    BYTES_PER_TOKEN,
    estimate_tokens,
    first_that_fits,
    question_in,
    trim_history,
)
from retinue_registry.common import json_values
from retinue_registry.definitions.agents import HistoryLimit
from retinue_registry.store.content import messages
from retinue_registry.store.sql.tables import SummaryRow

_HEADING = "A summary of the conversation before this point:"
_FIRST_PAGE, _LARGEST_PAGE = 32, 512
_MAX_SUMMARY_TOKENS = 4000
SEGMENT_TOKENS = 50_000
"""The maximum number of tokens to summarize at once, if the history limit counts only messages."""


@dataclass(frozen=True)
class Segment:
    """Consecutive messages that are to be summarized in one request, together with the previous summary."""

    earlier_summary: str | None
    messages: list[ModelMessage]
    last_id: str
    open_question: str | None
    """The user message that the model is still working on where the segment ends. It is kept word for word."""
    max_tokens: int

    @property
    def text(self) -> str:
        """Return the previous summary and the messages as one plain text, for the model that summarizes them.

        Plain text is used because a provider may reject calls to tools that the request does not define.
        """
        earlier, lines = [f"The earlier summary: {self.earlier_summary}"] if self.earlier_summary else [], []
        for entry in transcript.entries(self.messages):
            lines += [f"{entry.role}: {entry.text}"] if entry.text else []
            lines += [f"assistant calls {call.name}: {json_values.dumps(call.args)}" for call in entry.tool_calls]
        return "\n\n".join([*earlier, *(truncate(line, self.max_tokens) for line in lines)])


@dataclass(frozen=True)
class Tail:
    """The end of a transcript: its latest summary, if it has one, and the messages after that summary."""

    summary: SummaryRow | None
    ids: list[str]
    messages: list[ModelMessage]

    def within(self, limit: HistoryLimit) -> tuple[list[ModelMessage], bool]:
        """Return the summary and the newest later messages that fit the limit, to be sent to the model.

        The second value is true if any message that the summary does not cover was left out.
        """
        whole = self._with_question
        room = limit.tokens and max(limit.tokens - estimate_tokens([ModelRequest(self._summary_parts)]), 1)
        first, *rest = trim_history(whole, HistoryLimit(messages=limit.messages, tokens=room))
        assert isinstance(first, ModelRequest)
        return [ModelRequest([*self._summary_parts, *first.parts]), *rest], 1 + len(rest) < len(whole)

    @property
    def whole(self) -> list[ModelMessage]:
        """Return the latest summary, if any, as a user message, followed by all later messages, with no limit applied.

        If a user message was still being answered when the summary was made, it is repeated right after the summary.
        """
        return [ModelRequest(self._summary_parts), *self._with_question] if self.summary else self.messages

    def next_segment(self, limit: HistoryLimit, max_tokens: int) -> Segment | None:
        """Return the oldest messages not yet summarized, or `None` if all fit `limit` or they cannot be split.

        The segment ends where the remaining messages fill at most half of the limit, if possible just before a user
        message. It ends earlier if it would exceed `max_tokens`, and never between a tool call and its result.
        """
        if not self.within(limit)[1]:
            return None
        cuts = [
            at for at, one in enumerate(self.messages) if at and (isinstance(one, ModelResponse) or question_in(one))
        ]
        if not cuts:
            return None
        half = first_that_fits(
            self.messages, limit.messages and limit.messages // 2, limit.tokens and limit.tokens // 2
        )
        wanted = next((at for at in cuts if at >= half and question_in(self.messages[at])), None)
        wanted = wanted or next((at for at in cuts if at >= half), cuts[-1])
        longest = len(self.messages) - first_that_fits(self.messages[::-1], None, max_tokens)
        end = max((at for at in cuts if at <= min(wanted, longest)), default=cuts[0])
        asked = (question_in(one) for one in reversed(self._with_question[: end - len(self.messages)]))
        question = None if question_in(self.messages[end]) else next(filter(None, asked))
        text = "\n".join(map(transcript.text_of, question.parts)) if question else None
        return Segment(
            self.summary.text if self.summary else None, self.messages[:end], self.ids[end - 1], text, max_tokens
        )

    @property
    def _with_question(self) -> list[ModelMessage]:
        """Return the messages, preceded by the user message that was still being answered when the summary was made."""
        question = self.summary.question if self.summary else None
        return self.messages if question is None else [ModelRequest([UserPromptPart(question)]), *self.messages]

    @property
    def _summary_parts(self) -> list[UserPromptPart]:
        return [UserPromptPart(f"{_HEADING}\n{self.summary.text}")] if self.summary else []


def load(session: Session, head: str | None, only: list[str] | None = None) -> Tail:
    """Load the latest summary before the message with the id `head`, and the later messages up to and including `head`.

    With no summary, all messages are loaded. `only` restricts the choice to summaries that end at these message ids.
    """
    ids, found, count = list[str](), list[ModelMessage](), _FIRST_PAGE
    while head:
        rows = messages.newest(session, head, count)
        wanted = [row.id for row in rows if only is None or row.id in only]
        by_id = {
            one.message_id: one
            for one in session.exec(select(SummaryRow).where(col(SummaryRow.message_id).in_(wanted)))
        }
        start = max(
            (at + 1 for at, row in enumerate(rows) if row.id in by_id and (ids or row is not rows[-1])), default=0
        )
        ids[:0], found[:0] = [row.id for row in rows[start:]], transcript.parse(row.body for row in rows[start:])
        if start:
            return Tail(by_id[rows[start - 1].id], ids, found)
        head, count = rows[0].parent_id, min(4 * count, _LARGEST_PAGE)
    return Tail(None, ids, found)


def max_summary_tokens(limit: HistoryLimit) -> int:
    """Return the maximum length of a summary in tokens: a quarter of the token limit, up to a fixed maximum."""
    return min(max(limit.tokens // 4, 1) if limit.tokens else _MAX_SUMMARY_TOKENS, _MAX_SUMMARY_TOKENS)


def truncate(text: str, tokens: int) -> str:
    """Shorten the text to about this many tokens. A shortened text ends with an ellipsis."""
    if len(encoded := text.encode()) <= (size := tokens * BYTES_PER_TOKEN):
        return text
    return f"{encoded[: max(size - 3, 0)].decode(errors='ignore')}…"
