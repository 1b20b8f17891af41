"""Encryption of users' content in the database and in Temporal. It uses Fernet, from the `cryptography` package."""

from collections.abc import Sequence

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from sqlalchemy import Dialect

from retinue_registry.common.errors import DatabaseUnavailable, RetinueError

MARK = "!"
"""The first character of every encrypted value in the database. No JSON text starts with this character."""


class Cipher:
    """A cipher that encrypts with the first of its keys, and decrypts with any of them."""

    def __init__(self, keys: Sequence[str]) -> None:
        try:
            self._fernet = MultiFernet([Fernet(key.strip()) for key in keys])
        except ValueError:
            message = (
                "RETINUE_ENCRYPTION_KEYS holds a value that is not a key. "
                "Use keys from `retinue db new-key`, with commas between them."
            )
            raise RetinueError("invalid_setting", message) from None

    def encrypt(self, data: bytes) -> bytes:
        return self._fernet.encrypt(data)

    def decrypt(self, token: bytes) -> bytes:
        try:
            return self._fernet.decrypt(token)
        except InvalidToken:
            raise _key_missing_error() from None


def _key_missing_error() -> RetinueError:
    message = "The content is encrypted with a key that this process lacks. Add it to RETINUE_ENCRYPTION_KEYS."
    return DatabaseUnavailable("encryption_key_missing", message)


def attach(dialect: Dialect, cipher: Cipher | None) -> None:
    """Store the cipher on an engine's dialect, because column types get the dialect but not the engine."""
    vars(dialect)["retinue_cipher"] = cipher


def seal(text: str, dialect: Dialect) -> str:
    """Encrypt a column's text if the database has a cipher. Otherwise return the text unchanged."""
    cipher: Cipher | None = vars(dialect).get("retinue_cipher")
    return MARK + cipher.encrypt(text.encode()).decode() if cipher else text


def unseal(text: str, dialect: Dialect) -> str:
    """Decrypt a column's text if it is encrypted. Raise `encryption_key_missing` if this process lacks the key."""
    if not text.startswith(MARK):
        return text
    cipher: Cipher | None = vars(dialect).get("retinue_cipher")
    if cipher is None:
        raise _key_missing_error()
    return cipher.decrypt(text[1:].encode()).decode()
