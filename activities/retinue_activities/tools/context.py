"""The objects that tools, authorizers and approval rules receive, and the exceptions that say how a call ended."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from retinue_registry.records.approvals import Approval


class ToolError(Exception):
    """Raise this in a tool to send the message to the model. The model never sees the text of other exceptions."""


class NotStarted(Exception):
    """The call certainly never reached its tool. The message is a sentence that tells the model why."""


class OutcomeUnknown(Exception):
    """The call was sent to another system and no answer came back, so the tool may or may not have run."""


class UnreadableResult(Exception):
    """The tool ran to its end, but its result cannot be read. The message tells the operator why."""


@dataclass(frozen=True)
class RunInfo:
    """Identifies the run in which a tool is called."""

    id: str
    name: str
    version: int | None
    root_id: str
    parent_id: str | None
    depth: int


@dataclass(frozen=True)
class ToolCall:
    """A tool call as the model made it, before its arguments are validated."""

    name: str
    args: Mapping[str, Any]


@dataclass(frozen=True)
class ToolContext:
    """Information about the current call. A tool receives it by declaring a first parameter of this type."""

    run: RunInfo
    tool: str
    user: str | None
    """The user that the root run was started for. `metadata` also comes from the root run."""
    metadata: Mapping[str, Any]
    deps: Any
    """The value that the app's `lifespan` yielded on this worker."""
    idempotency_key: str
    """A key that is the same on every attempt at this call. Pass it to services that accept an idempotency key."""
    approval: Approval | None = None
    """The approval that allowed this call to run, or `None` if the call needed no approval."""
    tenant: str | None = field(default=None, kw_only=True)
    """The tenant that the run belongs to, if any."""

    _stop: threading.Event = field(default_factory=threading.Event, repr=False)
    _returned: threading.Event = field(default_factory=threading.Event, repr=False)

    @property
    def cancelled(self) -> bool:
        """True if the tool should stop, because the call timed out or its run was cancelled or reached its deadline."""
        return self._stop.is_set()

    def wait_cancelled(self, seconds: float | None = None) -> bool:
        """Block until the call is cancelled or `seconds` have passed, and return whether the call was cancelled.

        Use this instead of `time.sleep` in a blocking tool.
        """
        return self._stop.wait(seconds)
