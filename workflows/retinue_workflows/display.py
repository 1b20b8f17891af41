"""Shows in Temporal's Web UI what a live run is waiting for, and keeps the run's search attributes up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from temporalio import workflow
from temporalio.common import TypedSearchAttributes

from retinue_activities import temporal_ui, wire

_MOST_SHOWN = 8
_FLOW_WAITS_KEY = "record"


class Display:
    """Maintains one workflow's "current details" text and its search attributes."""

    def __init__(self) -> None:
        self.agent = ""
        """The run's agent or flow, as `name@version`."""
        self._root_id: str | None = None
        """The id of the tree's root. It is set only if the server knows Retinue's search attributes."""
        self._labels: list[str] = []
        self._approval_lines: dict[object, str] = {}
        self._work_lines: dict[object, str] = {}

    @property
    def has_attributes(self) -> bool:
        """True if the workflow has Retinue's search attributes, which proves that the server knows them."""
        return any(pair.key == temporal_ui.STATUS for pair in workflow.info().typed_search_attributes)

    def apply_plan(self, plan: wire.Plan) -> None:
        """Remember the run's agent, root run id and label names from `plan`, and set any missing search attributes."""
        agent = wire.CallableAgentReference(name=plan.definition.name, version=plan.version)
        self.agent, self._root_id, self._labels = str(agent), plan.root_id, plan.labels
        # Attributes are missing only if Retinue did not start the workflow, or started it before they were registered.
        attributes, present = self.attributes_for(agent), workflow.info().typed_search_attributes
        if missing := [pair for pair in attributes if present.get(pair.key) != pair.value]:
            workflow.upsert_search_attributes([pair.key.value_set(pair.value) for pair in missing])

    def attributes_for(self, agent: wire.CallableAgentReference) -> TypedSearchAttributes:
        """Return the search attributes for a new run of `agent` under the current root run.

        The result is empty if the Temporal server does not know Retinue's search attributes.
        """
        if self._root_id is None:
            return TypedSearchAttributes.empty
        return temporal_ui.search_attributes(agent, self._root_id, self._labels)

    def set_status(self, status: wire.RunStatus) -> None:
        """Set the status search attribute, if the server knows Retinue's search attributes."""
        if self._root_id is not None or self.has_attributes:
            workflow.upsert_search_attributes([temporal_ui.STATUS.value_set(status.value)])

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Show "Waits for `what`" in the Web UI for as long as the block runs."""
        with self._showing(self._work_lines, f"Waits for {what}"):
            yield

    @contextmanager
    def waiting_for_person(self, waiting: wire.PendingApproval, subject: str) -> Iterator[None]:
        """Show a pending approval in Temporal's Web UI, with the status `awaiting_approval`, while the block runs.

        `subject` names what needs approval, such as a tool.
        """
        if not self._approval_lines:
            self.set_status(wire.RunStatus.AWAITING_APPROVAL)
        with self._showing(
            self._approval_lines, temporal_ui.approval_details(waiting.approval_id, subject, waiting.approvers)
        ):
            yield
        if not self._approval_lines:
            self.set_status(wire.RunStatus.RUNNING)

    def show_waits(self, lines: list[str], for_people: bool) -> None:
        """Show in Temporal's Web UI what a flow's steps are waiting for, replacing the `lines` of the previous call.

        `for_people` says that a step waits for a person, which sets the status to `awaiting_approval`.
        """
        was_waiting = bool(self._approval_lines)
        self._approval_lines.pop(_FLOW_WAITS_KEY, None)
        self._work_lines.pop(_FLOW_WAITS_KEY, None)
        if lines:
            shown = "\n\n".join(f"Waits for {temporal_ui.summary(line)}" for line in lines)
            (self._approval_lines if for_people else self._work_lines)[_FLOW_WAITS_KEY] = shown
        if was_waiting != bool(self._approval_lines):
            self.set_status(wire.RunStatus.RUNNING if was_waiting else wire.RunStatus.AWAITING_APPROVAL)
        self._show()

    @contextmanager
    def _showing(self, lines: dict[object, str], line: str) -> Iterator[None]:
        """Add `line` to `lines`, and show it in the Web UI, for as long as the block runs."""
        lines[key := object()] = line
        self._show()
        try:
            yield
        finally:
            del lines[key]
        self._show()

    def _show(self) -> None:
        """Write the first few things that the run waits for, approvals first, to the workflow's current details."""
        shown = [*islice(self._approval_lines.values(), _MOST_SHOWN), *islice(self._work_lines.values(), _MOST_SHOWN)]
        hidden = len(self._approval_lines) + len(self._work_lines) - len(shown)
        workflow.set_current_details("\n\n".join([*shown, *([f"And {hidden} more"] if hidden else [])]))
