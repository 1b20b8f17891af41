"""`app.runs`: finding runs, and acting on one or on many."""

import builtins
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, Unpack, overload

from retinue._client.handle import RunHandle
from retinue._client.options import ResumeManyOptions, ResumeOptions, RunFilters
from retinue._engine.engine import Engine
from retinue._operations.bulk import ManyRunsRequest
from retinue._operations.resuming import ResumeManyRequest, ResumeRequest, Version, resume_many
from retinue._operations.runs import PruneRequest, cancel_many, list_runs, prune_runs
from retinue_registry.common.errors import RetinueError
from retinue_registry.records.approvals import Actor
from retinue_registry.records.base import build_request
from retinue_registry.records.filters import RunFilter
from retinue_registry.records.runs import ActionResult, RepeatedCall, ResumeResult, Run
from retinue_registry.records.scores import Score
from retinue_registry.records.transcripts import SentRequest


class Runs:
    """Finding runs, and acting on one or on many."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def get(self, id: str) -> RunHandle:
        """A handle to any run, root or child. An unknown id is refused when the handle is used."""
        return RunHandle(self._engine, id)

    async def list(
        self, *, after: str | None = None, limit: int = 20, children: bool = True, **filters: Unpack[RunFilters]
    ) -> builtins.list[Run]:
        """The runs that match, newest first. `after` is the last id of the previous page."""
        return await list_runs(self._engine, build_request(RunFilter, filters), after, limit, children=children)

    async def cancel(
        self,
        *,
        by: Actor | str | None = None,
        dry_run: bool = False,
        on_result: Callable[[ActionResult], object] | None = None,
        **filters: Unpack[RunFilters],
    ) -> builtins.list[ActionResult]:
        """Cancel the runs that match, oldest first. `on_result` is called as each is done."""
        request = build_request(ManyRunsRequest, {**filters, "dry_run": dry_run})
        return await (await cancel_many(self._engine, request, by)).run(on_result)

    @overload
    async def resume(
        self,
        id: str,
        *,
        version: Version | None = None,
        by: Actor | str | None = None,
        **options: Unpack[ResumeOptions],
    ) -> RunHandle: ...

    @overload
    async def resume(
        self, id: str, *, dry_run: Literal[True], version: Version | None = None, **options: Unpack[ResumeOptions]
    ) -> builtins.list[RepeatedCall]: ...

    @overload
    async def resume(
        self,
        id: None = None,
        *,
        version: int | None = None,
        by: Actor | str | None = None,
        dry_run: bool = False,
        on_result: Callable[[ResumeResult], object] | None = None,
        **options: Unpack[ResumeManyOptions],
    ) -> builtins.list[ResumeResult]: ...

    async def resume(
        self,
        id: str | None = None,
        *,
        version: Version | None = None,
        by: Actor | str | None = None,
        dry_run: bool = False,
        on_result: Callable[[ResumeResult], object] | None = None,
        **options: Unpack[ResumeManyOptions],
    ) -> RunHandle | builtins.list[ResumeResult] | builtins.list[RepeatedCall]:
        """Resume one run, as `RunHandle.resume` does; or, with no id, the runs that match, oldest first.

        With an id, `dry_run` only lists the finished tool calls that may run again.
        With no id, `version` is a filter and `to_version` moves flows. Only `concurrency` new runs work at once,
        by default 10.
        """
        if id is None:
            request = build_request(ResumeManyRequest, {**options, "version": version, "dry_run": dry_run})
            return await (await resume_many(self._engine, request, by)).run(on_result)
        changes: dict[str, Any] = {**options}
        changes["version"] = changes.pop("to_version", None) or version
        changes.pop("concurrency", None)
        if changes.keys() - ResumeRequest.model_fields.keys():
            raise RetinueError("invalid_input", "Filters are for many runs. Leave out them or the id.")
        handle = self.get(id)
        return await (handle.repeated_calls(**changes) if dry_run else handle.resume(**changes, by=by))

    async def request(self, id: str, turn: int | None = None) -> SentRequest:
        """As `RunHandle.request` does."""
        return await self.get(id).request(turn)

    async def fork(
        self,
        id: str,
        turn: int,
        *,
        version: Version | None = None,
        label: str | None = None,
        live: bool = False,
        by: Actor | str | None = None,
    ) -> RunHandle:
        """As `RunHandle.fork` does."""
        return await self.get(id).fork(turn, version=version, label=label, live=live, by=by)

    async def score(
        self, id: str, value: float, *, name: str = "quality", comment: str | None = None, by: Actor | str | None = None
    ) -> Score:
        """As `RunHandle.score` does."""
        return await self.get(id).score(value, name=name, comment=comment, by=by)

    async def prune(
        self, older_than: timedelta | float | str | None = None, *, dry_run: bool = False, **filters: Unpack[RunFilters]
    ) -> int:
        """Remove the ended trees that match, and that ended longer ago than this. Returns how many were removed."""
        request = build_request(PruneRequest, {**filters, "older_than": older_than, "dry_run": dry_run})
        return await prune_runs(self._engine, request)
