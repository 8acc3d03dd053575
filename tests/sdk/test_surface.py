"""What the package offers, without a server."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import sandyard
import sandyard._async
from sandyard import errors
from sandyard._spec import make_spec
from sandyard.v1.sandbox_pb2 import SandboxSpec

MODULES = [module.name for module in pkgutil.iter_modules(sandyard._async.__path__)]


def surface(module):
    def shape(member):
        if not inspect.isfunction(member):
            return type(member).__name__
        return [
            (p.name, p.kind, callable(p.default) or p.default)
            for p in inspect.signature(member).parameters.values()
        ]

    def plain(name):
        return re.sub(r"^__a(enter|exit|iter|next)__$", r"__\1__", name.removeprefix("Async"))

    def is_public(name):
        return not name.startswith("_") or plain(name) in ("__init__", "__enter__", "__exit__", "__next__")

    found = {}
    for name, value in vars(module).items():
        if getattr(value, "__module__", None) == module.__name__ and is_public(name):
            members = vars(value) if inspect.isclass(value) else {"": value}
            found[plain(name)] = {
                plain(key): shape(member) for key, member in members.items() if is_public(key)
            }
    return found


@pytest.mark.parametrize("name", MODULES)
def test_both_clients_have_the_same_methods_and_parameters(name):
    blocking, awaitable = (
        surface(importlib.import_module(f"sandyard.{side}.{name}")) for side in ("_sync", "_async")
    )
    assert blocking == awaitable
    assert blocking


def test_every_error_and_both_forms_of_every_handle_are_exported():
    assert {name for name, value in vars(errors).items() if isinstance(value, type)} <= set(sandyard.__all__)
    assert {name[5:] for name in sandyard.__all__ if name.startswith("Async")} <= set(sandyard.__all__)
    assert all(getattr(sandyard, name).__name__ == name for name in sandyard.__all__)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import sandyard; sandyard.NotFound", "grpc google.protobuf sandyard_server typer"),
        ("from sandyard import Client, AsyncClient", "sandyard_server typer rich yaml"),
        (
            "import sandyard.cli as cli; cli._dispatch(['--help'])",
            "grpc google.protobuf sandyard_server typer rich",
        ),
        ("from sandyard import Client", "sandyard._async"),
        ("import sandyard.cli as cli; cli._dispatch(['exec', '-c', 'x', 'two', 'words'])", "pydantic rich"),
    ],
)
def test_imports_are_lazy(code, absent):
    script = f"{code}\nimport sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "sandyard" in loaded.split()
    assert set(absent.split()).isdisjoint(loaded.split())


def test_create_reaches_every_field_of_the_spec():
    spec = make_spec(
        {
            **dict.fromkeys(("name", "profile", "provider", "image", "snapshot", "user", "cwd", "main"), "x"),
            **dict.fromkeys(("prefer", "allow", "secrets", "workspace"), "word"),
            **{name: {"a": "b"} for name in ("labels", "attribution", "env")},
            **dict.fromkeys(("cpus", "memory_mib", "processes", "disk_mib", "ttl", "idle_timeout"), 9),
            **dict.fromkeys(("read_only_root", "use_entrypoint", "docker_engine"), True),
            "isolation": ["lightweight-vm"],
            "require": ["PTY"],
            "pull_policy": "never",
            "idle_action": "stop",
            "mounts": ["workspace:shared:/data"],
            "path_policy": {},
        }
    )
    for message in (spec, spec.limits, spec.selection):
        assert {field.name for field, _ in message.ListFields()} == set(message.DESCRIPTOR.fields_by_name)
    assert spec.network.allow == ["word"]


def test_options_replace_the_lists_of_a_given_spec():
    base = SandboxSpec(network={"allow": ["old.test"]}, env={"A": "1"}, main={"argv": ["old"]}, image="kept")
    spec = make_spec({"spec": base, "allow": ["new.test"], "env": {"B": "2"}, "main": ["new"]})
    assert (spec.network.allow, spec.main.argv, spec.image) == (["new.test"], ["new"], "kept")
    assert spec.env == {"A": "1", "B": "2"}
    assert base.network.allow == ["old.test"]
