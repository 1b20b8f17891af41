"""One app's agents, tools, providers and database, as its clients and workers both see them."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from retinue_activities.app.hooks import Hooks
from retinue_activities.app.providers import Providers
from retinue_activities.app.start_requests import check_options, input_text
from retinue_activities.app.telemetry import Telemetry
from retinue_activities.app.tool_registry import ToolRegistry
from retinue_activities.runtime.monitor import RunMonitor
from retinue_activities.runtime.other_workers import OtherWorkers
from retinue_activities.wire import RunRequest
from retinue_registry.checks.compilation import Compiler
from retinue_registry.common import json_schemas
from retinue_registry.common.errors import RetinueError
from retinue_registry.definitions.flows import Definition
from retinue_registry.definitions.references import CallableAgentReference
from retinue_registry.records.links import Links
from retinue_registry.sources import AgentVersion
from retinue_registry.store import schedules
from retinue_registry.store.content import files, recorded_calls
from retinue_registry.store.releases import labels
from retinue_registry.store.runs.runs import NewRoot
from retinue_registry.store.sql import scopes
from retinue_registry.store.sql.database import Database
from retinue_registry.store.sql.tables import ScheduleRow, TreeRow
from retinue_registry.store.tree import samples
from retinue_registry.store.tree.samples import TreeLabels
from retinue_registry.versioning.registry import Registry


@dataclass(frozen=True)
class Installation:
    database: Database
    registry: Registry
    compiler: Compiler
    tools: ToolRegistry
    providers: Providers
    model_attempts: int
    hooks: Hooks
    links: Callable[[], Links]
    telemetry: Telemetry | None
    other_workers: OtherWorkers
    evaluators: Sequence[Any]
    """The app's own, for cases files."""
    skips_sleeps: bool = False
    keeps_schedules: bool = True
    """Whether its workers give Temporal its schedules. The test kit's do not."""

    @cached_property
    def monitor(self) -> RunMonitor:
        return RunMonitor(self.database)

    async def runnable(
        self,
        reference: CallableAgentReference,
        label_versions: Mapping[str, int] | None = None,
        *,
        kind: str | None = None,
    ) -> AgentVersion:
        """The version that a reference runs now. Raises `RetinueError` unless this installation can run it."""
        catalog = self.registry.catalog_under(label_versions)
        found = await (catalog.resolve_callee(reference, kind) if kind else catalog.resolve(reference))
        await self.compile(found.definition)
        return found

    async def compile(self, definition: Definition) -> None:
        """Raise unless this installation can run the definition. Its schemas and expressions can take seconds."""
        if definition.kind == "agent" and definition.output_schema is None and "{{" not in definition.instructions:
            return self.compiler.compile(definition)
        return await asyncio.to_thread(self.compiler.compile, definition)

    async def tools_for(self, tree: TreeRow, needed: Iterable[str]) -> ToolRegistry:
        """The tools as this tree sees them."""
        if tree.mcp_tools is None:
            return self.tools
        return self.tools.as_recorded(await self.database.read(recorded_calls.mcp_tools, tree), needed)

    async def plan_root(
        self, run_id: str, request: RunRequest, task_queue: str, started_by: str, tree_labels: TreeLabels | None = None
    ) -> NewRoot:
        """Check a request, and work out the root run that it asks for."""
        tree_labels = tree_labels or await self._labels_for(run_id, request)
        agent = await self.runnable(request.reference, tree_labels.versions)
        check_options(request, agent.definition.kind)
        if request.output_schema and (
            problem := await asyncio.to_thread(json_schemas.schema_problem, request.output_schema)
        ):
            raise RetinueError("invalid_input", f"output_schema: {problem}")
        own_budget = agent.definition.budget.over(self.compiler.graph)
        scopes.check_budget(budget := request.budget.over(own_budget), own_budget)
        uploads = (
            await self.database.read(files.require_uploads, request.files, request.tenant) if request.files else []
        )
        return NewRoot(
            id=run_id,
            agent=agent,
            pinned=request.reference.is_pinned,
            input=input_text(
                request.input, agent.definition.kind, request.for_input([info.handle for info in uploads])
            ),
            files=uploads,
            tenant=request.tenant,
            user=request.user,
            started_by=started_by,
            metadata=request.metadata,
            budget=budget,
            task_queue=task_queue,
            output_schema=request.output_schema,
            conversation=request.conversation,
            queue=request.queue,
            labels=tree_labels,
        )

    async def plan_scheduled(self, run_id: str, row: ScheduleRow, started_by: str) -> NewRoot:
        schedule = schedules.definition_of(row)
        fields = {name: getattr(schedule, name) for name in ("input", "tenant", "user", "metadata", "budget")}
        root = await self.plan_root(run_id, RunRequest(name=str(schedule.run), **fields), row.task_queue, started_by)
        return replace(root, schedule=row.name)

    async def tree_labels(self, label: str) -> TreeLabels:
        return TreeLabels([label], labels.require_versions(await self.database.read(labels.get, label)))

    async def _labels_for(self, run_id: str, request: RunRequest) -> TreeLabels:
        """A tree that asks for a label is in no rollout, since its side was not chosen at random."""
        if name := request.chosen_label:
            return await self.tree_labels(name)
        return await self.database.read(samples.assign, run_id, request.tenant, request.user, request.conversation)
