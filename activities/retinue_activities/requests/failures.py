"""Classifies a model's reply or a provider's error: whether the request failed, why, and what to do next."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import Enum, StrEnum, auto
from typing import Any

import httpx2
from pydantic_ai import exceptions as errors
from pydantic_ai.messages import ModelResponse

from retinue_registry.common import limits, unicode
from retinue_registry.definitions.models import ModelBinding
from retinue_registry.records.runs import Outcome


class Action(Enum):
    """What to do after a request has failed."""

    RETRY = auto()
    TRIM = auto()
    """Send less of the transcript. If nothing more can be left out, try the next model."""
    NEXT_MODEL = auto()
    FAIL = auto()


class Reason(StrEnum):
    """The `reason` of a `model_error`. Programs rely on these values."""

    UNAVAILABLE = auto()
    RATE_LIMITED = auto()
    EMPTY = auto()
    INVALID_RESPONSE = auto()
    CONTEXT_OVERFLOW = auto()
    QUOTA = auto()
    AUTHENTICATION = auto()
    MODEL_NOT_FOUND = auto()
    REFUSED = auto()
    MAX_TOKENS = auto()
    TOO_MANY_CALLS = auto()
    TOO_LARGE = auto()
    INVALID_REQUEST = auto()


# For each reason: the default action, and the advice that ends the run's error message.
_HANDLING = {
    Reason.UNAVAILABLE: (Action.RETRY, "Resume the run once the provider is back, or add fallback_models."),
    Reason.RATE_LIMITED: (Action.RETRY, "Resume the run later, and lower the load with app.limit_provider."),
    Reason.EMPTY: (Action.RETRY, "Tell the model in its instructions always to end with an answer, or use another."),
    Reason.INVALID_RESPONSE: (Action.RETRY, "Check that the endpoint speaks this provider's protocol."),
    Reason.CONTEXT_OVERFLOW: (
        Action.TRIM,
        "Shorten the input or the tool's result, or use a model with a larger window.",
    ),
    Reason.QUOTA: (Action.NEXT_MODEL, "Add credit to the account or raise its limit, and resume the run."),
    Reason.AUTHENTICATION: (Action.NEXT_MODEL, "Check the key on the workers, and that it may use this model."),
    Reason.MODEL_NOT_FOUND: (Action.NEXT_MODEL, "Check the model's name, that it is not retired, and the base URL."),
    Reason.REFUSED: (Action.NEXT_MODEL, "Reword the input or the instructions."),
    Reason.MAX_TOKENS: (Action.NEXT_MODEL, "Raise the model's max_tokens, or lower its thinking."),
    Reason.TOO_MANY_CALLS: (Action.FAIL, "Tell the model to work in batches."),
    Reason.TOO_LARGE: (Action.FAIL, "Set the model's max_tokens, or tell it to write less."),
    Reason.INVALID_REQUEST: (Action.FAIL, "Check the model's settings, and the schemas of its tools."),
}

# Codes and finish reasons that providers document, and that Pydantic AI does not sort into its own categories.
_REASON_OF_CODE = {
    "exceed_context_size_error": Reason.CONTEXT_OVERFLOW,  # llama.cpp
    "string_above_max_length": Reason.CONTEXT_OVERFLOW,  # OpenAI
    "content_filter": Reason.REFUSED,  # Azure
    "content_policy_violation": Reason.REFUSED,  # OpenAI
    "invalid_prompt": Reason.REFUSED,  # OpenAI
    "model_decommissioned": Reason.MODEL_NOT_FOUND,  # Groq
}
_REASON_OF_FINISH = {
    "content_filter": Reason.REFUSED,
    "guardrail_intervened": Reason.REFUSED,  # Bedrock
    "error": Reason.UNAVAILABLE,
    "abort": Reason.UNAVAILABLE,  # vLLM
    "insufficient_system_resource": Reason.UNAVAILABLE,  # DeepSeek
    "pause_turn": Reason.UNAVAILABLE,  # Anthropic
}
_REASON_OF_STATUS = {409: Reason.UNAVAILABLE, 410: Reason.MODEL_NOT_FOUND, 413: Reason.CONTEXT_OVERFLOW}
# The first class that matches the error decides, so subclasses come before their base classes.
_REASON_OF_CLASS: dict[type[Exception], Reason] = {
    errors.ModelQuotaExceededError: Reason.QUOTA,
    errors.ModelContextWindowExceededError: Reason.CONTEXT_OVERFLOW,
    errors.ModelAuthenticationError: Reason.AUTHENTICATION,
    errors.ModelNotFoundError: Reason.MODEL_NOT_FOUND,
    errors.ModelRateLimitError: Reason.RATE_LIMITED,
    errors.ContentFilterError: Reason.REFUSED,
    errors.ModelEmptyResponseError: Reason.EMPTY,
    errors.ModelInvalidResponseError: Reason.INVALID_RESPONSE,
    errors.ModelRequestRejectedError: Reason.INVALID_REQUEST,
    errors.UserError: Reason.INVALID_REQUEST,
    errors.ModelAPIError: Reason.UNAVAILABLE,
    # A user's own model class may pass on the errors of its connection as they are.
    ConnectionError: Reason.UNAVAILABLE,
    TimeoutError: Reason.UNAVAILABLE,
    httpx2.TransportError: Reason.UNAVAILABLE,
}
# A user's own provider may raise a plain `ModelHTTPError`, which only its status classifies. A 5xx is `UNAVAILABLE`.
_REASON_OF_BARE_STATUS = {
    401: Reason.AUTHENTICATION,
    402: Reason.QUOTA,
    403: Reason.AUTHENTICATION,
    404: Reason.MODEL_NOT_FOUND,
    408: Reason.UNAVAILABLE,
    429: Reason.RATE_LIMITED,
}
_MAX_CAUSE_LENGTH = 2000
# Local models put their reasoning in `<think>` tags, which Pydantic AI removes from the text on some protocols only.
# The group is atomic and not possessive, because Python before 3.11.5 mismatches a lookahead in a possessive group.
_ONLY_REASONING = re.compile(r"\s*<think>(?>.*?</think>\s*|.*)", re.DOTALL)


@dataclass(frozen=True)
class Failure:
    """Describes why a request to a model gave no usable response, and what to do next."""

    reason: Reason
    cause: str
    """A description of what happened, for the operator. It may quote the provider."""
    action: Action
    retry_after: timedelta | None = None
    status: int | None = None
    """The status code of the HTTP response, if there was a response."""

    @classmethod
    def of(cls, reason: Reason, cause: str) -> "Failure":
        """Build the failure of a model request, with the default action (such as a retry) for its reason.

        `cause` says what happened, and is cut short if it is very long.
        """
        return cls(reason, unicode.well_formed(cause)[:_MAX_CAUSE_LENGTH], _HANDLING[reason][0])

    def outcome(self, model: ModelBinding, requests: int = 1) -> Outcome:
        """Return the `model_error` outcome of a run that ends with this failure, with advice on how to fix it.

        The message names `model`, and says how many `requests` to that model failed.
        """
        times = f" {requests} times" if requests > 1 else ""
        # `provider_text.py` finds the cause by the words before it, to keep it from tenants.
        message = f"The request to {model} failed{times}: {self.cause.rstrip('.')}. {_HANDLING[self.reason][1]}"
        return Outcome.failed("model_error", message, self.reason.value)


class RequestFailed(Exception):
    """Raised to abort a request whose failure has already been classified."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def failure_of_error(error: Exception, redact: Callable[[str], str] = str) -> Failure:
    """Classify an exception that a request to a model raised, taking the provider's retry headers into account."""
    if isinstance(error, RequestFailed):
        return error.failure
    failure = Failure.of(_reason_of(error), redact(str(error)) or type(error).__name__)
    if not isinstance(error, errors.ModelAPIError):
        # An exception from a parser, or from the user's own model class, would only be raised again by a retry.
        would_recur = failure.action is Action.RETRY and failure.reason is not Reason.UNAVAILABLE
        return replace(failure, action=Action.NEXT_MODEL) if would_recur else failure
    failure = replace(failure, status=getattr(error, "status_code", None))
    # The model is an agent that another Retinue server serves. A retry would run that agent's tools again.
    if error.provider_error_type == "run_error":
        return replace(Failure.of(Reason.UNAVAILABLE, failure.cause), action=Action.NEXT_MODEL)
    if seconds := error.retry_after or _fractional_retry_after(error):
        failure = replace(failure, retry_after=timedelta(seconds=min(seconds, limits.LONGEST_WAIT.total_seconds())))
    # The retry header of a stream is ignored, because it was sent before the error happened.
    should_retry = (
        error.provider_retry_hint if isinstance(error, errors.ModelHTTPError) and not error.in_stream else None
    )
    if should_retry is True and failure.reason not in (Reason.QUOTA, Reason.CONTEXT_OVERFLOW):
        return replace(failure, action=Action.RETRY)
    if should_retry is False and failure.action is Action.RETRY:
        return replace(failure, action=Action.NEXT_MODEL)
    return failure


