"""What a program registers with its app. None of it does I/O, or imports anything heavy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from retinue._http.common.access import Access, Authenticator, Principal, Role
from retinue._http.common.exposure import check_exposed
from retinue_activities.app.hooks import Hook, HookKind, Hooks
from retinue_activities.app.providers import Price, ProviderFactory, Providers
from retinue_activities.app.telemetry import Telemetry
from retinue_activities.app.tool_registry import ToolRegistry
from retinue_activities.mcp.endpoint import Endpoint
from retinue_activities.mcp.servers import McpServer
from retinue_activities.tools.callables import is_for_pydantic_ai, name_of
from retinue_activities.tools.remote import ToolOptions, remote_tool
from retinue_activities.tools.tool import (
    DEFAULT_EXPIRY,
    DEFAULT_TIMEOUT,
    ApprovalRule,
    Authorizer,
    DecisionAuthorizer,
    Tool,
)
from retinue_registry.common.durations import parse_duration, parse_expiry
from retinue_registry.common.errors import RetinueError
from retinue_registry.common.field_errors import parse
from retinue_registry.definitions.agents import AgentDefinition
from retinue_registry.definitions.flows import Definition, FlowDefinition
from retinue_registry.definitions.models import ModelBinding
from retinue_registry.sources import CODE, DATABASE, AgentSource, CodeLayer, CustomLayer, Layer

if TYPE_CHECKING:
    import pydantic_ai


Function = TypeVar("Function", bound=Callable[..., Any])
AuthorizerT = TypeVar("AuthorizerT", bound=Authorizer)
DecisionAuthorizerT = TypeVar("DecisionAuthorizerT", bound=DecisionAuthorizer)
AuthenticatorT = TypeVar("AuthenticatorT", bound=Authenticator)
HookT = TypeVar("HookT", bound=Hook)


class Registration:
    """The part of `Retinue` that collects tools, providers, definitions, hooks and tokens."""

    def __init__(self) -> None:
        self._tools = ToolRegistry()
        self._hooks = Hooks()
        self._evaluators: list[Any] = []
        self._access = Access()
        self._exposed: list[str] = []
        self._telemetry: Telemetry | None = None
        self._providers = Providers()
        self._code_agents: dict[str, Definition] = {}
        self._sources: list[Layer] = [CodeLayer(self._code_agents)]

    @overload
    def tool(self, function: Function, /, *, local: bool = False, **options: Unpack[ToolOptions]) -> Function: ...

    @overload
    def tool(self, function: "pydantic_ai.Tool[Any]", /, **options: Unpack[ToolOptions]) -> Any: ...

    @overload
    def tool(self, /, *, local: bool = False, **options: Unpack[ToolOptions]) -> Callable[[Function], Function]: ...

    def tool(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        timeout: timedelta | float | str = DEFAULT_TIMEOUT,
        approval: ApprovalRule = False,
        retries: int = 0,
        local: bool = False,
        approvers: str | None = None,
        expires: timedelta | float | str | None = DEFAULT_EXPIRY,
        remember: bool = True,
        read_only: bool = False,
    ) -> Any:
        """Register a sync or async callable as a tool. Its signature and docstring give the schema.

        Args:
            function: The tool's body. Its first parameter may be a `ToolContext`. It can also be Pydantic AI's
                `Tool`, or a function that takes that library's `RunContext`.
            name: What definitions and models call it. Defaults to the function's name.
            timeout: For each start of the body.
            approval: Whether a call needs a person's approval; or a function of context and arguments that says.
            retries: How often the body may start again after an exception, a time-out or a worker's death.
            local: Run it as a local activity. That is quicker, and suits a function that returns at once.
            approvers: The group whose members may decide.
            expires: How long a request for approval waits. `None` is for ever.
            remember: Whether a decision may become a standing rule.
            read_only: It changes nothing, so a trial may run it for a call that the recording lacks.
        """

        def register(body: Function) -> Function:
            options: dict[str, Any] = {
                "timeout": parse_duration(timeout),
                "approval": approval,
                "retries": retries,
                "local": local,
                "approvers": approvers,
                "expires": parse_expiry(expires),
                "remember": remember,
                "read_only": read_only,
            }
            if is_for_pydantic_ai(body):
                from retinue_activities.tools.pydantic_ai_tools import adapt_tool

                self._tools.add(adapt_tool(body, name, **options))
            else:
                self._tools.add(Tool(body, name or name_of(body), **options))
            return body

        return register if function is None else register(function)

    def add_toolset(self, toolset: "pydantic_ai.FunctionToolset[Any]", /, **options: Unpack[ToolOptions]) -> None:
        """Register each tool that a `FunctionToolset` of Pydantic AI has now, with these options of `tool`."""
        from retinue_activities.tools.pydantic_ai_tools import tools_of

        tools, timeout = tools_of(toolset)
        options.setdefault("timeout", timeout or DEFAULT_TIMEOUT)
        for tool in tools:
            self.tool(tool, **options)

    def add_activity_tool(
        self,
        activity: Callable[..., Any],
        /,
        *,
        task_queue: str | None = None,
        heartbeat_timeout: timedelta | float | str | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        """Make an `@activity.defn` function a tool. Its worker need know nothing of Retinue.

        Args:
            activity: Its signature and docstring give the schema. It is never called here.
            task_queue: Where its workers are. Defaults to the run's.
            heartbeat_timeout: How long it may go without a heartbeat before it counts as lost.
            options: Those of `tool`, but for `local`. `timeout` also bounds the wait for a worker.
        """
        heartbeats = None if heartbeat_timeout is None else parse_duration(heartbeat_timeout)
        self._tools.add(remote_tool(activity, "activity", task_queue, heartbeats, **options))

    def add_workflow_tool(
        self, run: Callable[..., Any], /, *, task_queue: str | None = None, **options: Unpack[ToolOptions]
    ) -> None:
        """Like `add_activity_tool`, for the run method of a `@workflow.defn` class. A call is a child workflow."""
        self._tools.add(remote_tool(run, "workflow", task_queue, None, **options))

    def add_mcp_server(
        self,
        name: str,
        *,
        command: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: timedelta | float | str = DEFAULT_TIMEOUT,
        approval: ApprovalRule | Collection[str] = False,
        retries: int = 0,
        approvers: str | None = None,
        expires: timedelta | float | str | None = DEFAULT_EXPIRY,
        remember: bool = True,
        read_only: bool | Collection[str] = False,
    ) -> None:
        """Let definitions use an MCP server's tools, as `name.tool` or `name.*`.

        Give a `command` and its `env` for stdio, or a `url` and its `headers` for streamable HTTP. The other
        options are those of `tool`, for each of its tools; `approval` and `read_only` can also list some of them.
        """
        endpoint = Endpoint(command, dict(env or {}), url, dict(headers or {}))
        options = {"retries": retries, "approvers": approvers, "remember": remember}
        self._tools.add_server(
            McpServer(
                name,
                endpoint,
                approval,
                read_only,
                timeout=parse_duration(timeout),
                expires=parse_expiry(expires),
                **options,
            )
        )

    def authorize(self, function: AuthorizerT) -> AuthorizerT:
        """Register a check of `(ctx, call)` for every tool call. Anything but `True` denies the call."""
        self._tools.authorizers.append(function)
        return function

    def authorize_decision(self, function: DecisionAuthorizerT) -> DecisionAuthorizerT:
        """Register a check of `(approval, actor)` for every decision. Anything but `True` refuses it."""
        self._tools.decision_authorizers.append(function)
        return function

    def on(self, kind: HookKind) -> Callable[[HookT], HookT]:
        """Register a function that a worker calls with each such `HookEvent`, until it returns without raising."""

        def register(hook: HookT) -> HookT:
            self._hooks.add(kind, hook)
            return hook

        return register

    def add_evaluator(self, evaluator: Function) -> Function:
        """Let cases files name this `Evaluator` class, or this function, of `pydantic-evals`."""
        self._evaluators.append(evaluator)
        return evaluator

    def add_agent(self, definition: AgentDefinition) -> None:
        """Add an agent that lives in code. It has no versions, and wins its name over the database."""
        self._add_to_code(definition)

    def add_flow(self, definition: FlowDefinition) -> None:
        """Add a flow that lives in code."""
        self._add_to_code(definition)

    def _add_to_code(self, definition: Definition) -> None:
        if self._code_agents.setdefault(definition.name, definition) != definition:
            raise RetinueError("duplicate_agent", f"Two definitions in code are named '{definition.name}'. Rename one.")

    def add_source(self, source: AgentSource, *, priority: int = 200, name: str | None = None) -> None:
        """Add a read-only source of agents. The lowest priority wins a name: code has 0, the database 100."""
        name = name or type(source).__name__
        if not isinstance(source, AgentSource) or name in (CODE, DATABASE):
            message = "A source needs `async def get(name)` and `async def list()`, and a name of its own."
            raise RetinueError("invalid_source", message)
        self._sources.append(CustomLayer(source, name, priority))

    def add_provider(self, name: str, factory: ProviderFactory) -> None:
        """Let definitions use `name:model`. The factory turns a model's name into a Pydantic AI model."""
        self._providers.add(name, factory)

    def limit_provider(self, name: str, *, concurrency: int) -> None:
        """Cap each worker's open requests to a provider. Waiting ones are served round-robin: by tenant, then root."""
        self._providers.limit(name, concurrency)

    def add_price(
        self,
        model: str,
        *,
        input: float,
        output: float,
        cache_read: float | None = None,
        cache_write: float | None = None,
    ) -> None:
        """Price `provider:model`, in US dollars for a million tokens. It wins over the built-in prices.

        `cache_read` and `cache_write` are for input that is read from, or written to, the provider's cache. Both
        default to `input`.
        """
        self._providers.add_price(parse(ModelBinding, model), Price(input, output, cache_read, cache_write))

    def add_token(
        self,
        name: str,
        token: str,
        *,
        role: Role = "viewer",
        groups: Sequence[str] = (),
        tenant: str | None = None,
        agents: Sequence[str] = (),
    ) -> None:
        """Let whoever has this token use the HTTP API and the console, as the `Principal` with these fields."""
        fields = {"name": name, "role": role, "groups": groups, "tenant": tenant, "agents": agents}
        self._access.add_token(token, parse(Principal, fields))

    def authenticate(self, function: AuthenticatorT) -> AuthenticatorT:
        """Register a function from a Starlette request to its `Principal`, or to `None` for a stranger."""
        self._access.authenticators.append(function)
        return function

    def expose(self, *names: str) -> None:
        """Serve these agents and flows to other programs: over OpenAI's protocol at `/v1`, and over MCP at `/mcp`."""
        self._exposed = check_exposed([*self._exposed, *names])

    def instrument(self, *, tracer_provider: Any = None, meter_provider: Any = None) -> None:
        """Have workers send OpenTelemetry spans and metrics: to these providers, else the global ones, else by OTLP."""
        self._telemetry = Telemetry(tracer_provider, meter_provider)
