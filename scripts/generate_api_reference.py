"""Prints the API reference from the protos' comments. It reads `buf build -o -` on stdin."""

import sys
from collections.abc import Iterator

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)

PACKAGE = ".sandyard.v1."
Path = tuple[int, ...]


class Page:
    """One proto file. A path is how descriptors address the element that a comment belongs to."""

    def __init__(self, file: FileDescriptorProto) -> None:
        self.file = file
        self._comments = {
            tuple(place.path): place.leading_comments for place in file.source_code_info.location
        }

    def comment(self, *path: int) -> str:
        return " ".join(self._comments.get(path, "").split()).replace("|", "\\|")

    def services(self) -> Iterator[str]:
        for index, service in enumerate(self.file.service):
            yield f"\n## {service.name}\n\n{self.comment(6, index)}"
            yield "\n| call | takes, gives | contract |\n|---|---|---|"
            for number, method in enumerate(service.method):
                takes = "stream " * method.client_streaming + link(method.input_type, "request")
                gives = "stream " * method.server_streaming + link(method.output_type, "reply")
                yield f"| `{method.name}` | {takes}, {gives} | {self.comment(6, index, 2, number)} |"

    def types(self) -> Iterator[str]:
        for index, message in enumerate(self.file.message_type):
            yield from self._message(message, "", (4, index))
        for index, enum in enumerate(self.file.enum_type):
            yield from self._enum(enum, "", (5, index))

    def _message(self, message: DescriptorProto, scope: str, path: Path) -> Iterator[str]:
        yield f"\n### {scope}{message.name}\n\n{self.comment(*path)}"
        if message.field:
            yield "\n| field | type | meaning |\n|---|---|---|"
        for number, field in enumerate(message.field):
            yield f"| `{field.name}` | {field_type(message, field)} | {self.comment(*path, 2, number)} |"
        for number, nested in enumerate(message.nested_type):
            if not nested.options.map_entry:
                yield from self._message(nested, f"{scope}{message.name}.", (*path, 3, number))
        for number, enum in enumerate(message.enum_type):
            yield from self._enum(enum, f"{scope}{message.name}.", (*path, 4, number))

    def _enum(self, enum: EnumDescriptorProto, scope: str, path: Path) -> Iterator[str]:
        yield f"\n### {scope}{enum.name}\n\n{self.comment(*path)}\n\n| value | meaning |\n|---|---|"
        for number, value in enumerate(enum.value):
            yield f"| `{value.name}` | {self.comment(*path, 2, number)} |"


def link(type_name: str, text: str = "") -> str:
    name = type_name.removeprefix(PACKAGE)
    if name == type_name:
        return type_name.rpartition(".")[2]
    return f"[{text or name}](#{name.replace('.', '').lower()})"


def field_type(message: DescriptorProto, field: FieldDescriptorProto) -> str:
    for nested in message.nested_type:
        if nested.options.map_entry and field.type_name.endswith(f".{message.name}.{nested.name}"):
            return "map of {} to {}".format(*(field_type(nested, part) for part in nested.field))
    name = link(field.type_name) or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == field.LABEL_REPEATED:
        return f"list of {name}"
    if field.proto3_optional:
        return f"optional {name}"
    return (
        f"{name}; one of `{message.oneof_decl[field.oneof_index].name}`"
        if field.HasField("oneof_index")
        else name
    )


def main() -> None:
    files = FileDescriptorSet.FromString(sys.stdin.buffer.read()).file
    pages = [
        Page(file) for file in sorted(files, key=lambda file: file.name) if f".{file.package}." == PACKAGE
    ]
    print("# API reference\n\nPackage `sandyard.v1`. `make generate` writes this page from the protos.")
    for page in sorted(pages, key=lambda page: "sandbox_service" not in page.file.name):
        print(*page.services(), sep="\n", end="\n" if page.file.service else "")
    print("\n## Messages")
    for page in pages:
        print(*page.types(), sep="\n")


if __name__ == "__main__":
    main()
