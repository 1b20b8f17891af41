"""The current time and the logged-in user, as the operating system reports them."""

import getpass
from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)


def current_user() -> str:
    """Return the operating system's user name, which is recorded as the actor when the caller names none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"
