"""Edits the text of `/etc/passwd` and `/etc/group`, so that an image needs no useradd."""

from itertools import count

from sandyard.errors import FailedPrecondition
from sandyard.v1.workspace_pb2 import Manifest, ManifestUser

PASSWD, GROUP = "/etc/passwd", "/etc/group"
_FIRST_ID = 1000
#: No password. Unlike `x`, it needs no line in `/etc/shadow`.
_LOCKED = "*"


class _Table:
    """Lines that it does not understand stay as they are."""

    def __init__(self, text: str, width: int) -> None:
        self._rows = [line.split(":") for line in text.removesuffix("\n").split("\n")] if text else []
        self._changed = False
        self._text = text
        self.by_name: dict[str, list[str]] = {}
        self.by_id: dict[int, list[str]] = {}
        for row in self._rows:
            if len(row) == width and _is_id(row[2]):
                self._index(row)

    def __str__(self) -> str:
        return "".join(":".join(row) + "\n" for row in self._rows) if self._changed else self._text

    def add(self, name: str, number: int, *rest: str) -> None:
        self._rows.append([name, _LOCKED, str(number), *rest])
        self._index(self._rows[-1])
        self._changed = True

    def append_to(self, row: list[str], member: str) -> None:
        if member not in row[-1].split(","):
            row[-1] = f"{row[-1]},{member}".lstrip(",")
            self._changed = True

    def is_new(self, field: str, name: str, number: int | None) -> bool:
        if name in self.by_name:
            if number is not None and int(self.by_name[name][2]) != number:
                raise FailedPrecondition(
                    f"{field}: {name} exists with the id {self.by_name[name][2]}", field=field
                )
            return False
        if number is not None and number in self.by_id:
            raise FailedPrecondition(
                f"{field}: the id {number} is that of {self.by_id[number][0][:64]!r}", field=field
            )
        return True

    def _index(self, row: list[str]) -> None:
        self.by_name.setdefault(row[0], row)
        self.by_id.setdefault(int(row[2]), row)


class Accounts:
    def __init__(self, passwd: str, group: str) -> None:
        self._users = _Table(passwd, 7)
        self._groups = _Table(group, 4)
        #: The home folder and owner of each user that was added.
        self.homes: list[tuple[str, str]] = []

    def texts(self) -> dict[str, str]:
        return {GROUP: str(self._groups), PASSWD: str(self._users)}

    def add(self, manifest: Manifest) -> None:
        asked = {user.uid for user in manifest.users} | {group.gid for group in manifest.groups}
        for index, group in enumerate(manifest.groups):
            gid = group.gid if group.HasField("gid") else None
            if self._groups.is_new(f"manifest.groups[{index}]", group.name, gid):
                self._groups.add(group.name, self._free_id(asked) if gid is None else gid, "")
        for index, user in enumerate(manifest.users):
            self._add_user(f"manifest.users[{index}]", user, asked)
        for index, user in enumerate(manifest.users):
            for name in user.groups:
                self._join(f"manifest.users[{index}].groups", user.name, name)
        for index, group in enumerate(manifest.groups):
            for name in group.users:
                self._join(f"manifest.groups[{index}].users", name, group.name)

    def ids(self, field: str, owner: str) -> tuple[int, int]:
        """Reads `user[:group]`. A number with no account has group 0, as in Docker."""
        user, _, group = (owner or "0").partition(":")
        user = "0" if user == "root" else user
        row = self._users.by_id.get(int(user)) if _is_id(user) else _known(field, "user", user, self._users)
        uid = int(row[2] if row else user)
        if not group:
            return uid, int(row[3]) if row and _is_id(row[3]) else 0
        group = "0" if group == "root" else group
        return uid, int(group if _is_id(group) else _known(field, "group", group, self._groups)[2])

    def _add_user(self, field: str, user: ManifestUser, asked: set[int]) -> None:
        uid = user.uid if user.HasField("uid") else None
        if not self._users.is_new(field, user.name, uid):
            return
        uid = self._free_id(asked) if uid is None else uid
        if user.name not in self._groups.by_name:
            self._groups.add(user.name, self._free_id(asked) if uid in self._groups.by_id else uid, "")
        gid = self._groups.by_name[user.name][2]
        home = user.home or f"/home/{user.name}"
        self._users.add(user.name, uid, gid, "", home, user.shell or "/bin/sh")
        self.homes.append((home, f"{uid}:{gid}"))

    def _join(self, field: str, user: str, group: str) -> None:
        _known(field, "user", user, self._users)
        self._groups.append_to(_known(field, "group", group, self._groups), user)

    def _free_id(self, asked: set[int]) -> int:
        taken = asked.union(self._users.by_id, self._groups.by_id)
        return next(number for number in count(_FIRST_ID) if number not in taken)


def _known(field: str, kind: str, name: str, table: _Table) -> list[str]:
    if name not in table.by_name:
        raise FailedPrecondition(
            f"{field}: there is no {kind} {name} in the sandbox or the manifest", field=field
        )
    return table.by_name[name]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**32
