"""The console's routes for signing in, with a token or through the identity provider, and for signing out."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from retinue._http.auth.oidc import refusal_by_provider
from retinue._http.auth.principals import COOKIE, PROVIDER_SESSION, TOKEN_SESSION, authentication_of
from retinue._http.common.current_app import app_of
from retinue._http.common.proxies import is_https, origin_of
from retinue._http.console import sign_in_attempts
from retinue._http.console.pages import base_of, href, page, redirect
from retinue._http.console.sign_in_attempts import Attempt
from retinue_registry.common import limits
from retinue_registry.common.errors import RetinueError

if TYPE_CHECKING:
    from retinue._http.auth.identity_provider import IdentityProvider

router = APIRouter()

_OWN_PATH = re.compile(r"/(?!/)[^\\\s]*")


@router.get("/sign-in")
async def form(request: Request, next: str = "/") -> Response:
    return _form(request, next)


@router.post("/sign-in")
async def sign_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/") -> Response:
    try:
        return _enter(request, await authentication_of(request).sign_in(token), TOKEN_SESSION, next)
    except RetinueError as error:
        return _form(request, next, error)


# A link leads here, and not a form, because the Content-Security-Policy keeps a form's redirects on this site.
@router.get("/sign-in/provider")
async def go_to_provider(request: Request, next: str = "/") -> Response:
    provider, callback = _provider(request), href(request, "sign-in", "callback")
    attempt = Attempt(origin_of(request, _console_url(request)) + callback, _own_path(next))
    try:
        url = await provider.authorization_url(attempt.redirect_uri, attempt.state, attempt.nonce, attempt.verifier)
    except RetinueError as error:
        return _form(request, next, error)
    response = RedirectResponse(url, 303)
    _set_cookie(request, response, attempt.cookie_name, attempt.cookie_value, sign_in_attempts.LIFETIME, callback)
    return response


@router.get("/sign-in/callback")
async def come_back(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
    provider = _provider(request)
    request.scope["query_string"] = b""  # The server's access log would show the code.
    if (attempt := Attempt.of(request, state)) is None:
        message = "That sign-in took too long, was used already, or began in another browser. Sign in again."
        # Some providers leave the state out when they refuse.
        return _form(request, "/", refusal_by_provider(error) if error else RetinueError("unauthenticated", message))
    try:
        if error or not code:
            raise refusal_by_provider(error)
        claims = await provider.claims_of_code(code, attempt.redirect_uri, attempt.nonce, attempt.verifier)
        response = _enter(
            request, await authentication_of(request).sign_in_with(claims), PROVIDER_SESSION, attempt.next
        )
    except RetinueError as refusal:
        response = _form(request, attempt.next, refusal)
    response.delete_cookie(attempt.cookie_name, href(request, "sign-in", "callback"))
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    await authentication_of(request).sign_out(request)
    response = redirect(request, "sign-in")
    if COOKIE in request.cookies:
        for path in dict.fromkeys([base_of(request) or "/", "/"]):  # The cookie may predate the path prefix.
            response.delete_cookie(COOKIE, path)
    return response


def to_sign_in(request: Request) -> Response:
    """Redirect to the sign-in page, which afterwards returns the visitor to the page that they were on.

    A form that was submitted is not submitted again. The form's page shows a notice that says so.
    """
    own = href(request, *request.scope["path"].removeprefix(request.scope["root_path"]).split("/")[1:])
    path, query = own.removeprefix(base_of(request)), request.url.query
    if request.method != "GET":
        try:
            source = urlsplit(request.headers.get("referer", ""))
        except ValueError:
            source = urlsplit("")
        path, query = source.path.removeprefix(base_of(request)), "&".join(filter(None, [source.query, "unsent=1"]))
    return redirect(request, "sign-in", next="?".join(filter(None, [path or "/", query])))


def _form(request: Request, next: str, error: RetinueError | None = None) -> Response:
    authentication = authentication_of(request)
    ways = {"has_provider": bool(authentication.provider), "has_tokens": bool(authentication.access.tokens)}
    return page(request, "sign_in.html", next=_own_path(next), error=error, **ways)


def _enter(request: Request, secret: str, lifetime: timedelta, next: str) -> Response:
    """Give the browser a new session's cookie, and send it on to the page that it wanted."""
    response = RedirectResponse(base_of(request) + _own_path(next), 303)
    _set_cookie(request, response, COOKIE, secret, lifetime, base_of(request) or "/")
    return response


def _set_cookie(request: Request, response: Response, name: str, value: str, lifetime: timedelta, path: str) -> None:
    # With SameSite=Lax, a browser sends the cookie when it comes from the provider, or from a link in a hook's message.
    seconds, secure = int(lifetime.total_seconds()), is_https(request, _console_url(request))
    response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax")


def _provider(request: Request) -> "IdentityProvider":
    if provider := authentication_of(request).provider:
        return provider
    raise RetinueError("not_found", "This app has no identity provider. Add one with app.add_oidc.")


def _console_url(request: Request) -> str | None:
    return app_of(request)._engine.settings.console_url


def _own_path(wanted: str) -> str:
    """Return `wanted` if it is a path on this site, and otherwise `/`, so a sign-in never leads to another site."""
    return wanted if len(wanted) <= limits.REDIRECT_CHARACTERS and _OWN_PATH.fullmatch(wanted) else "/"
