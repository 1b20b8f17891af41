"""The HTTP API and the console: thin layers over the Python API, behind one set of guards."""

import asyncio
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.routing import Route

from retinue._client.app_client import AppClient
from retinue._http.api import approvals, bulk, definitions, evals, files, releases, runs, triggers, usage
from retinue._http.api.probes import Probes
from retinue._http.common.access import Access
from retinue._http.common.guards import Guards
from retinue._http.common.principals import Authentication
from retinue._http.common.proxies import PathPrefix, section_of
from retinue._http.common.refusals import ERROR_RESPONSES
from retinue._http.console.routes import PAGE_ROUTERS
from retinue._http.error_responses import handle_errors


def create_asgi(app: AppClient, access: Access, local_groups: Sequence[str], exposed: Sequence[str]) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    asgi = FastAPI(
        title="Retinue", version=version("retinue"), openapi_url="/api/openapi.json", docs_url=None, redoc_url=None
    )
    engine = app._engine
    asgi.state.app, asgi.state.exposed = app, exposed
    # A server that is about to stop sets this, so that replies can end in a way that their clients understand.
    asgi.state.stopping = asyncio.Event()
    asgi.state.authentication = Authentication(engine.database, access, engine.settings.tokens, local_groups)
    for api in (definitions, runs, files, approvals, bulk, usage, releases, evals, triggers):
        asgi.include_router(api.router, prefix="/api", responses=ERROR_RESPONSES)
    if exposed:
        from retinue._http.protocols import chat_completions, mcp_server  # Their SDKs take seconds to import.

        for protocol in (chat_completions, mcp_server):
            asgi.include_router(protocol.router, include_in_schema=False)
    routes = [*Probes(engine).routes()]
    asgi.routes.extend(routes)
    for router in PAGE_ROUTERS:
        asgi.include_router(router, include_in_schema=False)
        routes += [route for route in router.routes if isinstance(route, Route)]
    asgi.mount("/static", StaticFiles(directory=Path(__file__).parent / "console" / "static"))
    console_url = engine.settings.console_url
    asgi.add_middleware(Guards, local_only=not asgi.state.authentication.access.is_set_up, console_url=console_url)
    sections = {"/api", "/v1", "/mcp", "/static", *(section_of(route.path) for route in routes)}
    asgi.add_middleware(PathPrefix, console_url=console_url, sections=sections)
    handle_errors(asgi)
    return asgi
