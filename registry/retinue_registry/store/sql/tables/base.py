"""The base class and the index helper that all tables use."""

from sqlalchemy import Index, MetaData, text
from sqlmodel import SQLModel


class Table(SQLModel):
    # Separate metadata and the `retinue_` prefix keep these tables from colliding with the user's own.
    metadata = MetaData()


def index_where(name: str, condition: str, *columns: str) -> Index:
    """Return a partial index, which covers only the rows that meet the SQL condition. Other rows cost it nothing."""
    return Index(name, *columns, sqlite_where=text(condition), postgresql_where=text(condition))
