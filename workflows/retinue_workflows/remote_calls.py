"""Runs a tool whose body is an activity or a workflow on the user's own workers. Each claim starts the body once."""

import asyncio
import base64
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from retinue_activities import temporal_ui, wire
from retinue_workflows.supervisor import RunSupervisor, Stopped

_ONCE = RetryPolicy(maximum_attempts=1)
# The SDK reports these failure types when a worker's shutdown or an operator interrupts an activity.
_INTERRUPTED_TYPES = ("CancelledError", "WorkerShutdown", "ActivityPause", "ActivityReset")


async def call_remote(
    supervisor: RunSupervisor, call: wire.ToolCall, remote: wire.RemoteCall, summary: str
) -> wire.CallResult | None:
    """Run a tool that is the user's own Temporal activity or workflow, store how it ended, and return the result.

    Return `None` if the call must be retried. `summary` is shown in Temporal's Web UI. A tool that finishes while the
    run is stopping still has its result stored.
    """
    try:
        with supervisor.display.waiting_for(temporal_ui.summary(summary)):
            result = await supervisor.run_interruptibly(lambda: _start(call, remote, summary))
        ending = _decode_result(result)
    except exceptions.WorkflowAlreadyStartedError:
        ending = {"how": "lost", "text": f"The workflow {remote.id} of an earlier attempt is still running."}
    except (exceptions.ActivityError, exceptions.ChildWorkflowError) as error:
        if supervisor.stop_reason and isinstance(error.cause, exceptions.CancelledError):
            raise Stopped from None
        ending = {"how": _classify_failure(error.cause), "text": getattr(error.cause, "message", None) or str(error)}
    except asyncio.CancelledError:
        supervisor.raise_if_stopping()
        raise
    end = wire.RemoteEnd.model_validate({"call": call, "remote": remote, **ending})
    return (await supervisor.run_bookkeeping(wire.RECORD_REMOTE, end, f"{call.name} ended")).result


async def _start(call: wire.ToolCall, remote: wire.RemoteCall, summary: str) -> "asyncio.Task[Any]":
    """Start the user's activity or child workflow, with no retries by Temporal, and return its handle."""
    shared: dict[str, Any] = {
        "args": list(map(wire.in_the_clear, remote.args)),
        "task_queue": remote.task_queue,
        "result_type": RawValue,
    }
    if remote.target == "workflow":
        return await workflow.start_child_workflow(
            remote.type_name,
            id=remote.id,
            execution_timeout=call.timeout,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            static_summary=temporal_ui.summary(summary),
            **shared,
        )
    return workflow.start_activity(
        remote.type_name,
        activity_id=remote.id,
        schedule_to_start_timeout=call.timeout,
        start_to_close_timeout=call.timeout,
        heartbeat_timeout=remote.heartbeat_timeout,
        retry_policy=_ONCE,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        summary=temporal_ui.line(summary),
        **shared,
    )


def _decode_result(result: RawValue | None) -> dict[str, str]:
    """Convert the raw result of a tool's activity or child workflow into the fields of a `wire.RemoteEnd`.

    `how` is "returned" with JSON in `text`, or "returned_bytes" with base64. This function never raises, because
    nothing that another worker sends may fail the workflow task. A payload in an unknown encoding gives an empty text,
    which is later reported as an unreadable result.
    """
    encoding = result.payload.metadata.get("encoding", b"") if result else b"binary/null"
    if result is None or encoding == b"binary/null":
        return {"how": "returned", "text": "null"}
    if encoding == b"binary/plain":
        return {"how": "returned_bytes", "text": base64.b64encode(result.payload.data).decode()}
    text = result.payload.data.decode(errors="replace") if encoding.startswith(b"json/") else ""
    return {"how": "returned", "text": text}


def _classify_failure(cause: BaseException | None) -> str:
    """Return a word for how a tool's activity or child workflow failed, given the cause of its error.

    The word is "not_started" (no worker took it), "timed_out", "lost" (it was interrupted), "refused" (it raised a
    non-retryable error) or "failed".
    """
    if isinstance(cause, exceptions.TimeoutError):
        return {exceptions.TimeoutType.SCHEDULE_TO_START: "not_started", exceptions.TimeoutType.HEARTBEAT: "lost"}.get(
            cause.type or exceptions.TimeoutType.START_TO_CLOSE, "timed_out"
        )
    if isinstance(cause, exceptions.ApplicationError) and cause.type in _INTERRUPTED_TYPES:
        return "lost"
    if isinstance(cause, exceptions.ApplicationError) and cause.non_retryable:
        return "refused"
    return "lost" if isinstance(cause, exceptions.TerminatedError | exceptions.CancelledError) else "failed"
