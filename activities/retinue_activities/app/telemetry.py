"""Turns OpenTelemetry on. Its packages are an optional extra, so only a worker imports them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from retinue_registry.common.errors import RetinueError

if TYPE_CHECKING:
    from retinue_activities.app.otel import Reporter
    from retinue_registry.store.sql.database import Database


class Telemetry:
    """Holds the OpenTelemetry providers that were given to `app.instrument`, until a worker uses them."""

    def __init__(self, tracer_provider: Any, meter_provider: Any) -> None:
        self._providers = tracer_provider, meter_provider
        self._reporter: Reporter | None = None

    @contextmanager
    def observing(self, database: "Database") -> Iterator[None]:
        """Report spans and metrics for what this process commits to `database`, for as long as the block runs."""
        try:
            from retinue_activities.app.otel import Reporter
        except ImportError as error:
            message = "app.instrument needs retinue[otel]. In Retinue's checkout: pip install '.[otel]'"
            raise RetinueError("invalid_setting", message) from error
        reporter = self._reporter = self._reporter or Reporter(*self._providers)
        database.observers.append(reporter.report)
        try:
            yield
        finally:
            database.observers.remove(reporter.report)

    def inside_tool(self, root_id: str, call_key: str) -> AbstractContextManager[None]:
        """Return a context manager that makes the spans of a tool's own code children of the tool call's span."""
        return self._reporter.inside(root_id, call_key) if self._reporter else nullcontext()
