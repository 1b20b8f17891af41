"""Deciding whether an eval's case has passed, once its trial has ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlmodel import Session

from retinue_activities.trials import recording
from retinue_registry.common import json_values
from retinue_registry.records.links import Links
from retinue_registry.records.runs import Run
from retinue_registry.records.trials import DIVERGED, CalleeEnds, Case, CaseOutcome, Check
from retinue_registry.store.tree import events, views

VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"passed": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["passed", "reason"],
}


@dataclass(frozen=True)
class EndedTrial:
    """The facts about a finished trial that grading needs: its runs, its tool calls and its count of responses."""

    root: Run
    callees: dict[str, CalleeEnds]
    tools: list[str]
    responses: int

    @classmethod
    def read(cls, session: Session, root_id: str) -> "EndedTrial":
        callees = recording.callee_ends(session, views.require(session, root_id))
        tools = [event.details["tool"] for event in events.of_tree(session, root_id, "tool.started")]
        responses = len(events.of_tree(session, root_id, "model.responded"))
        return cls(views.run_tree(session, root_id, Links()), callees, tools, responses)

    def failure(self, case: Case) -> tuple[CaseOutcome, str] | None:
        """Return the outcome and the reason if the eval case fails whatever its evaluators say, or else `None`.

        It fails if the case's run needed a result that the recording lacks, if the root run failed, or if an agent that
        completed in the recorded run was not called this time or failed more often.
        """
        for run in self.root.walk():  # A background task can diverge after its root has completed.
            if run.error and run.error.code == DIVERGED:
                return "diverged", run.error.message
        if error := self.root.error:
            return "failed", f"{error.message} ({error.code})"
        for name, before in case.metadata.recording.callees.items():
            if before.completed and name not in self.callees:
                return "failed", f"The callee '{name}' had completed, and now was not called."
            if before.completed and self.callees[name].failed > before.failed:
                errors = (run.error.message for run in self.root.walk() if run.name == name and run.error)
                cause = next(errors, "The call was refused.")
                return "failed", f"The callee '{name}' had completed, and now did not. {cause}"
        return None

    @property
    def measured(self) -> dict[str, Any]:
        """Return the duration, attributes (tools and agents called) and usage metrics of an eval case's run.

        Evaluators read these from their context.
        """
        usage, root = self.root.tree_usage, self.root
        assert root.ended_at
        return {
            "duration": (root.ended_at - root.created_at).total_seconds(),
            "attributes": {"run_id": root.id, "tools": self.tools, "callees": list(self.callees)},
            "metrics": {"requests": self.responses, **usage.model_dump(exclude_none=True)},
        }


def question_for_judge(case: Case, answer: Any) -> str:
    """Return the input for the judge agent, which asks it to compare the new answer with the recorded answer."""
    compared = {"input": case.inputs, "recorded_answer": case.expected_output, "new_answer": answer}
    return f"Say whether the new answer passes, beside the recorded one, and why.\n{json_values.dumps(compared)}"


def check_of_judge(judge: Run) -> Check:
    """Return the verdict of the finished run of a judge, an agent that grades an eval case's answer, as a check.

    The check fails if the judge rejected the answer, or if the judge's own run failed.
    """
    if judge.error and judge.error.code == DIVERGED:
        return Check(value=False, reason="The judge gave no verdict. It can call only tools that are read_only.")
    if judge.error:
        return Check(value=False, reason=f"The judge gave no verdict. {judge.error.message} ({judge.error.code})")
    return Check(value=judge.output["passed"], reason=judge.output["reason"])


def failed_checks(checks: Mapping[str, Check]) -> str:
    """Return one line with the name and the reason of each failed check, or "" if no check failed."""
    return " ".join(
        f"{name}: {one.reason or 'The check failed.'}" for name, one in checks.items() if one.value is False
    )
