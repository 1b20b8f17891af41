"""Who may use the HTTP API and the console."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from pydantic import ConfigDict, model_validator

from retinue_registry.common.errors import RetinueError
from retinue_registry.common.names import Tenant
from retinue_registry.records.approvals import Actor

Role = Literal["user", "viewer", "operator", "admin"]

_SHORTEST_TOKEN = 16


class Principal(Actor):
    """A viewer reads. An operator also starts, cancels, resumes and decides. An admin also changes definitions.

    The role `user` is for a product's own customers, who only start their `agents` and follow their own runs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    role: Role = "viewer"
    tenant: Tenant | None = None
    """If it is set, the principal reaches only this tenant's data, and changes nothing that tenants share."""

    agents: tuple[str, ...] = ()
    """What a `user` may start: each is a name, or `name@version`."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.agents and self.role != "user":
            raise ValueError("Only the role user is held to a list of agents. Use that role, or leave the list out.")
        if self.role == "user" and not self.name.strip():
            raise ValueError("A user's runs are found by the name, so it cannot be blank.")
        return self

    def may_act_as(self, role: Role) -> bool:
        """Whether its role is this one or a higher one."""
        return get_args(Role).index(self.role) >= get_args(Role).index(role)


Authenticator = Callable[[Any], Principal | Awaitable[Principal | None] | None]


@dataclass
class Access:
    authenticators: list[Authenticator] = field(default_factory=list)
    tokens: dict[str, Principal] = field(default_factory=dict, repr=False)
    """Principals by their token's digest, so that the time of a lookup tells nothing about any token."""

    @property
    def is_set_up(self) -> bool:
        return bool(self.tokens or self.authenticators)

    def add_token(self, token: object, principal: Principal) -> None:
        if not isinstance(token, str) or len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
            message = (
                f"The token of '{principal.name}' needs {_SHORTEST_TOKEN} or more ASCII characters. Make a random one."
            )
            raise RetinueError("invalid_setting", message)
        if self.tokens.setdefault(digest_of(token), principal) != principal:
            raise RetinueError("invalid_setting", f"'{principal.name}' has the same token as another. Make a new one.")

    def holder_of(self, token: str) -> Principal | None:
        return self.tokens.get(digest_of(token))


def digest_of(token: str) -> str:
    return hashlib.sha256(token.strip().encode(errors="replace")).hexdigest()
