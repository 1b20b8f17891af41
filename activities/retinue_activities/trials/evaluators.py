"""Evaluators that check a trial's stored calls and cost.

The tool evaluators of `pydantic-evals` cannot be used, because they read spans that only the trial's worker has.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext

from retinue_registry.common.names import tool_name_for_model

Context = EvaluatorContext[Any, Any, Any]


@dataclass(repr=False)
class _NamesEvaluator(Evaluator[Any, Any, Any]):
    """The base class of the evaluators that take one name or a list of names."""

    names: list[str] | str

    def __post_init__(self) -> None:
        given = [self.names] if isinstance(self.names, str) else self.names
        self.names = TypeAdapter(list[str]).validate_python(given)

    def evaluate(self, ctx: Context) -> EvaluationReason:
        raise NotImplementedError

    def _tools(self, ctx: Context, *, called: bool) -> list[str]:
        """Return the tools in `self.names` that the evaluated run called, or did not call if `called` is false."""
        made = set(map(tool_name_for_model, ctx.attributes["tools"]))
        return [name for name in self.names if (tool_name_for_model(name) in made) == called]


@dataclass(repr=False)
class ToolsCalled(_NamesEvaluator):
    """Passes if each of these tools was called, by any run in the tree."""

    def evaluate(self, ctx: Context) -> EvaluationReason:
        return _pass_if_empty(self._tools(ctx, called=False), "Not called")


@dataclass(repr=False)
class ToolsNotCalled(_NamesEvaluator):
    """Passes if none of these tools was called."""

    def evaluate(self, ctx: Context) -> EvaluationReason:
        return _pass_if_empty(self._tools(ctx, called=True), "Called")


@dataclass(repr=False)
class CalleesCalled(_NamesEvaluator):
    """Passes if each of these agents was called, at any depth."""

    def evaluate(self, ctx: Context) -> EvaluationReason:
        return _pass_if_empty([name for name in self.names if name not in ctx.attributes["callees"]], "Not called")


@dataclass(repr=False)
class MaxCost(Evaluator[Any, Any, Any]):
    """Passes if the whole tree cost at most this many US dollars."""

    dollars: float

    def __post_init__(self) -> None:
        self.dollars = TypeAdapter(float).validate_python(self.dollars)

    def evaluate(self, ctx: Context) -> EvaluationReason:
        if (cost := ctx.metrics.get("cost")) is None:
            return EvaluationReason(False, "A model's price is unknown. Give it with app.add_price.")
        return EvaluationReason(cost <= self.dollars, f"The trial cost ${cost:g}, and the limit is ${self.dollars:g}.")


def _pass_if_empty(names: list[str], prefix: str) -> EvaluationReason:
    """Return a passing result if `names` is empty, or else a failing result that lists the names after `prefix`."""
    return EvaluationReason(not names, f"{prefix}: {', '.join(names)}." if names else None)


OWN_EVALUATORS: tuple[type[Evaluator[Any, Any, Any]], ...] = (ToolsCalled, ToolsNotCalled, CalleesCalled, MaxCost)
