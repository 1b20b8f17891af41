"""The tools with which a model calls other agents.

The docstrings of the tool classes and the descriptions of their fields are sent to the model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from retinue_activities import wire
from retinue_registry.common.limits import BACKGROUND_TASKS, clipped
from retinue_registry.common.names import BACKGROUND_TOOL_PREFIX
from retinue_registry.definitions.references import CallableAgentReference
from retinue_registry.records.runs import Text

StoreText = Callable[[str], Text]

_MAX_TASK_DESCRIPTION_LENGTH = 200


def _require_text(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank; say what the agent is to do")
    return text


def _require_task_id_in_range(task_id: int) -> int:
    if not 0 <= task_id < 10**6:
        raise ValueError("there is no such task")
    return task_id


_Message = Annotated[
    str, AfterValidator(_require_text), Field(description="The whole request. The agent sees nothing else.")
]
_TaskId = Annotated[int, AfterValidator(_require_task_id_in_range)]


@dataclass(frozen=True)
class CallSite:
    """The context of one call: its key, the agents that the model may call, and a function that stores long texts."""

    key: str
    callees: tuple[CallableAgentReference, ...]
    store_text: StoreText


class CalleeTool(BaseModel):
    """The base class of the tools that call agents. A subclass's fields are the tool's arguments."""

    def to_call(self, site: CallSite) -> wire.Call:
        """Convert this tool call's arguments into what the workflow is to do, such as call an agent or list tasks.

        `site` has the call's unique key and the agents that the model may call.
        """
        raise NotImplementedError


class Query(CalleeTool):
    query: _Message

    def to_call(self, site: CallSite) -> wire.Call:
        return wire.AgentCall(key=site.key, agent=site.callees[0], input=site.store_text(self.query))


class StartTask(CalleeTool):
    """Start one of your agents on a task. Returns the task's id at once, while the agent works."""

    agent_name: str
    input: _Message
    description: str = Field(description="A few words by which you will know the task.")

    def to_call(self, site: CallSite) -> wire.Call:
        callee = next((callee for callee in site.callees if callee.name == self.agent_name), None)
        if callee is None:
            names = ", ".join(f"'{callee.name}'" for callee in site.callees)
            return wire.BadCall(
                problem=site.store_text(f"You cannot call '{self.agent_name}'. Your agents are: {names}.")
            )
        description = clipped(self.description, _MAX_TASK_DESCRIPTION_LENGTH)
        return wire.StartTask(key=site.key, agent=callee, input=site.store_text(self.input), description=description)


class WaitForFirstCompletion(CalleeTool):
    """Wait until one of these tasks has ended. Returns its id and status."""

    task_ids: list[_TaskId]

    def to_call(self, site: CallSite) -> wire.Call:
        if not 1 <= len(self.task_ids) <= BACKGROUND_TASKS:
            return wire.BadCall(problem=f"Give from 1 to {BACKGROUND_TASKS} task ids.")
        return wire.WaitForTasks(task_ids=self.task_ids)


class GetTaskResults(CalleeTool):
    """Get a task's output, or why it failed, or that it is still running."""

    task_id: _TaskId

    def to_call(self, site: CallSite) -> wire.Call:
        return wire.GetTaskResult(task_id=self.task_id)


class GetAllTasks(CalleeTool):
    """List the id, status, agent and description of every task."""

    def to_call(self, site: CallSite) -> wire.Call:
        return wire.ListTasks()


class ContinueTask(CalleeTool):
    """Send more text to a task that has ended. Its agent goes on with the same conversation."""

    task_id: _TaskId
    text: Annotated[str, AfterValidator(_require_text)]

    def to_call(self, site: CallSite) -> wire.Call:
        return wire.ContinueTask(key=site.key, task_id=self.task_id, input=site.store_text(self.text))


class ClearCompletedTask(CalleeTool):
    """Forget a task that has ended."""

    task_id: _TaskId

    def to_call(self, site: CallSite) -> wire.Call:
        return wire.ClearTask(task_id=self.task_id)


BACKGROUND_TOOLS: dict[str, type[CalleeTool]] = {
    f"{BACKGROUND_TOOL_PREFIX}start_task": StartTask,
    f"{BACKGROUND_TOOL_PREFIX}wait_for_first_completion": WaitForFirstCompletion,
    f"{BACKGROUND_TOOL_PREFIX}get_task_results": GetTaskResults,
    f"{BACKGROUND_TOOL_PREFIX}get_all_tasks": GetAllTasks,
    f"{BACKGROUND_TOOL_PREFIX}continue_task": ContinueTask,
    f"{BACKGROUND_TOOL_PREFIX}clear_completed_task": ClearCompletedTask,
}


def background_instructions(descriptions: Mapping[CallableAgentReference, str]) -> str:
    """Return the instructions that list the agents a model may call, and say how to give them background tasks."""
    listing = "\n".join(
        f"- {callee.name}: {text}" if text else f"- {callee.name}" for callee, text in descriptions.items()
    )
    return (
        f"You can give tasks to these agents:\n{listing}\n"
        f"Start a task with {BACKGROUND_TOOL_PREFIX}start_task. Tasks run at the same time. "
        "Wait for those that you need, and get their results, before you answer."
    )
