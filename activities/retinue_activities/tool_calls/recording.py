"""The third stage of a tool call, which stores the call's outcome as the text that the model reads."""

from typing import Any

from sqlmodel import Session

from retinue_activities import wire
from retinue_activities.approvals import requesting
from retinue_activities.runtime import current_run
from retinue_activities.runtime.failures import retry_through_outages, stop_run_failure
from retinue_activities.runtime.overtaken import give_way_if_overtaken
from retinue_activities.tool_calls import outcomes
from retinue_activities.tools.results import Rendered
from retinue_registry.common import limits
from retinue_registry.common.errors import RetinueError
from retinue_registry.records.files import check_files
from retinue_registry.records.runs import Outcome, ToolFailure
from retinue_registry.store.content import files
from retinue_registry.store.runs import tool_calls
from retinue_registry.store.runs.tool_calls import ToolOutcome
from retinue_registry.store.sql.database import Database
from retinue_registry.store.sql.tables import ToolCallRow


async def record(
    database: Database,
    call: wire.ToolCall,
    result: Rendered | ToolOutcome,
    *,
    asked: bool,
    edited_args: dict[str, Any] | None,
    has_claim: bool = True,
) -> wire.CallResult:
    """Store a tool call's outcome and any files that it returned, and return the result for the workflow.

    `asked` says that the call had an approval, and `edited_args` holds the arguments if a person changed them. An
    attempt without a claim on the tool's body (`has_claim=False`) fails if another attempt has taken the call. If the
    run has ended, the outcome is dropped, and the activity fails in a way that stops the workflow.
    """
    outcome = _within_limit(call.name, result) if isinstance(result, Rendered) else result
    if isinstance(result, Rendered) and result.files and outcome.failure is None:
        outcome = await retry_through_outages(lambda: _upload_files(database, call.name, result))
    if call.step is None and edited_args is not None:
        outcome = requesting.mention_edit(edited_args, outcome)

    def finish(session: Session) -> ToolCallRow | Outcome:
        if not has_claim:
            give_way_if_overtaken(session, call.key)
        return tool_calls.finish(session, current_run.run_id(), call.key, call.name, outcome, asked)

    row = await retry_through_outages(lambda: database.write(finish))
    if isinstance(row, Outcome):
        raise stop_run_failure(row)
    return recorded_result(row)


def recorded_result(row: ToolCallRow) -> wire.CallResult:
    """Convert the row of a finished tool call to the result that the workflow receives."""
    return wire.CallResult(text=row.result or "", failed=row.failure is not None)


async def _upload_files(database: Database, tool: str, result: Rendered) -> ToolOutcome:
    """Upload the result's new files, and return the outcome to store, which is a failure if the files are refused."""
    try:
        check_files(result.files)
    except RetinueError as error:
        failure: ToolFailure = "result_too_large" if error.code == "limit_exceeded" else "result_unreadable"
        return ToolOutcome(f"The tool '{tool}' ran, but its result cannot be kept. {error.message}", failure)
    tree = (await database.read(current_run.read)).tree
    known = {
        info.handle for info in await database.read(files.linked, tree.lineage, [one.handle for one in result.files])
    }
    uploads = [
        await files.upload(database, one, tree.tenant, tree.user) for one in result.files if one.handle not in known
    ]
    return ToolOutcome(result.text, is_json=result.is_json, files=uploads)


def _within_limit(tool: str, result: Rendered) -> ToolOutcome:
    """Return the result as an outcome, or a `result_too_large` failure if its text is over the size limit."""
    if len(result.text.encode()) > limits.TEXT_BYTES:
        return outcomes.too_large(tool)
    return ToolOutcome(result.text, is_json=result.is_json)