def failure_of_reply(response: ModelResponse) -> Failure | None:
    """Return why a response cannot be used, or `None` if it ended properly and has an answer or tool calls."""
    details = response.provider_details or {}
    raw_finish_reason = str(details.get("finish_reason"))
    for finish_reason in (raw_finish_reason, str(response.finish_reason)):
        if reason := _REASON_OF_FINISH.get(finish_reason):
            return Failure.of(reason, f"the reply ended with {finish_reason!r}. {details.get('refusal') or ''}".strip())
    if (calls := len(response.tool_calls)) > limits.CALLS_PER_TURN:
        cause = f"it made {calls} calls in one turn, and the limit is {limits.CALLS_PER_TURN}"
        return Failure.of(Reason.TOO_MANY_CALLS, cause)
    text = response.text or ""
    if calls or (text.strip() and not _ONLY_REASONING.fullmatch(text)):
        return None
    if raw_finish_reason == "model_context_window_exceeded":
        return Failure.of(Reason.CONTEXT_OVERFLOW, "the window had no room left for an answer")
    if response.finish_reason == "length":
        return Failure.of(Reason.MAX_TOKENS, "the reply was cut off before it had an answer")
    return Failure.of(
        Reason.EMPTY,
        "the reply had reasoning, and no answer" if response.thinking or text.strip() else "the reply was empty",
    )


