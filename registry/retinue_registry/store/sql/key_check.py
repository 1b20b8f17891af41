"""Detects a missing encryption key.

Once any process has written with a key, a process without that key is refused before it can write unencrypted content.
"""

from sqlalchemy import update
from sqlmodel import Session, select

from retinue_registry.store.sql.tables import CatalogRow


def verify(session: Session) -> None:
    """Raise `encryption_key_missing` unless this process can decrypt the value stored to test encryption keys."""
    session.exec(select(CatalogRow.key_check)).one()


def write(session: Session) -> None:
    """Store a fixed value, encrypted with this process's first key, on which other processes can test their keys."""
    session.exec(update(CatalogRow).values(key_check="encrypted"))
