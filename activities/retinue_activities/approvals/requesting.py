"""Requests approval for a tool call, and works out what the approval's status means for the call."""

from dataclasses import replace
from typing import Any

from sqlmodel import Session

from retinue_activities import wire
from retinue_activities.app.installation import Installation
from retinue_activities.approvals import who_may_decide
from retinue_activities.runtime import current_run, fence
from retinue_activities.runtime.failures import stop_run_failure
from retinue_activities.tools.tool import Tool
from retinue_registry.common import json_values
from retinue_registry.common.schema_defaults import with_defaults
from retinue_registry.records.approvals import Approval, ApprovalStatus, Decision
from retinue_registry.records.runs import Outcome
from retinue_registry.store.approvals import approvals, inbox, rules
from retinue_registry.store.runs.tool_calls import ToolOutcome
from retinue_registry.store.sql.tables import ApprovalRow, RuleRow


async def ask(
    installation: Installation, call: wire.ToolCall, tool: Tool, args: str, replaces: Approval | None = None
) -> Approval:
    """Store and return a request for a person to approve a tool call, whose JSON arguments are `args`.

    The request is approved at once if it matches a standing rule (an earlier "always approve" decision) whose author
    may decide it. `replaces` is an earlier approval of the same call, which is marked as superseded. If the run has to
    stop instead, the activity failure that stops the run is raised.
    """
    authorizers = installation.tools.decision_authorizers
    request = approval_request(installation, call, tool, args)

    def prepare(session: Session) -> tuple[ApprovalRow, Approval, list[RuleRow]]:
        state = current_run.read(session)
        draft = approvals.draft(state, request)
        view = inbox.view(draft, state.run, state.tree, installation.links())
        return draft, view, rules.matching(session, state.run.name, draft)

    def record(session: Session, draft: ApprovalRow, rule_id: str | None) -> Approval:
        if replaces:
            approvals.supersede(session, draft.run_id, call.key, replaces.id)
        if isinstance(row := approvals.request(session, current_run.lock(session), draft, rule_id), Outcome):
            raise stop_run_failure(row)
        return load_approval(session, row, installation)

    draft, view, candidates = await installation.database.read(prepare)
    for rule in candidates:
        if not await who_may_decide.refusal(
            authorizers, view, rule.author, Decision(approved=True), guarded=draft.guarded
        ):
            return await fence.write(installation.database, record, draft, rule.id)
    return await fence.write(installation.database, record, draft, None)


def approval_request(installation: Installation, call: wire.ToolCall, tool: Tool, args: str) -> approvals.Request:
    """Return what an approver is asked about a tool call, with the tool's defaults filled into the arguments."""
    schema = tool.definition.parameters_json_schema
    given = tool.unwrap_arguments(tool.load_arguments(args))
    return approvals.Request(
        call_key=call.key,
        step_key=call.step_key,
        tool=tool.name,
        args=with_defaults(schema, given),
        question=None,
        reply_schema=schema,
        approvers=tool.approvers,
        expires=tool.expires,
        can_remember=tool.remember,
        guarded=bool(installation.tools.decision_authorizers),
    )


def load_approval(session: Session, row: ApprovalRow, installation: Installation) -> Approval:
    """Return the approval with the status that its row stores, even if its expiry time has passed.

    The clock is ignored because a decision that was made just before the expiry may still be committing.
    """
    return inbox.get(session, row.id, installation.links()).model_copy(update={"status": ApprovalStatus(row.status)})


def blocker(approval: Approval) -> ToolOutcome | wire.PendingApproval | None:
    """Return what keeps a tool call from running, or `None` if the call is approved.

    A pending approval gives a `PendingApproval` to wait for. Any other status gives the refusal that the model reads.
    """
    match approval.status:
        case ApprovalStatus.APPROVED:
            return None
        case ApprovalStatus.PENDING:
            return wire.PendingApproval(
                approval_id=approval.id, expires_at=approval.expires_at, approvers=approval.approvers
            )
        case ApprovalStatus.REJECTED:
            why = f"A person rejected it: {approval.reason}" if approval.reason else "A person rejected it."
        case _:
            why = f"Nobody approved it in time, and the request is {approval.status}."
    return ToolOutcome(f"The call to '{approval.tool}' did not run. {why}", "not_approved")


def mention_edit(edited_args: dict[str, Any], outcome: ToolOutcome) -> ToolOutcome:
    """Prefix the outcome's text with a sentence that tells the model that a person changed the call's arguments."""
    preface = f"A person changed the arguments to {json_values.dumps(edited_args)}. With those:"
    return replace(outcome, text=f"{preface} {outcome.text}", is_json=False)
