"""The FastAPI dependency that gives a route the Retinue app being served."""

from typing import Annotated

from fastapi import Depends, Request

from retinue._client.app_client import AppClient


async def _current_app(request: Request) -> AppClient:
    app: AppClient = request.app.state.app
    return app


App = Annotated[AppClient, Depends(_current_app)]
