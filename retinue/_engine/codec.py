"""Encrypts the data that is sent to Temporal: payloads, summaries, details and failure messages."""

from collections.abc import Sequence
from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)

from retinue_activities.wire import IN_THE_CLEAR
from retinue_registry.store.sql.encryption import Cipher

_ENCODING = b"binary/retinue-fernet"


class EncryptingCodec(PayloadCodec):
    """Encrypts payloads after the user's own codec, if there is one, has encoded them.

    Decoding also accepts a payload that is not encrypted, such as a Schedule's input.
    """

    def __init__(self, cipher: Cipher, inner: PayloadCodec | None) -> None:
        self._cipher = cipher
        self._inner = inner

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        plain = await self._inner.encode(payloads) if self._inner else payloads
        return [
            one
            if IN_THE_CLEAR in given.metadata
            else Payload(metadata={"encoding": _ENCODING}, data=self._cipher.encrypt(one.SerializeToString()))
            for one, given in zip(plain, payloads if len(plain) == len(payloads) else plain, strict=True)
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        plain = [
            Payload.FromString(self._cipher.decrypt(one.data)) if one.metadata.get("encoding") == _ENCODING else one
            for one in payloads
        ]
        return await self._inner.decode(plain) if self._inner else plain


def encrypting(converter: DataConverter, cipher: Cipher | None) -> DataConverter:
    """Return a copy of the converter that encrypts payloads with `cipher`.

    Return `converter` itself if `cipher` is `None` or the converter already encrypts.
    """
    if cipher is None or isinstance(converter.payload_codec, EncryptingCodec):
        return converter
    failures = converter.failure_converter_class
    return replace(
        converter,
        payload_codec=EncryptingCodec(cipher, converter.payload_codec),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes
        if failures is DefaultFailureConverter
        else failures,
    )
