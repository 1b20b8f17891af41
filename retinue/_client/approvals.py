"""`app.approvals`: the inbox. It needs only the database, so a decision holds while all else is down."""

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from retinue._client.options import ApprovalFilters
from retinue._engine.engine import Engine
from retinue._operations.approvals import (
    ApproveManyRequest,
    ApproveRequest,
    RejectManyRequest,
    RejectRequest,
    count_approvals,
    decide,
    decide_many,
    list_approvals,
)
from retinue_registry.common.field_errors import parse
from retinue_registry.common.limits import FILTER_CHARACTERS, check_cursor, check_length, check_page_size
from retinue_registry.records.approvals import (
    Actor,
    Approval,
    ApprovalFilter,
    ApprovalOrder,
    ApprovalStatus,
    AuditEntry,
    Remember,
    StandingRule,
    as_actor,
)
from retinue_registry.records.base import build_request
from retinue_registry.records.runs import ActionResult
from retinue_registry.store.approvals import audit, inbox, rules


class Approvals:
    """Reads and decides approvals. `by` is a name, or an `Actor` with groups. It defaults to the logged-in user."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._database = engine.database

    async def list(
        self,
        *,
        status: ApprovalStatus | str | None = ApprovalStatus.PENDING,
        sort: ApprovalOrder = "newest",
        after: str | None = None,
        limit: int = 100,
        **filters: Unpack[ApprovalFilters],
    ) -> builtins.list[Approval]:
        """Newest first or, with `sort="expiry"`, those first that expire first.

        A root's `run_id` covers its tree, and `after` is the last id of the previous page. With `groups`, only the
        requests are listed that name one of them as their approvers, or that name none.
        """
        wanted = build_request(ApprovalFilter, {**filters, "status": status})
        return await list_approvals(self._engine, wanted, sort, after, limit)

    async def count(
        self, *, status: ApprovalStatus | str | None = ApprovalStatus.PENDING, **filters: Unpack[ApprovalFilters]
    ) -> int:
        """How many `list` would find, on all its pages."""
        return await count_approvals(self._engine, build_request(ApprovalFilter, {**filters, "status": status}))

    async def get(self, id: str) -> Approval:
        """One request. Raises `unknown_approval`."""
        return await self._database.read(inbox.get, id, self._engine.settings.links())

    async def approve(
        self,
        id: str,
        *,
        by: Actor | str | None = None,
        args: Mapping[str, Any] | None = None,
        answer: Any = None,
        reason: str | None = None,
        remember: Remember = False,
    ) -> Approval:
        """Let the call run: as it is, or with `args` in place of all its arguments. A question may take an `answer`.

        `remember=True` also approves this agent's later calls with exactly these arguments, and
        `remember="all"` approves all its later calls to the tool.
        """
        request = parse(ApproveRequest, {"args": args, "answer": answer, "reason": reason, "remember": remember})
        return await decide(self._engine, id, request, by)

    async def reject(self, id: str, *, by: Actor | str | None = None, reason: str | None = None) -> Approval:
        """Keep the call from running. The model reads the reason."""
        return await decide(self._engine, id, parse(RejectRequest, {"reason": reason}), by)

    async def approve_many(
        self,
        ids: Sequence[str] = (),
        *,
        run_id: str | None = None,
        step: str | None = None,
        by: Actor | str | None = None,
        answer: Any = None,
        reason: str | None = None,
        remember: Remember = False,
    ) -> builtins.list[ActionResult]:
        """Approve these, or what is pending in a run or in one of its steps. Each is checked and audited singly."""
        fields = {"ids": ids, "run_id": run_id, "step": step, "answer": answer, "reason": reason, "remember": remember}
        return await (await decide_many(self._engine, build_request(ApproveManyRequest, fields), by)).run()

    async def reject_many(
        self,
        ids: Sequence[str] = (),
        *,
        run_id: str | None = None,
        step: str | None = None,
        by: Actor | str | None = None,
        reason: str | None = None,
    ) -> builtins.list[ActionResult]:
        """Like `approve_many`."""
        request = build_request(RejectManyRequest, {"ids": ids, "run_id": run_id, "step": step, "reason": reason})
        return await (await decide_many(self._engine, request, by)).run()

    async def rules(self, *, after: str | None = None, limit: int | None = None) -> builtins.list[StandingRule]:
        """All standing rules, oldest first; or a page of them, by id. `after` is the last id of the previous page."""
        check_page_size(limit)
        check_length(FILTER_CHARACTERS, after=after)
        return await self._database.read(rules.page, after, limit)

    async def revoke(self, rule_id: str, *, by: Actor | str | None = None) -> StandingRule:
        """End a standing rule, so that such calls ask again."""
        return await self._database.write(rules.revoke, rule_id, as_actor(by).name)

    async def audit(
        self, *, approval_id: str | None = None, after: int | None = None, limit: int = 100
    ) -> builtins.list[AuditEntry]:
        """The audit log, newest first: decisions and rules, and who acted on runs, releases, schedules and quotas."""
        check_page_size(limit)
        check_cursor(after)
        if approval_id is not None:
            await self.get(approval_id)
        return await self._database.read(audit.newest, approval_id, after, limit)
