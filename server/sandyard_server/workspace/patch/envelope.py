"""Takes a request's patch apart into one operation for each file."""

from sandyard.errors import InvalidArgument
from sandyard.v1.file_service_pb2 import (
    PATCH_ACTION_ADD,
    PATCH_ACTION_DELETE,
    PATCH_ACTION_UPDATE,
    ApplyPatchRequest,
    PatchAction,
    PatchOperation,
)
from sandyard_server import checks
from sandyard_server.workspace import names
from sandyard_server.workspace.patch.diff import quoted

_HEADERS = {
    "*** Add File:": PATCH_ACTION_ADD,
    "*** Update File:": PATCH_ACTION_UPDATE,
    "*** Delete File:": PATCH_ACTION_DELETE,
}
_MOVE = "*** Move to:"
_MAX_BYTES = 3 * checks.MIB
_MAX_OPERATIONS = 1000


def operations(request: ApplyPatchRequest) -> list[tuple[str, PatchOperation]]:
    """Returns each operation with the field that errors about it name."""
    if bool(request.patch) == bool(request.operations):
        raise InvalidArgument.at("patch", "set either this or `operations`")
    source = "patch" if request.patch else "operations"
    size = len(request.patch.encode()) + sum(operation.ByteSize() for operation in request.operations)
    if size > _MAX_BYTES:
        raise InvalidArgument.at(source, f"holds {size:,} bytes; the limit is {_MAX_BYTES:,}")
    found = [("patch", operation) for operation in _parse(request.patch)] if request.patch else []
    found += [(f"operations[{index}]", operation) for index, operation in enumerate(request.operations)]
    checks.count(source, found, _MAX_OPERATIONS, "operations")
    for field, operation in found:
        _check(field, operation)
    return found


def _parse(patch: str) -> list[PatchOperation]:
    lines = patch.removeprefix("\ufeff").strip().split("\n")
    if lines[0].rstrip() != "*** Begin Patch":
        raise InvalidArgument.at("patch", "must start with `*** Begin Patch`")
    if len(lines) < 2 or lines[-1].strip() != "*** End Patch":
        raise InvalidArgument.at("patch", "must end with `*** End Patch`")
    found: list[tuple[PatchOperation, list[str]]] = []
    for number, line in enumerate(lines[1:-1], 2):
        if line.startswith("*** ") and (header := line[: line.find(":") + 1]) in _HEADERS:
            found.append(
                (PatchOperation(action=_HEADERS[header], path=line.removeprefix(header).strip()), [])
            )
        elif found and line.startswith(_MOVE) and not found[-1][1] and not found[-1][0].move_to:
            found[-1][0].move_to = line.removeprefix(_MOVE).strip()
            if not found[-1][0].move_to:
                raise InvalidArgument.at("patch", f"line {number} names no path to move to")
        elif found:
            found[-1][1].append(line + "\n")
        elif line.strip():
            raise InvalidArgument.at(
                "patch", f"line {number} must add, update or delete a file, but is {quoted(line)}"
            )
    if not found:
        raise InvalidArgument.at("patch", "names no file")
    for operation, body in found:
        operation.diff = "".join(body)
    return [operation for operation, _ in found]


def _check(field: str, operation: PatchOperation) -> None:
    checks.enum(f"{field}.action", operation.action, PatchAction)
    path = names.shown(names.chosen(f"{field}.path", operation.path))
    names.chosen(f"{field}.move_to", operation.move_to, default=b"")
    if not operation.action:
        raise InvalidArgument.at(f"{field}.action", "is required")
    if operation.move_to and operation.action != PATCH_ACTION_UPDATE:
        raise InvalidArgument.at(field, f"{path}: only an update can move a file")
    if operation.action == PATCH_ACTION_DELETE and operation.diff.strip():
        raise InvalidArgument.at(field, f"{path}: a delete takes no lines")
    if operation.action == PATCH_ACTION_UPDATE and not (operation.diff or operation.move_to):
        raise InvalidArgument.at(field, f"{path}: an update needs a hunk or a move")
