"""Sends one request to a provider through Pydantic AI, and works out the cost of the response."""

import asyncio
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from pydantic_ai import direct
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings as ProviderSettings
from pydantic_ai.tools import ToolDefinition

from retinue_activities.app.providers import Price
from retinue_activities.requests.failures import Failure, Reason, RequestFailed
from retinue_activities.requests.live_text import LiveText
from retinue_activities.requests.reply_limits import ReplyLimits
from retinue_registry.common.durations import format_duration
from retinue_registry.common.limits import MODEL_TIMEOUT
from retinue_registry.definitions.models import ModelSettings
from retinue_registry.records.runs import Usage

_MAX_TOKEN_COUNT = 10**9


@dataclass(frozen=True)
class Request:
    """Everything that is sent to a model in one request."""

    model: Model
    messages: list[ModelMessage]
    """The messages, which `fit_transcript` has already adapted to the provider."""
    instructions: str
    settings: ModelSettings
    tools: Sequence[ToolDefinition] = ()
    native_schema: Mapping[str, Any] | None = None
    """The output schema that the provider is asked to enforce, if any."""


async def send(request: Request, live: LiveText | None) -> ModelResponse:
    """Send a request to a model and return the complete response.

    If `live` is given and the model and its settings allow streaming, the text also goes to clients that watch the run
    as it arrives. Raises `RequestFailed` on a timeout or a size limit, and passes the provider's errors on.
    """
    timeout, limits = request.settings.timeout or MODEL_TIMEOUT, ReplyLimits()
    try:
        # The HTTP client's timeout applies to each read, so it never stops a provider that sends a byte at a time.
        async with asyncio.timeout(timeout.total_seconds()) as deadline:
            with limits.enforced():
                response = await _request(request, live, limits)
    except TimeoutError:
        if not deadline.expired():
            raise
        cause = f"the reply was not complete within the timeout of {format_duration(timeout)}"
        raise RequestFailed(Failure.of(Reason.UNAVAILABLE, cause)) from None
    limits.check_reply(response)
    return response


async def _request(request: Request, live: LiveText | None, limits: ReplyLimits) -> ModelResponse:
    model, settings, schema = request.model, request.settings, request.native_schema
    parameters = ModelRequestParameters(
        function_tools=list(request.tools),
        instruction_parts=[InstructionPart(request.instructions)] if request.instructions.strip() else None,
        output_mode="text" if schema is None else "native",
        output_object=None if schema is None else OutputObjectDefinition(copy.deepcopy(dict(schema)), "answer"),
    )
    messages = model.prepare_messages(request.messages, parameters)
    options = _provider_settings(settings, model)
    if live is None or settings.stream is False or not _can_stream(model):
        return await direct.model_request(model, messages, model_settings=options, model_request_parameters=parameters)
    async with (
        direct.model_request_stream(
            model, messages, model_settings=options, model_request_parameters=parameters
        ) as stream,
        live.streaming_from(lambda: stream.get().text or ""),
    ):
        async for event in stream:
            limits.check_event(event)
    if model.base_url and _ended_early(stream.get()):
        raise ModelAPIError(model.model_name, "The stream ended before the response did.")
    return stream.get()


def _can_stream(model: Model) -> bool:
    """Return whether the model implements streaming. A `FunctionModel` does so only if it has a stream function."""
    return (
        type(model).request_stream is not Model.request_stream and getattr(model, "stream_function", True) is not None
    )


def _ended_early(response: ModelResponse) -> bool:
    """Return whether a stream ended before the response was complete.

    A proxy can close a stream early without an error, and Pydantic AI may then assume a finish reason. So a finish
    reason counts only if the provider itself sent it, or if the provider also reported output tokens.
    """
    has_provider_reason = not {"finish_reason", "refusal"}.isdisjoint(response.provider_details or {})
    return not has_provider_reason and (response.finish_reason is None or not response.usage.output_tokens)


def _provider_settings(settings: ModelSettings, model: Model) -> ProviderSettings:
    """Convert a definition's model settings to Pydantic AI's, and turn off the client's own retries."""
    values = settings.model_dump(mode="json", exclude_none=True, exclude={"stream"})
    if settings.timeout is not None:
        values["timeout"] = settings.timeout.total_seconds()
    if "max_retries" not in model.unsupported_settings:
        values["max_retries"] = 0  # Temporal retries. Retries in the client would multiply the requests.
    return cast(ProviderSettings, values)


def usage_of(model: Model, response: ModelResponse, price: Price | None) -> Usage:
    """Return a response's token counts and cost. The cost uses `price` if given, or else Pydantic AI's price list."""
    # An absurdly large token count would overflow its database column, and the response could not be stored.
    counted = copy.copy(response.usage)
    counted.input_tokens = min(counted.input_tokens, _MAX_TOKEN_COUNT)
    counted.output_tokens = min(counted.output_tokens, _MAX_TOKEN_COUNT)
    cost = price.of(counted) if price else _cost(model, dataclasses.replace(response, usage=counted))
    return Usage(input_tokens=counted.input_tokens, output_tokens=counted.output_tokens, cost=cost)


def has_price(model: Model) -> bool:
    """Return whether Pydantic AI's price list has this model."""
    unsent = ModelResponse([], model_name=model.model_name, provider_name=model.system, provider_url=model.base_url)
    return _cost(model, unsent) is not None


def _cost(model: Model, response: ModelResponse) -> float | None:
    """Return a response's cost in US dollars from Pydantic AI's price list, or `None` if the model is not listed."""
    # A provider may answer under a dated name that the price list does not have yet.
    for name in dict.fromkeys([response.model_name, model.model_name]):
        with suppress(LookupError, ValueError):
            return float(dataclasses.replace(response, model_name=name).cost().total_price)
    return None
