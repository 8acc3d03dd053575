"""Tells a new request id without a trip to the database, which only a repeat needs."""

from sqlite_utils import Database

_BITS = 1 << 24


class RequestIds:
    """One bit for each id's hash. As it fills over millions of creates, more of them ask the database."""

    def __init__(self) -> None:
        self._bits = bytearray(_BITS // 8)

    def load(self, db: Database) -> None:
        for (request_id,) in db.conn.execute("SELECT request_id FROM sandboxes WHERE request_id NOT NULL"):
            self.note(request_id)

    def note(self, request_id: str) -> bool:
        """Returns whether it may have been noted before."""
        index, bit = divmod(hash(request_id) % _BITS, 8)
        seen = self._bits[index] >> bit & 1
        self._bits[index] |= 1 << bit
        return bool(seen)