def with_closed_reasoning(body: Any) -> Any:
    """Close the `<think>` tag of a chat completion that has only reasoning, and return the completion.

    Pydantic AI drops a tag that never closes, so the reasoning would pass as the answer.
    """
    match body:
        case {"choices": [{"message": {"content": str(text)} as message}, *_]}:
            if _ONLY_REASONING.fullmatch(text) and "</think>" not in text:
                message["content"] += "</think>"
    return body


def _fractional_retry_after(error: errors.ModelAPIError) -> float | None:
    """Return the seconds in a `Retry-After` header that has a fraction, such as `1.5`, or else `None`.

    Pydantic AI reads only whole seconds, as HTTP specifies. OpenAI's and Anthropic's clients accept fractions too.
    """
    header = (error.headers or {}).get("retry-after", "") if isinstance(error, errors.ModelHTTPError) else ""
    return float(header) if re.fullmatch(r"[0-9]{1,9}\.[0-9]+", header) else None


def _reason_of(error: Exception) -> Reason:
    """Return the reason for an error, from the provider's error code, else the HTTP status, else the error's class."""
    if isinstance(error, errors.ModelAPIError):
        for code in (error.provider_error_code, error.provider_error_type):
            if reason := _REASON_OF_CODE.get(code or ""):
                return reason
    if isinstance(error, errors.ModelHTTPError):
        if reason := _REASON_OF_STATUS.get(error.status_code):
            return reason
        if type(error) is errors.ModelHTTPError and error.status_code < 500:
            return _REASON_OF_BARE_STATUS.get(error.status_code, Reason.INVALID_REQUEST)
    return next(
        (reason for kind, reason in _REASON_OF_CLASS.items() if isinstance(error, kind)), Reason.INVALID_RESPONSE
    )
