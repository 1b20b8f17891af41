"""Decides which model gets a turn's next request, and after what pause.

The agent's models are tried in order, each for a limited number of attempts.
"""

import random
from dataclasses import dataclass, replace
from datetime import timedelta

from retinue_activities.requests.failures import Action, Failure, Reason
from retinue_registry.definitions.models import ModelBinding

# The pauses in seconds after a model's first, second and later failures. The last pause repeats.
_QUICK_PAUSES = (0.5, 1, 2, 4)
_OUTAGE_PAUSES = (1, 5, 20, 45)
_LONG_RETRY_AFTER = timedelta(seconds=60)
_JITTER = 0.25
_AT_ONCE = timedelta(milliseconds=1)


@dataclass(frozen=True)
class Attempt:
    """One attempt to get a turn's response from one of the agent's models."""

    number: int
    """The attempt's number in its turn, from 1. Each model owns `per_model` numbers, even if it uses fewer."""
    models: tuple[ModelBinding, ...]
    per_model: int
    """The maximum number of attempts for each model."""

    @property
    def model(self) -> ModelBinding:
        return self.models[self.model_index]

    @property
    def number_on_model(self) -> int:
        """Return the attempt's number among the attempts on the same model, counting from 1."""
        return self.number - self.model_index * self.per_model

    @property
    def is_last_on_model(self) -> bool:
        return self.number_on_model == self.per_model

    @property
    def later_models(self) -> tuple[ModelBinding, ...]:
        return self.models[self.model_index + 1 :]

    @property
    def is_allowed(self) -> bool:
        """Return whether this attempt's number is within the total number of attempts that the agent's models get."""
        return self.model_index < len(self.models)

    def next_after(self, failure: Failure, fallback: ModelBinding | None) -> "tuple[Attempt, timedelta] | None":
        """Return the attempt to make after this attempt has failed and the pause before it, or `None` to give up.

        The next attempt retries the same model, or goes to `fallback`: the first of the agent's later models that this
        worker can use, if there is one.
        """
        waits_long = failure.retry_after is not None and failure.retry_after > _LONG_RETRY_AFTER
        can_retry = failure.action is Action.RETRY and not self.is_last_on_model
        if can_retry and not (waits_long and fallback):
            # Only the last model waits for an outage to end. For earlier models, a fallback can answer sooner.
            waits_out = fallback is None and failure.reason in (Reason.UNAVAILABLE, Reason.RATE_LIMITED)
            pauses = _OUTAGE_PAUSES if waits_out else _QUICK_PAUSES
            pause = failure.retry_after or timedelta(seconds=pauses[min(self.number_on_model, len(pauses)) - 1])
            return replace(self, number=self.number + 1), pause if waits_long else _with_jitter(pause)
        if fallback is None or failure.action is Action.FAIL:
            return None
        return replace(self, number=self.models.index(fallback, self.model_index + 1) * self.per_model + 1), _AT_ONCE

    @property
    def model_index(self) -> int:
        return (self.number - 1) // self.per_model


def _with_jitter(pause: timedelta) -> timedelta:
    """Lengthen a pause by a small random amount, so that runs which failed together do not retry together."""
    return timedelta(milliseconds=round(pause / timedelta(milliseconds=1) * random.uniform(1, 1 + _JITTER)) or 1)
