"""Authenticates a request, checks the caller's role, and limits which database rows the request can reach."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr, ValidationError

from retinue._http.common.access import Access, Principal, Role, digest_of
from retinue_activities.runtime import user_code
from retinue_activities.runtime.log import logger
from retinue_registry.common import json_values
from retinue_registry.common.errors import RetinueError
from retinue_registry.common.field_errors import list_problems
from retinue_registry.common.system import current_user
from retinue_registry.store import sessions
from retinue_registry.store.sql import scopes
from retinue_registry.store.sql.database import Database

COOKIE = "retinue_session"
COOKIE_SECONDS = int(sessions.LIFETIME.total_seconds())

_TIMEOUT = timedelta(seconds=30)


class Authentication:
    """Identifies callers by a bearer token, a console session, or the app's own authenticator functions."""

    def __init__(
        self, database: Database, access: Access, tokens: SecretStr | None, local_groups: Sequence[str]
    ) -> None:
        self._database = database
        self.access = Access([*access.authenticators], {**access.tokens})
        if tokens:
            _add_tokens(self.access, tokens.get_secret_value())
        self._local = Principal(name=current_user(), role="admin", groups=tuple(local_groups))

    async def identify(self, request: Request, token: str | None) -> Principal:
        """Return the principal who sent a request, or raise `unauthenticated`.

        The bearer `token` is tried first, or the session cookie if there is no token, and then the app's own
        authenticators. If no authentication is set up, every sender is the local admin.
        """
        if not self.access.is_set_up:
            return self._local  # The `Guards` middleware has already refused requests from other machines.
        if holder := self.access.holder_of(token) if token else await self._signed_in(request):
            return holder
        for authenticator in self.access.authenticators:
            try:
                with scopes.confined_to(None):
                    found = await user_code.call_within(_TIMEOUT, authenticator, request)
            except Exception as error:
                # Other errors are logged only by type, because their text could contain a credential.
                cause = list_problems(error) if isinstance(error, ValidationError) else type(error).__name__
                logger.warning("The app's authenticate failed with %s.", cause)
            else:
                if isinstance(found, Principal):
                    return found
        raise RetinueError("unauthenticated", "Sign in, or send `Authorization: Bearer TOKEN`.")

    async def sign_in(self, token: str) -> str | None:
        """Start a console session and return its secret, or return `None` if the token is unknown.

        The session stops working if its token is removed from the app.
        """
        if self.access.holder_of(token) is None:
            return None
        with scopes.confined_to(None):
            return await self._database.write(sessions.start, digest_of(token))

    async def sign_out(self, request: Request) -> None:
        if secret := request.cookies.get(COOKIE):
            with scopes.confined_to(None):
                await self._database.write(sessions.end, secret)

    async def _signed_in(self, request: Request) -> Principal | None:
        """Return the principal of the request's session cookie, or `None` if there is no valid session."""
        if not (secret := request.cookies.get(COOKIE)):
            return None
        with scopes.confined_to(None):
            token_digest = await self._database.read(sessions.token_digest_of, secret)
        return self.access.tokens.get(token_digest or "")


def _add_tokens(access: Access, text: str) -> None:
    """Add the tokens listed in `text`, which is the JSON value of `RETINUE_TOKENS`, to `access`."""
    try:
        entries = [(entry.pop("token"), Principal.model_validate(entry)) for entry in json_values.loads(text)]
    except (ValueError, TypeError, KeyError, AttributeError):
        entries = []
    if not entries:  # The cause is left out, because it may quote a token.
        shape = '[{"name": "ops", "token": "...", "role": "user|viewer|operator|admin", "groups": ["managers"]}]'
        shape += '. An entry may have a "tenant" of 1 to 64 characters, and a user\'s has its "agents"'
        raise RetinueError("invalid_setting", f"RETINUE_TOKENS must be JSON like {shape}.")
    for token, principal in entries:
        access.add_token(token, principal)


def _scope_of(principal: Principal) -> scopes.TenantScope | None:
    """Return the scope that limits which rows a principal can reach, or `None` if the principal can reach all rows."""
    if principal.role == "user":
        return scopes.TenantScope(principal.tenant or "", principal.name)
    return None if principal.tenant is None else scopes.TenantScope(principal.tenant)


def _requiring(role: Role, *, or_user: bool = False, no_tenant: bool = False) -> Any:
    """Return a FastAPI dependency that authenticates the caller, sets their tenant scope, and requires `role`.

    `or_user` also admits the role `user`. `no_tenant` refuses a caller who belongs to a tenant.
    """

    async def principal(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> Principal:
        gate: Authentication = request.app.state.authentication
        found = await gate.identify(request, bearer.credentials if bearer else None)
        request.state.principal = found
        scopes.change_to(_scope_of(found))
        if not (found.may_act_as(role) or (or_user and found.role == "user")):
            raise RetinueError("forbidden", f"{found.name} has the role {found.role}, and this needs the role {role}.")
        if no_tenant and found.tenant is not None:
            raise RetinueError(
                "forbidden", f"{found.name} belongs to a tenant, and this needs an {role} who belongs to no tenant."
            )
        return found

    return Depends(principal)


Viewer = Annotated[Principal, _requiring("viewer")]
Operator = Annotated[Principal, _requiring("operator")]
Admin = Annotated[Principal, _requiring("admin", no_tenant=True)]
"""An admin of the whole installation, and not of one tenant."""

AdminOfAnyScope = Annotated[Principal, _requiring("admin")]
OperatorOfAll = Annotated[Principal, _requiring("operator", no_tenant=True)]
ViewerOrUser = Annotated[Principal, _requiring("viewer", or_user=True)]
OperatorOrUser = Annotated[Principal, _requiring("operator", or_user=True)]
