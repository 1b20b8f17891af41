"""The Python API of an app. Each part is imported on first use, so that `import retinue` stays quick."""

from collections.abc import Sequence
from datetime import date, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from retinue._client.options import EvalOptions, StartOptions
from retinue._client.typed_output import schema_of
from retinue_registry.common.field_errors import parse
from retinue_registry.definitions.references import CallableAgentReference
from retinue_registry.records.approvals import Actor, as_actor
from retinue_registry.records.base import build_request
from retinue_registry.records.runs import Run
from retinue_registry.records.trials import Eval
from retinue_registry.records.usage import UsageQuery, UsageTotal

if TYPE_CHECKING:
    from retinue._client.approvals import Approvals
    from retinue._client.evals import Evals
    from retinue._client.events import Events
    from retinue._client.handle import RunHandle
    from retinue._client.options import Cases
    from retinue._client.runs import Runs
    from retinue._client.schedules import Schedules
    from retinue._client.usage import Quotas
    from retinue._engine.engine import Engine
    from retinue_registry.versioning.agents import Agents
    from retinue_registry.versioning.releasing import Labels, Rollouts


class AppClient:
    """The part of `Retinue` that starts runs, and reads and changes what is stored. HTTP routes use it too."""

    @property
    def _engine(self) -> "Engine":
        raise NotImplementedError

    @cached_property
    def agents(self) -> "Agents":
        """Saving and reading definitions. This needs only the database."""
        from retinue_registry.versioning.agents import Agents

        return Agents(self._engine.registry, "agent")

    @cached_property
    def flows(self) -> "Agents":
        """Saving and reading flows, with the same methods as `agents`."""
        from retinue_registry.versioning.agents import Agents

        return Agents(self._engine.registry, "flow")

    @cached_property
    def runs(self) -> "Runs":
        """Finding runs. Reading them needs only the database."""
        from retinue._client.runs import Runs

        return Runs(self._engine)

    @cached_property
    def approvals(self) -> "Approvals":
        """The inbox, standing rules and the audit log. They need only the database."""
        from retinue._client.approvals import Approvals

        return Approvals(self._engine)

    @cached_property
    def labels(self) -> "Labels":
        """Releasing and taking back the sets of versions that `agents.apply(label=...)` has saved."""
        from retinue_registry.versioning.releasing import Labels

        return Labels(self._engine.registry)

    @cached_property
    def rollouts(self) -> "Rollouts":
        """Giving a label a share of the new trees."""
        from retinue_registry.versioning.releasing import Rollouts

        return Rollouts(self._engine.registry)

    @cached_property
    def evals(self) -> "Evals":
        """Starting evals, reading them, and saving cases files."""
        from retinue._client.evals import Evals

        return Evals(self._engine)

    @cached_property
    def events(self) -> "Events":
        """Sending events to the flows that wait for them."""
        from retinue._client.events import Events

        return Events(self._engine)

    @cached_property
    def schedules(self) -> "Schedules":
        """Reading, pausing and triggering the schedules that `agents.apply` has saved."""
        from retinue._client.schedules import Schedules

        return Schedules(self._engine)

    @cached_property
    def quotas(self) -> "Quotas":
        """Limits on what each tenant or user spends. They need only the database."""
        from retinue._client.usage import Quotas

        return Quotas(self._engine)

    async def usage(
        self,
        *,
        by: Sequence[str] | str = (),
        since: date | timedelta | str | None = None,
        before: date | timedelta | str | None = None,
        tenant: str | None = None,
    ) -> list[UsageTotal]:
        """What was spent, grouped by any of tenant, user, agent, version, model and day. It outlives pruning."""
        from retinue._operations.usage import report_usage

        query = build_request(UsageQuery, {"by": by, "since": since, "before": before, "tenant": tenant})
        return await report_usage(self._engine, query)

    async def start(
        self, name: str, input: Any = None, *, stream: bool = True, **options: Unpack[StartOptions]
    ) -> "RunHandle":
        """Start `name` or `name@version`. If a run has this `id` already, return it and start nothing.

        An agent's input is text, and a flow's any JSON value. With `output_type`, a pydantic model or any type
        that pydantic takes, the result's `output` is one of those. `files` are `File`s, or the ids of uploads; and
        `File`s can stand anywhere in a flow's input.

        A run goes on from the last one with its `conversation`. While that is open it is refused, or waits with
        `queue`. If you keep the messages yourself, pass them as `history` instead: each is like
        `{"role": "user", "content": "..."}`.

        With `stream=False` its model is not asked to stream until someone follows its events.

        `tenant` is the customer that the run belongs to, and `user` the person that it is for. `by` is recorded as
        `started_by`, and defaults to the logged-in user. With a `label`, or `name@label`, the tree takes that
        label's versions wherever nothing is pinned.
        """
        from retinue._client.files import build_start_request
        from retinue._client.handle import RunHandle
        from retinue._operations.starting import start_run

        output_type, actor = options.pop("output_type", None), as_actor(options.pop("by", None))
        reference = name if isinstance(name, str) else str(parse(CallableAgentReference, name))
        fields = dict(name=reference, input=input, stream=bool(stream), output_schema=schema_of(output_type), **options)
        request = await build_start_request(self._engine, fields)
        return RunHandle(self._engine, await start_run(self._engine, request, actor.name), output_type)

    async def run(self, name: str, input: Any = None, **options: Unpack[StartOptions]) -> Run:
        """Start a run and wait for its end. One that fails is returned too: see its `status` and `error`."""
        return await (await self.start(name, input, stream=False, **options)).result()

    async def eval(
        self, name: str, *, cases: "Cases | None" = None, by: Actor | str | None = None, **options: Unpack[EvalOptions]
    ) -> Eval:
        """Try an agent or a flow on recorded trees, or on a cases file, and wait for the result.

        Args:
            name: `name`, `name@version` or `name@label`.
            label: The trials take this label's versions wherever nothing is pinned.
            from_runs: Take this many of its newest trees. `since`, `before`, `tenant`, `user` and `status` (by default
                completed) narrow that, and `callees` adds the trees in which it was called.
            cases: Or take these: a file's path, or a `Dataset` of `pydantic-evals`.
            judge: An agent that compares each answer with the recorded one.
            repeat: How often each case is tried.
            max_cost: In US dollars, for all trials and the judge.
            concurrency: How many cases run at once. The default is 5.
            by: Who starts it. Defaults to the logged-in user.
        """
        return await self.evals.result((await self.evals.start(name, cases=cases, by=by, **options)).id)
