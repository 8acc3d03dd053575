"""Puts bound secrets into a request's headers, and says what to mask in its response."""

import binascii
from base64 import b64decode, b64encode
from collections.abc import Sequence

from sandyard_server.network.http1 import Headers, with_header
from sandyard_server.secrets import Credential
from sandyard_server.secrets.masking import Needle


def substitute(headers: Headers, credentials: Sequence[Credential]) -> tuple[Headers, list[Needle]]:
    if not credentials:
        return headers, []
    swaps = {each.placeholder: value for each in credentials if (value := each.header_value)}
    hidden = set(swaps.values())
    result = []
    for name, value in headers:
        if name.lower() == b"authorization" and (login := _swap_in_basic(value, swaps)):
            hidden.add(login.rstrip(b"="))
            value = b"Basic " + login
        elif name.lower() != b"host":
            value = _swap(value, swaps)
        result.append((name, value))
    if result != headers:
        # A server may quote the key, as in an error, and a compressed body could not be masked.
        result = with_header(result, b"Accept-Encoding", b"identity")
    return result, [Needle(value) for value in hidden]


def _swap(text: bytes, swaps: dict[bytes, bytes]) -> bytes:
    for placeholder, value in swaps.items():
        # One each: a head full of placeholders must not grow a thousandfold.
        text = text.replace(placeholder, value, 1)
    return text


def _swap_in_basic(header: bytes, swaps: dict[bytes, bytes]) -> bytes | None:
    """git, pip and `curl -u` send a token inside base64."""
    scheme, _, encoded = header.partition(b" ")
    if scheme.lower() != b"basic":
        return None
    try:
        login = b64decode(encoded.strip(), validate=True)
    except binascii.Error:
        return None
    swapped = _swap(login, swaps)
    return b64encode(swapped) if swapped != login else None
