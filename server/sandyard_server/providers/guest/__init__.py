"""The client of the guest, the program that is process 1 of a sandbox."""

from sandyard_server.providers.guest.binary import DEADLINE_EXIT_CODE, guest_binary, token_hash
from sandyard_server.providers.guest.capabilities import GUEST_CAPABILITIES
from sandyard_server.providers.guest.client import GuestConnection
from sandyard_server.providers.guest.dialers import Dialer, tcp_dialer, unix_dialer
from sandyard_server.providers.guest.relay import ByteStream, RelayConnection

__all__ = [
    "DEADLINE_EXIT_CODE",
    "GUEST_CAPABILITIES",
    "ByteStream",
    "Dialer",
    "GuestConnection",
    "RelayConnection",
    "guest_binary",
    "tcp_dialer",
    "token_hash",
    "unix_dialer",
]
