"""The second stage of a call to a `RemoteTool`.

Only a workflow can start the tool's activity or child workflow. So one function here prepares the request for the run's
workflow, and the other reads what the workflow reports back.
"""

import base64
import json

from retinue_activities import wire
from retinue_activities.tool_calls import outcomes
from retinue_activities.tool_calls.screening import Cleared, Screening
from retinue_activities.tools import results
from retinue_activities.tools.context import UnreadableResult
from retinue_activities.tools.remote import RemoteTool
from retinue_registry.common import limits
from retinue_registry.common.durations import format_duration
from retinue_registry.store.runs.tool_calls import ToolOutcome


def prepare_call(tool: RemoteTool, call: Cleared, screening: Screening) -> wire.RemoteCall | ToolOutcome:
    """Return the request that tells the run's workflow to start the tool's activity or child workflow.

    `call` has passed all checks, and `screening` holds its approval and any arguments that the approver edited. If the
    arguments have no JSON form or are too large, return an outcome that says the call did not run.
    """
    try:
        args = tool.positional_arguments(call.args)
    except ValueError as error:
        return outcomes.not_started(tool.name, f"Its arguments have no JSON form: {error}")
    key = call.context.idempotency_key
    remote = wire.RemoteCall(
        target=tool.target,
        type_name=tool.type_name,
        task_queue=tool.task_queue,
        id=key if tool.target == "activity" else f"{tool.name}-{key}",
        args=args,
        heartbeat_timeout=tool.heartbeat_timeout,
        attempt=call.attempt,
        may_retry=call.attempt <= tool.retries,
        asked=screening.approval is not None,
        edited_args=screening.edited_args,
    )
    if len(remote.model_dump_json(ensure_ascii=True)) > limits.REMOTE_ARGUMENT_BYTES:
        limit = limits.format_size(limits.REMOTE_ARGUMENT_BYTES)
        return outcomes.not_started(tool.name, f"Its arguments are larger than {limit}. Pass an id or a link.")
    return remote


def outcome_of(end: wire.RemoteEnd) -> results.Rendered | ToolOutcome:
    """Convert the workflow's report on a remote activity or child workflow to the tool's result or failure."""
    tool, timeout, is_retry = end.call.name, format_duration(end.call.timeout), end.remote.attempt > 1
    match end.how:
        case "returned":
            try:
                return results.as_text(json.loads(end.text))
            except (RecursionError, UnreadableResult) as error:
                return outcomes.unreadable(tool, str(error))
            except ValueError:
                return outcomes.unreadable(tool, "The result is not JSON. Check that both workers use the same codec.")
        case "returned_bytes":
            return results.as_text(base64.b64decode(end.text))
        case "timed_out":
            return outcomes.unknown(tool, f"timed out after {timeout}", "timed_out")
        case "lost":
            return outcomes.unknown(tool, "gave no answer", "crashed", end.text)
        case "not_started":
            refusal = outcomes.not_started(tool, f"No worker took it within {timeout}.")
            return outcomes.refused_retry(tool, refusal) if is_retry else refusal
        case "refused":
            failure = ToolOutcome(end.text, "tool_error")
        case "failed":
            failure = ToolOutcome(f"The tool '{tool}' failed.", "crashed", end.text)
    return outcomes.failed_retry(failure) if is_retry else failure
