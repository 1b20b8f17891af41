"""Finding the work that resuming a run would repeat, for a resume's dry run."""

from collections.abc import Iterable

from sqlmodel import Session

from retinue_activities.trials.made_calls import MadeCall, calls_of_step, calls_under_run, latest_callees
from retinue_registry.definitions.references import CallableAgentReference
from retinue_registry.records.runs import RepeatedCall
from retinue_registry.store.content import messages
from retinue_registry.store.runs import resuming, runs
from retinue_registry.store.runs.steps import StepRows
from retinue_registry.store.sql.tables import RunRow, StepRow
from retinue_registry.store.tree import carry_over, run_state

RepeatedWork = tuple[list[RepeatedCall], list[tuple[RunRow, CallableAgentReference]]]


def find_repeated_work(session: Session, run: RunRow, changes: resuming.Changes) -> RepeatedWork:
    """Return the successful tool calls that resuming this run would repeat, and the child runs that it would restart.

    `changes` has the resume's options, such as the step to start from. Each child run comes with the agent or flow that
    the resume would call for it. The tool calls of those child runs are not included.
    """
    if run.kind == "flow":
        return _repeated_work_of_flow(session, run, changes)
    tasks = carry_over.tasks_of_next_resume(session, run_state.read(session, run.id))
    of_last_turn = [
        child
        for key, child in latest_callees(session, run).items()
        if messages.split_call_key(key)[0] == run.head and not (child.task or carry_over.keeps_child(child))
    ]
    return [], [(child, child.reference) for child in [*of_last_turn, *(task.run for task in tasks if task.restarts)]]


def _repeated_work_of_flow(session: Session, run: RunRow, changes: resuming.Changes) -> RepeatedWork:
    """Return the successful tool calls that resuming a flow's run would repeat, and the child runs it would restart.

    `changes` has the resume's options. Each child run comes with the agent or flow that the resume would call for it.
    """
    old = runs.flow_of(session, run)
    new = changes.flow.definition if changes.flow and changes.flow.definition.kind == "flow" else old
    kept, steps = carry_over.kept_steps(old, new, changes.from_step), {one.step.name: one.step for one in new.walk()}
    stored = StepRows(session, run.id).own_or_resumed()
    reopened, dropped = stored.keys_to_rerun() if changes.failed_items else (set(), set())
    rows = {row.key: row for row in stored.all()}

    def is_dropped(row: StepRow | None) -> bool:
        """Return whether the resume discards this step's row, or the row of a step that contains it."""
        return bool(row and (row.name not in kept.names or row.key in dropped or is_dropped(rows.get(row.parent_key))))

    calls, unfinished = list[RepeatedCall](), list[tuple[RunRow, CallableAgentReference]]()
    for row in rows.values():
        if row.name in steps and is_dropped(row):
            calls += _as_repeated_calls(calls_of_step(session, run, row), f"The step '{row.key}' runs again.")
        elif row.name in steps and (callee := steps[row.name].callee) and row.child_id:
            child = runs.find(session, row.child_id)
            if child and (row.key in reopened or not carry_over.keeps_child(child)):
                unfinished.append((child, callee))
    return calls, unfinished


def repeated_calls_under(session: Session, run: RunRow, reason: str) -> list[RepeatedCall]:
    """Return the successful tool calls of this run and its descendants, as calls that a resume would make again.

    `reason` tells the user why each call would be repeated.
    """
    return _as_repeated_calls(calls_under_run(session, run), reason)


def _as_repeated_calls(found: Iterable[MadeCall], reason: str) -> list[RepeatedCall]:
    """Return a `RepeatedCall` with this `reason` for each of the tool calls that succeeded."""
    return [
        RepeatedCall(run_id=made.run_id, agent=call.agent, tool=call.tool, args=call.args, reason=reason)
        for made in found
        if (call := made.call) and call.failure is None and call.ends_run is None
    ]
