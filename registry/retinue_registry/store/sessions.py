"""Sign-ins to the console. They are stored in the database, so that all servers share them and sign-out ends them."""

import hashlib
import secrets
from datetime import timedelta

from sqlalchemy import delete
from sqlmodel import Session, col

from retinue_registry.common.system import now
from retinue_registry.store.sql.batches import delete_batch
from retinue_registry.store.sql.tables import SessionRow

LIFETIME = timedelta(days=14)


def start(session: Session, token_digest: str) -> str:
    """Store a new sign-in for the token with this digest, and return the secret to put in the cookie."""
    delete_batch(session, SessionRow, col(SessionRow.expires_at) <= now())
    secret = secrets.token_urlsafe()
    session.add(SessionRow(digest=_digest(secret), token_digest=token_digest, expires_at=now() + LIFETIME))
    return secret


def token_digest_of(session: Session, secret: str) -> str | None:
    """Return the digest of the token that a cookie's secret signed in with, or `None` if the sign-in has ended."""
    row = session.get(SessionRow, _digest(secret))
    return row.token_digest if row and row.expires_at > now() else None


def end(session: Session, secret: str) -> None:
    session.exec(delete(SessionRow).where(col(SessionRow.digest) == _digest(secret)))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
