"""A handle to one run. It reads the record, so it works from any process, and after Temporal has forgotten."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Literal, Unpack

from retinue._client.options import ResumeOptions
from retinue._client.typed_output import typed
from retinue._engine.engine import Engine
from retinue._operations.forking import ForkRequest, fork_run
from retinue._operations.imports import preload
from retinue._operations.resuming import ResumeRequest, Version, repeated_calls, resume_run
from retinue._operations.runs import cancel_run, score_run
from retinue._operations.waiting import through_outages, wait_for_run, waiting_for
from retinue_registry.common.errors import DatabaseUnavailable
from retinue_registry.common.limits import check_page_size
from retinue_registry.records.approvals import Actor
from retinue_registry.records.base import build_request
from retinue_registry.records.files import File, FileInfo
from retinue_registry.records.runs import Event, RepeatedCall, Run, RunContext, RunStatus
from retinue_registry.records.scores import NewScore, Score
from retinue_registry.records.transcripts import Message, SentRequest
from retinue_registry.store.content import files, messages
from retinue_registry.store.sql.tables import RunRow
from retinue_registry.store.tree import events, run_state, streaming, views
from retinue_registry.store.tree.snapshots import RunSnapshot

_EVENTS_PER_PAGE = 200
_MESSAGES_PER_PAGE = 20


class RunHandle:
    """A way to follow and act on one run, from any process. `app.start` and `app.runs.get` give one."""

    def __init__(self, engine: Engine, id: str, output_type: type | None = None) -> None:
        self.id = id
        self._output_type = output_type
        self._engine = engine
        self._database = engine.database

    def __repr__(self) -> str:
        return f"RunHandle({self.id!r})"

    async def show(self, *, most_items: int | None = None) -> Run:
        """The run and its call tree, as they are now.

        Of a `for_each` with more than `most_items`, only that many unfinished items are loaded, with their runs.
        """
        check_page_size(most_items)
        return await self._database.read(views.run_tree, self.id, self._engine.settings.links(), most_items)

    async def context(self) -> RunContext:
        """Its input, user and metadata, and its tree's budget and spend."""
        return await self._database.read(views.context_of, self.id)

    async def result(self, until: Literal["ended", "paused"] = "ended") -> Run:
        """Wait for the run's end or, with `until="paused"`, also for it to need a person."""
        return typed(await wait_for_run(self._engine, self.id, until), self._output_type)

    async def events(self, *, follow: bool = True, after: int = 0) -> AsyncIterator[Event]:
        """The run's events, after the one with this id: up to its end or, without `follow`, those so far.

        A root's text comes as `text.delta` events. A `text.reset` takes back those of its turn so far.
        """

        async def read() -> tuple[RunRow, list[Event]]:
            return await self._database.read(
                lambda session: (
                    views.require(session, self.id),
                    events.after(session, self.id, after, _EVENTS_PER_PAGE),
                )
            )

        async def next_page() -> tuple[RunRow, list[Event]]:
            return await (through_outages(self._engine, "run", self.id, read) if follow else read())

        def has_more(run: RunSnapshot) -> bool:
            return run.last_event_id > after or RunStatus(run.status).ended

        with waiting_for(self._engine, self.id, follows_text=follow) as waiter:
            row, page = await next_page()
            if follow and row.outcome is None and row.parent_id is None:
                # The monitor tries again. A process that may only read gets each turn's text in one piece.
                with suppress(DatabaseUnavailable):
                    await self._database.write(streaming.watch, self.id)
            while True:
                for event in page:
                    after = event.id
                    yield event
                if len(page) < _EVENTS_PER_PAGE:
                    if row.outcome or not follow:
                        return
                    await waiter.until(has_more)
                row, page = await next_page()

    async def transcript(self, *, last: int | None = None) -> list[Message]:
        """What the run's model was sent, and what it answered: all of it, or the `last` so many entries."""
        if last is None:
            return [message async for message in self.messages()]
        check_page_size(last)
        head = (await self._database.read(views.require, self.id)).head
        return (await self._read_transcript(head, last))[-last:] if head else []

    async def messages(self) -> AsyncIterator[Message]:
        """The transcript's entries, oldest first, loaded a few at a time."""
        if head := (await self._database.read(views.require, self.id)).head:
            for page_head in await self._database.read(messages.page_heads, head, _MESSAGES_PER_PAGE):
                for message in await self._read_transcript(page_head, _MESSAGES_PER_PAGE):
                    yield message

    async def files(self, handles: Sequence[str] | None = None, *, limit: int = 100) -> list[FileInfo]:
        """The newest files of its tree or conversation, oldest first; or those of these handles that work there."""
        check_page_size(limit)
        return await self._database.read(
            lambda session: files.linked(session, run_state.read(session, self.id).tree.lineage, handles, limit)
        )

    async def file(self, handle: str) -> File:
        """A file of its tree or conversation, such as one whose handle is in the output."""
        if not (found := await self.files([handle])):
            raise files.unknown_file(handle)
        return await self._database.read(files.load, found[0])

    async def request(self, turn: int | None = None) -> SentRequest:
        """What the model was sent on a turn, by default the last, after any trimming."""
        await preload("retinue_activities.model.sent_requests")
        from retinue_activities.model import sent_requests

        return await self._database.read(sent_requests.read, self.id, turn)

    async def fork(
        self,
        turn: int,
        *,
        version: Version | None = None,
        label: str | None = None,
        live: bool = False,
        by: Actor | str | None = None,
    ) -> "RunHandle":
        """Start a new root with the transcript before this turn. It is a trial, unless `live` lets its tools run.

        It has the run's own definition and labels, unless `version` or `label` chooses others.
        """
        request = build_request(ForkRequest, {"turn": turn, "version": version, "label": label, "live": live})
        return RunHandle(self._engine, await fork_run(self._engine, self.id, request, by), self._output_type)

    async def resume(
        self, *, version: Version | None = None, by: Actor | str | None = None, **options: Unpack[ResumeOptions]
    ) -> "RunHandle":
        """Go on with a root that did not complete, as a new run. A second resume returns the first.

        Args:
            version: Moves a flow to another version. Its finished steps stay finished.
            from_step: Runs this step of a flow, and all after it, again.
            failed_items: Runs the items that failed again, and the steps after their `for_each`.
            budget: New limits. What was spent stays spent.
            by: Who resumes it, for the audit log. Defaults to the logged-in user.
        """
        request = build_request(ResumeRequest, {**options, "version": version})
        return RunHandle(self._engine, await resume_run(self._engine, self.id, request, by), self._output_type)

    async def repeated_calls(
        self, *, version: Version | None = None, **options: Unpack[ResumeOptions]
    ) -> list[RepeatedCall]:
        """Return the finished tool calls that a resume with these options may run again. This changes nothing."""
        return await repeated_calls(
            self._engine, self.id, build_request(ResumeRequest, {**options, "version": version})
        )

    async def score(
        self, value: float, *, name: str = "quality", comment: str | None = None, by: Actor | str | None = None
    ) -> Score:
        """Record a score from 0 to 1, in place of this scorer's earlier one with this name. `context()` has them."""
        request = build_request(NewScore, {"value": value, "name": name, "comment": comment})
        return await score_run(self._engine, self.id, request, by)

    async def cancel(self, *, by: Actor | str | None = None) -> None:
        """Cancel the run and everything open under it. With no server running, that happens when one is."""
        await cancel_run(self._engine, self.id, by)

    async def _read_transcript(self, head: str, count: int) -> list[Message]:
        await preload("retinue_activities.transcripts.transcript")
        from retinue_activities.transcripts import transcript

        return await self._database.read(transcript.read, head, count)
