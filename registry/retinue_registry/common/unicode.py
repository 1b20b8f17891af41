"""Making text safe to store and to send as UTF-8."""


def well_formed(text: str) -> str:
    """Return the text with each lone surrogate replaced by `?`, because UTF-8 cannot encode a lone surrogate."""
    return text if text.isascii() else text.encode(errors="replace").decode()
