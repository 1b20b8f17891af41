"""Presents a run as a chat completion, or as the chunks of a streamed chat completion."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from openai.types import CompletionUsage
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessage, chat_completion_chunk
from openai.types.chat.chat_completion import Choice

from retinue._http.common.refusals import openai_error
from retinue._http.protocols.exposed import Exposed, id_and_status
from retinue._http.protocols.stream_text import PREAMBLE_CHARACTERS, StreamText
from retinue._operations import reading
from retinue_activities.runtime.user_code import detach
from retinue_registry.common import limits
from retinue_registry.common.errors import RetinueError
from retinue_registry.records.runs import Run


@dataclass(frozen=True)
class Reply:
    """Builds the response to one chat completion request from the run that the request started."""

    served: Exposed
    run_id: str
    model: str
    created: int = field(default_factory=lambda: int(time.time()))

    async def result(self) -> Run:
        """Wait until the run ends or pauses for an approval, and return the run."""
        return await self.served.app.runs.get(self.run_id).result(until="paused")

    async def completion(self, run: Run) -> dict[str, Any]:
        message = ChatCompletionMessage(role="assistant", content=self.served.words_for(run), refusal=None)
        choice = Choice(index=0, message=message, finish_reason=await self._finish_reason(run), logprobs=None)
        whole = ChatCompletion(**self._head, object="chat.completion", choices=[choice], usage=self._usage(run))
        return {**whole.to_dict(), "retinue": id_and_status(run)}

    def failure(self, run: Run) -> dict[str, Any]:
        """Return the error body, in OpenAI's format, for a run that ended with an error."""
        error = {"message": self.served.words_for(run), "type": "run_error", "param": None}
        return {"error": {**error, "code": run.error and run.error.code}, "retinue": id_and_status(run)}

    async def stream_text(self) -> StreamText:
        """Return a buffer for the run's streamed text, set to hold back text that may not be part of the answer."""
        run = await reading.run_row(self.served.app._engine, self.run_id)
        definition = await reading.definition_of(self.served.app._engine, run)
        if definition.kind == "flow" or run.output_schema is not None or definition.output_schema is not None:
            return StreamText(limits.REPLY_BYTES)  # Hold back all JSON, because validation may change or reject it.
        return StreamText(PREAMBLE_CHARACTERS if definition.tools or definition.callable_agents else 0)

    async def chunks(self, text: StreamText, known: int, include_usage: bool) -> AsyncGenerator[str]:
        """Yield the data of each server-sent event of a streamed chat completion, in OpenAI's format.

        `text` buffers the run's text. `known` is the id of the run's last event at the time when the request arrived.
        `include_usage` adds a last chunk with the token counts.
        """
        usage: dict[str, Any] = {"usage": None} if include_usage else {}
        pieces = asyncio.Queue[str | None]()
        following = detach(self.served.answering(self.run_id, self._follow(text, known, pieces.put_nowait)))
        following.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            yield self._chunk({"role": "assistant", "content": ""}, **usage)
            while piece := await pieces.get():
                yield self._chunk({"content": piece}, **usage)
            if (run := following.result()).error:
                yield json.dumps(self.failure(run))
                return
            yield self._chunk({}, await self._finish_reason(run), retinue=id_and_status(run), **usage)
        except RetinueError as error:
            yield json.dumps({**openai_error(error.findings, 500), "retinue": {"run_id": self.run_id}})
            return
        finally:
            following.cancel()
        if include_usage:
            yield self._chunk(None, usage=self._usage(run), retinue=id_and_status(run))
        yield "[DONE]"

    async def _follow(self, text: StreamText, known: int, send: Callable[[str], None]) -> Run:
        """Pass the run's text to `send` piece by piece, and return the run when it ends or waits for an approval.

        `known` is the id of the run's last event when the request arrived. Text from earlier events is held in the
        buffer `text` until that event is reached, because one of those events may reset the text.
        """
        async for event in self.served.app.runs.get(self.run_id).events():
            if event.kind == "approval.requested":
                text.leave_turn()
                break
            text.note(event)
            if event.id >= known and (piece := text.next_piece()):
                send(piece)
        if (run := await self.result()).error is None:
            if piece := text.up_to(self.served.words_for(run)):
                send(piece)
        elif await reading.has_called_tools(self.served.app._engine, self.run_id):
            await self.served.mark_unanswered(self.run_id)  # The stream's status was 200, so its client may retry.
        return run

    async def _finish_reason(self, run: Run) -> Literal["stop", "length"]:
        last = await reading.last_response(self.served.app._engine, run.id)
        return "length" if run.status.ended and last and last.details.get("finish_reason") == "length" else "stop"

    @property
    def _head(self) -> dict[str, Any]:
        return {"id": f"chatcmpl-{self.run_id}", "created": self.created, "model": self.model}

    def _chunk(self, delta: dict[str, Any] | None, finish_reason: Any = None, **fields: Any) -> str:
        said = chat_completion_chunk.ChoiceDelta(**delta or {})
        choices = (
            [] if delta is None else [chat_completion_chunk.Choice(index=0, delta=said, finish_reason=finish_reason)]
        )
        chunk = ChatCompletionChunk(**self._head, object="chat.completion.chunk", choices=choices, **fields)
        return json.dumps(chunk.to_dict())

    def _usage(self, run: Run) -> CompletionUsage | None:
        """Return the token usage of the run's whole tree, or `None` for the role `user`, who may not see usage."""
        if self.served.who.role == "user":
            return None
        read, written = run.tree_usage.input_tokens, run.tree_usage.output_tokens
        return CompletionUsage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)
