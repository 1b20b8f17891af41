"""What both protocols share: which names a caller is served, starting their runs, and wording how those stand."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from retinue._http.api import own_runs
from retinue._http.common.access import Principal
from retinue._http.common.current_app import App
from retinue._http.common.principals import ViewerOrUser
from retinue._operations import reading
from retinue._operations.starting import client_attempt, id_for_key, launch, mark_unanswered, record_run
from retinue_activities.app.start_requests import StartRequest
from retinue_activities.runtime.log import logging_failure
from retinue_activities.runtime.user_code import detach
from retinue_registry.common.errors import CompilationError, RetinueError
from retinue_registry.common.field_errors import parse
from retinue_registry.definitions.references import CallableAgentReference, split_reference
from retinue_registry.expressions.filters import as_text
from retinue_registry.records.base import build_request
from retinue_registry.records.runs import Run, RunError, RunStatus, without_message
from retinue_registry.sources import AgentVersion

T = TypeVar("T")

_KEY_IN_USE = "This Idempotency-Key was sent with another request before. Send a new key."


@dataclass(frozen=True)
class Exposed:
    """The exposed agents and flows, as one caller reaches them."""

    app: App
    who: Principal
    names: Sequence[str]
    stopping: asyncio.Event
    """This is set when the server is about to stop."""

    @property
    def references(self) -> list[str]:
        """A user's may be pinned."""
        if self.who.role != "user":
            return list(self.names)
        return [one for one in self.who.agents if split_reference(one)[0] in self.names]

    async def find(self, reference: str) -> AgentVersion | None:
        if (reference if self.who.role == "user" else split_reference(reference)[0]) not in self.references:
            return None
        try:
            wanted = parse(CallableAgentReference, reference)
        except CompilationError:
            return None
        return await self.app._engine.registry.catalog.find(wanted)

    async def all(self) -> dict[str, AgentVersion]:
        """By reference. A name that nothing has yet is left out."""
        return {one: found for one in self.references if (found := await self.find(one))}

    def require_operator(self) -> None:
        if self.who.role == "viewer":
            raise RetinueError("forbidden", f"{self.who.name} has the role viewer, and this needs operator.")

    def user_for(self, asked: str | None) -> str:
        """For whom a run is. The role `user` runs only as itself, whatever its front end sends."""
        return self.who.name if self.who.role == "user" else asked or self.who.name

    async def start(self, fields: dict[str, Any], *, key: str | None = None, is_retry: bool = False) -> str:
        """Start a run, or find the one that this request repeats. With a `key`, that alone decides."""
        self.require_operator()
        who, engine = self.who, self.app._engine
        owner = {"tenant": who.tenant, "user": self.user_for(fields.get("user"))}
        run_id = await id_for_key(engine, who.tenant, who.name, key) if key else None
        request = build_request(StartRequest, {**fields, **owner, "id": run_id})
        if who.role == "user":
            own_runs.check_start(who, request)
        attempt = None if key else client_attempt(request, who.name, is_retry)
        recording = detach(record_run(engine, request, who.name, attempt=attempt, strict=True))

        async def note_unanswered_once_recorded() -> None:
            await self.mark_unanswered((await recording)[0].id)

        try:
            run, budget = await asyncio.shield(recording)
            # A worker will start a recorded run. Without a key, an error would only invite a second run.
            with nullcontext() if key else suppress(RetinueError):
                await launch(engine, run, budget)
        except RetinueError as error:
            raise (RetinueError(error.code, _KEY_IN_USE) if error.code == "run_id_conflict" else error) from None
        except asyncio.CancelledError:
            detach(note_unanswered_once_recorded())
            raise
        return run.id

    async def answering(self, run_id: str, work: Coroutine[Any, Any, T]) -> T:
        """Do the work that answers a request. If it is cut short, the next equal request gets this run."""
        working, stopping = detach(work), detach(self.stopping.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise RetinueError(
                    "server_stopping", f"This server is stopping. Repeat the request: '{run_id}' goes on."
                )
            return working.result()
        except BaseException:
            await asyncio.shield(detach(self.mark_unanswered(run_id)))
            raise
        finally:
            working.cancel()
            stopping.cancel()

    async def mark_unanswered(self, run_id: str) -> None:
        with logging_failure("Noting that a client has gone"):
            await mark_unanswered(self.app._engine, run_id)

    async def run(self, run_id: str) -> Run:
        """A root of an exposed name, without its callees."""
        names = [split_reference(one)[0] for one in self.references]
        return await reading.root_without_callees(self.app._engine, run_id, names)

    def error_of(self, run: Run) -> RunError | None:
        return without_message(run.error) if self.who.role == "user" else run.error

    def words_for(self, run: Run) -> str:
        """The answer; or else a line that says why there is none."""
        if error := self.error_of(run):
            return f"The run '{run.id}' ended as {run.status.value}. What its tools did stays done. {error.message}"
        if run.status is RunStatus.AWAITING_APPROVAL:
            return f"The run '{run.id}' waits for a person's approval, and goes on once that is given."
        return as_text(run.output) if run.status.ended else f"The run '{run.id}' is still running."


def id_and_status(run: Run) -> dict[str, str]:
    return {"run_id": run.id, "status": run.status.value}


async def _exposed(request: Request, app: App, who: ViewerOrUser) -> Exposed:
    return Exposed(app, who, request.app.state.exposed, request.app.state.stopping)


Served = Annotated[Exposed, Depends(_exposed)]
