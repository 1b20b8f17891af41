"""Checks who may decide an approval. The author of a standing rule is checked too, each time the rule applies."""

from collections.abc import Sequence
from datetime import timedelta

from retinue_activities.runtime import user_code
from retinue_activities.runtime.log import logger
from retinue_activities.tools.context import ToolError
from retinue_activities.tools.tool import DecisionAuthorizer
from retinue_registry.common.errors import Remedy, RetinueError
from retinue_registry.records.approvals import Actor, Approval, ApprovalStatus, Decision

_TIMEOUT = timedelta(seconds=30)


def is_approver(actor: Actor, approval: Approval) -> bool:
    """Return whether the actor is in the approval's group of approvers, or the approval names no group.

    The app's `authorize_decision` functions may still refuse the actor.
    """
    return approval.approvers is None or approval.approvers in actor.groups


async def refusal(
    authorizers: Sequence[DecisionAuthorizer], approval: Approval, actor: Actor, decision: Decision, *, guarded: bool
) -> RetinueError | None:
    """Return an error that says why the actor may not make this decision, or `None` if the actor may make it.

    The actor must be in the approval's group of approvers, if it has one, and each of `authorizers` (the app's
    `authorize_decision` functions) must return True. `guarded` means that the app which requested the approval has such
    functions, so the decision is refused if `authorizers` is empty.
    """

    def forbidden(why: str, remedy: Remedy | None = None) -> RetinueError:
        return RetinueError("decision_forbidden", f"{actor.name} may not decide this approval. {why}", remedy)

    if guarded and not authorizers:
        return forbidden("The app that requested it has an @app.authorize_decision. Set RETINUE_APP to load that app.")
    if not is_approver(actor, approval):
        return forbidden(f"Only members of the group '{approval.approvers}' may decide it.", Remedy.NAME_GROUP)
    for authorizer in authorizers:
        try:
            if await user_code.call_within(_TIMEOUT, authorizer, _as_decided(approval, decision), actor) is not True:
                return forbidden("The app's authorize_decision refused. Ask someone else.")
        except ToolError as error:
            return forbidden(str(error))
        except Exception as error:
            logger.warning("authorize_decision failed: %r", error)
            return forbidden("The app's authorize_decision failed. See the log.")
    return None


def _as_decided(approval: Approval, decision: Decision) -> Approval:
    """Return a copy of the approval with the decision applied.

    An authorizer that checks `approval.args` then sees the arguments that would run, including any edit.
    """
    return approval.model_copy(
        update={
            "status": ApprovalStatus.APPROVED if decision.approved else ApprovalStatus.REJECTED,
            "args": approval.args if decision.args is None else decision.args,
            "edited_args": decision.args,
            "answer": decision.answer,
            "reason": decision.reason,
            "remember": decision.remember,
        }
    )
