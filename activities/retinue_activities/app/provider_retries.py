"""Turns off the retries in providers' own clients, which would multiply Retinue's retries.

Most clients accept the request setting `max_retries`. This module handles Bedrock and xAI, whose clients do not.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic_ai.models import Model
    from pydantic_ai.providers import Provider


def build_provider(name: str) -> "Provider[Any]":
    """Build the Pydantic AI provider with this name. The provider for xAI is built with its retries turned off."""
    from pydantic_ai.providers import infer_provider

    return _xai_provider() if name == "xai" else infer_provider(name)


def without_own_retries(model: "Model") -> "Model":
    """Turn off botocore's retries if the model is on Bedrock, and return the model."""
    client = getattr(model, "client", None) if model.system == "bedrock" else None
    if events := getattr(getattr(client, "meta", None), "events", None):
        # In botocore, the first handler that answers decides whether a request is retried.
        events.register_first("needs-retry.bedrock-runtime", lambda **_: False, unique_id="retinue-no-retries")
    return model


def _xai_provider() -> "Provider[Any]":
    from pydantic_ai.providers.xai import XaiProvider
    from xai_sdk import AsyncClient

    class WithoutRetries(XaiProvider):
        # A gRPC channel belongs to the event loop that creates it, so the client is built at the first request.
        @cached_property
        def client(self) -> Any:
            return AsyncClient(channel_options=[("grpc.enable_retries", 0)])

    return WithoutRetries()
