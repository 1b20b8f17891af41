"""`app.evals`: trying a version on recorded trees. Workers do the work, so an eval outlives its client."""

import asyncio
import builtins
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retinue._client import cases as sources
from retinue._client.handle import RunHandle
from retinue._client.waiting import through_outages
from retinue._engine.engine import Engine, temporal_errors
from retinue_activities.app.start_requests import given, parse_request
from retinue_activities.trials import datasets
from retinue_activities.wire import RunRequest
from retinue_registry.common import limits
from retinue_registry.common.errors import CompilationError, RetinueError
from retinue_registry.common.field_errors import parse_input
from retinue_registry.records.approvals import Actor, as_actor
from retinue_registry.records.trials import Eval, EvalRequest, RunSelection
from retinue_registry.sources import DATABASE, AgentVersion
from retinue_registry.store import evals
from retinue_registry.store.sql import scopes
from retinue_registry.store.tree.samples import TreeLabels
from retinue_registry.versioning.call_graph import CallGraph

if TYPE_CHECKING:
    from pydantic_evals import Dataset
    from pydantic_evals.reporting import EvaluationReport

_POLL_SECONDS = 0.25


class Evals:
    """Starting, following and saving evals."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._installation = engine.installation
        self._database = engine.database

    async def start(
        self,
        name: str,
        *,
        cases: "str | os.PathLike[str] | Mapping[str, Any] | Dataset[Any, Any, Any] | None" = None,
        by: Actor | str | None = None,
        **options: Any,
    ) -> Eval:
        """Start an eval, and do not wait. The arguments are those of `Retinue.eval`."""
        request = parse_input(EvalRequest, given({**options, "name": name}))
        labels, agent = await self._resolve(request.name, request.label)
        rows, report_evaluators = await self._cases(request, cases, agent)
        if (total := len(rows) * request.repeat) > limits.EVAL_CASES:
            message = f"That is {total:,} trials, and an eval has at most {limits.EVAL_CASES:,}. Take fewer."
            raise RetinueError("limit_exceeded", message)
        fields = {
            "id": (eval_id := f"eval-{secrets.token_hex(6)}"),
            "tenant": scope.tenant if (scope := scopes.current()) else "",
            "name": str(_reference(request.name).reference),
            "label": next(iter(labels.names), None),
            "label_versions": {**await self._versions_now(agent, labels), **labels.versions},
            "judge": request.judge and await self._pinned_judge(request.judge),
            "report_evaluators": report_evaluators,
            "max_cost": request.max_cost,
            "concurrency": request.concurrency,
            "task_queue": self._engine.settings.task_queue,
            "total": total,
            "started_by": as_actor(by).name,
        }
        executions = await self._engine.executions()
        await self._database.write(evals.create, fields, _repeated(rows, request.repeat))
        with temporal_errors(f"The eval '{eval_id}' is recorded, and a worker will start it."):
            await executions.start_eval(eval_id, self._engine.settings.task_queue)
        return await self.get(eval_id, cases=False)

    async def get(self, id: str, *, cases: bool = True) -> Eval:
        """One eval, as it stands now. Raises `unknown_eval`."""
        return await self._database.read(evals.get, id, cases)

    async def result(self, id: str, *, on_progress: Callable[[Eval], object] | None = None) -> Eval:
        """Wait for its end. `on_progress` is called whenever more cases have ended."""

        async def read(cases: bool) -> Eval:
            return await through_outages(self._engine, "eval", id, lambda: self.get(id, cases=cases))

        told = None
        while (found := await read(cases=False)).ended_at is None:
            if on_progress and told != (told := found.ended):
                on_progress(found)
            await asyncio.sleep(_POLL_SECONDS)
        return await read(cases=True)

    async def list(self, *, label: str | None = None, after: str | None = None, limit: int = 20) -> builtins.list[Eval]:
        """Newest first, without their cases."""
        limits.check_page_size(limit)
        limits.check_length(limits.FILTER_CHARACTERS, label=label, after=after)
        return await self._database.read(evals.page, label, after, limit)

    async def cancel(self, id: str, *, by: Actor | str | None = None) -> Eval:
        """Start no more trials, and cancel those that are open. Their cases fail."""
        await self._database.write(evals.cancel, id, as_actor(by).name)
        for run_id in await self._database.read(evals.open_trials, id):
            await RunHandle(self._engine, run_id).cancel(by=by)
        return await self.get(id, cases=False)

    async def save(self, name: str, path: str | os.PathLike[str], **selection: Any) -> int:
        """Write recorded trees as a cases file, and return their number. `selection` is `from_runs` and its filters."""
        return await sources.save(
            self._engine, parse_input(RunSelection, given({**selection, "name": name})), Path(path)
        )

    async def report(self, id: str) -> "EvaluationReport[Any, Any, Any]":
        """The eval as a report of `pydantic-evals`, with the analyses of its file's `report_evaluators`."""
        datasets.require_extra()
        from retinue_activities.trials.reports import report_of

        return await report_of(self._installation, id)

    async def _resolve(self, name: str, label: str | None = None) -> tuple[TreeLabels, AgentVersion]:
        if label not in (None, (request := _reference(name, label)).chosen_label):
            raise RetinueError("invalid_input", "The name and the label option give two labels. Leave one out.")
        labels = await self._installation.tree_labels(request.chosen_label) if request.chosen_label else TreeLabels()
        return labels, await self._installation.runnable(request.reference, labels.versions)

    async def _versions_now(self, agent: AgentVersion, labels: TreeLabels) -> dict[str, int]:
        """Of the agent and all that it reaches, so that a save in mid-eval does not change what is tried."""
        catalog = self._installation.agents.catalog_under(labels.versions)
        calls = (await CallGraph.of(catalog, [agent])).calls
        found = [await catalog.current(agent.name), *(call.current for call in calls)]
        return {one.name: one.version for one in found if one and one.version and one.source == DATABASE}

    async def _pinned_judge(self, name: str) -> str:
        """All cases get the same version of the judge."""
        if (judge := (await self._resolve(name))[1]).definition.kind != "agent":
            raise RetinueError("wrong_kind", f"'{judge.name}' is a flow, and a judge is an agent. Name one.")
        return str(judge)

    async def _cases(
        self, request: EvalRequest, source: Any, agent: AgentVersion
    ) -> tuple[builtins.list[dict[str, Any]], builtins.list[Any]]:
        """The cases' rows, and the evaluators of the report."""
        if request.callees and _reference(request.name).reference.is_pinned:
            raise RetinueError("invalid_input", "Callers cannot be given a callee's version. Put it in a label.")
        if source is None:
            root_ids = await sources.select_trees(self._engine, request)
            return [{"name": root_id, "baseline_id": root_id} for root_id in root_ids], []
        if extra := [*request.model_dump(include=RunSelection.model_fields.keys() - {"name"}, exclude_defaults=True)]:
            raise RetinueError("invalid_input", f"{extra[0]} chooses recorded runs. Leave out either it or the cases.")
        is_metered = request.max_cost is not None or scopes.current() is not None
        dataset = await asyncio.to_thread(self._read, source, agent, is_metered)
        rows = [
            {
                "name": case.name or f"Case {number}",
                "baseline_id": case.metadata.recording.run_id,
                "content": case.model_copy(update={"evaluators": (*case.evaluators, *dataset.evaluators)}),
            }
            for number, case in enumerate(dataset.cases, 1)
        ]
        return rows, [*dataset.report_evaluators]

    def _read(self, source: Any, agent: AgentVersion, is_metered: bool) -> datasets.Cases:
        locate = None
        if isinstance(source, str | os.PathLike):
            source, locate = sources.load(Path(source))
        elif hasattr(source, "model_dump"):
            source = source.model_dump(mode="json", exclude_none=True, context={"use_short_form": True})
        try:
            return datasets.read(source, agent.name, agent.definition.kind, self._installation, is_metered=is_metered)
        except CompilationError as error:
            raise CompilationError([locate(one) if locate else one for one in error.findings]) from None


def _reference(name: str, label: str | None = None) -> RunRequest:
    return parse_request(RunRequest, {"name": name, "label": label})


def _repeated(rows: list[dict[str, Any]], times: int) -> list[dict[str, Any]]:
    if times == 1:
        return rows
    return [row | {"name": f"{row['name']} [{at}/{times}]"} for row in rows for at in range(1, times + 1)]
