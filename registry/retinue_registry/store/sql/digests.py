"""Keyed digests, which let queries find rows by a name that is stored encrypted.

Without the installation's secret, nobody can compute a digest from a guessed name.
"""

import hmac
from weakref import WeakKeyDictionary

from sqlalchemy import Engine
from sqlmodel import Session, select

from retinue_registry.store.sql.tables import CatalogRow

_keys = WeakKeyDictionary[Engine, str]()


def of(session: Session, name: str | None) -> str:
    """Return the keyed digest of a name, such as a user's or a group's. Return an empty string if there is no name."""
    if not name:
        return ""
    if (engine := session.connection().engine) not in _keys:
        _keys[engine] = str(session.exec(select(CatalogRow.digest_key)).one())
    return with_key(_keys[engine], name)


def with_key(key: str, name: str) -> str:
    """Return the HMAC of a name under this key. The algorithm must never change, because the digests are stored."""
    return hmac.digest(key.encode(), name.encode(errors="surrogatepass"), "sha256").hex()[:32]
