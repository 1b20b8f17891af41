"""The query with which health checks test the database."""

from sqlmodel import Session


def ping(session: Session) -> bool:
    return bool(session.connection().exec_driver_sql("SELECT 1").scalar())
