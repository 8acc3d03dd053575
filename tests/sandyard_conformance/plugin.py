"""The suite's fixtures. Load it with `-p sandyard_conformance.plugin`.

A test marked `needs("pty")` runs where the provider claims that capability. Elsewhere the provider's refusal
of it is what is tested, so that nothing is skipped.
"""

import contextlib
import functools
import importlib
import pkgutil
from pathlib import Path

import pytest

SUITE = Path(__file__).parent
#: Shrunk, so that tests of quiet streams and of reconciling need not wait long.
QUICK = {"calls": {"heartbeat_seconds": 1}, "sandboxes": {"reconcile_seconds": 5}}


def pytest_addoption(parser):
    parser.addini("sandyard_targets", "module or package whose modules list Target classes in TARGETS")
    parser.addoption("--targets-from", help="overrides sandyard_targets")
    parser.addoption("--target", action="append", default=[], help="run only on the target of this name")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*capabilities): otherwise the provider must refuse them")
    config.addinivalue_line(
        "markers", "targets(*names): the targets to run on; outside the suite, `local` by default"
    )


@functools.cache
def _targets(source):
    modules = [root := importlib.import_module(source)]
    modules += [
        importlib.import_module(f"{source}.{m.name}")
        for m in pkgutil.iter_modules(getattr(root, "__path__", []))
    ]
    return [kind for module in modules for kind in getattr(module, "TARGETS", [])]


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    config = metafunc.config
    kinds = _targets(config.getoption("targets_from") or config.getini("sandyard_targets"))
    if marker := metafunc.definition.get_closest_marker("targets"):
        kinds = [kind for kind in kinds if kind.name in marker.args]
    elif SUITE not in metafunc.definition.path.parents:
        kinds = [kind for kind in kinds if kind.name == "local"]
    metafunc.parametrize("target", kinds, ids=[kind.name for kind in kinds], indirect=True, scope="session")


def target_of(item):
    kind = getattr(item, "callspec", None) and item.callspec.params.get("target")
    return getattr(kind, "name", None)


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("target"):
        config.hook.pytest_deselected(
            items=[item for item in items if target_of(item) not in (None, *chosen)]
        )
        items[:] = [item for item in items if target_of(item) in (None, *chosen)]


@pytest.fixture(scope="session")
def _once():
    """Pytest would tear a target down whenever another's test came between."""
    made = {}
    with contextlib.ExitStack() as stack:

        def once(key, make):
            if key not in made:
                try:
                    made[key] = make(stack)
                except (Exception, pytest.skip.Exception) as failure:
                    made[key] = failure
            if isinstance(made[key], BaseException):
                raise made[key]
            return made[key]

        yield once


@pytest.fixture(scope="session")
def target(request, _once):
    def make(stack):
        instance = request.param()
        instance.set_up(stack)
        return instance

    return _once(request.param, make)


@pytest.fixture(scope="session")
def server(target, _once):
    """Shared by the target's tests. Use `new_server` for one to kill or configure."""

    def make(stack):
        shared = stack.enter_context(target.new_server(QUICK))
        target.prepare(shared)
        return shared

    return _once((target, "server"), make)


@pytest.fixture(scope="session")
def yard(server, _once):
    return _once((server, "client"), lambda _: server.client())


@pytest.fixture(scope="session")
def capabilities(target, yard, _once):
    """What the provider claims, as words such as `pty`."""
    from sandyard.v1.provider_pb2 import Capability

    def ask(_):
        (info,) = [info for info in yard.providers() if info.name == target.provider]
        assert info.healthy, info.problem
        return {Capability.Name(value).removeprefix("CAPABILITY_").lower() for value in info.capabilities}

    return _once((target, "capabilities"), ask)


@pytest.fixture
def new_server(target):
    """Starts a server of the test's own, with more config."""
    with contextlib.ExitStack() as stack:

        def start(config=None, **options):
            own = stack.enter_context(target.new_server(config, **options))
            target.prepare(own)
            return own

        yield start


@pytest.fixture
def create(target, yard):
    """Makes sandboxes on the target, which go when the test ends. `on=` names another client."""
    made = []

    def make(on=None, **options):
        box = (on or yard).create(**{"provider": target.provider, **target.create_options, **options})
        if on is None:
            made.append(box)
        return box

    yield make
    for box in made:
        box.delete()


@pytest.fixture
def box(create):
    return create()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("needs") and "_gap" not in item.fixturenames:
        item.fixturenames.insert(0, "_gap")


@pytest.fixture
def _gap(request, capabilities):
    wanted = [name.lower() for marker in request.node.iter_markers("needs") for name in marker.args]
    return [name for name in wanted if name not in capabilities]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (gap := pyfuncitem.funcargs.get("_gap")):
        return None
    from sandyard import Unsupported

    fixture = pyfuncitem._request.getfixturevalue
    for name in gap:
        with pytest.raises(Unsupported, match=name):
            fixture("create")(require=[name])
    pyfuncitem.user_properties.append(("refused", gap))
    return True


def pytest_terminal_summary(terminalreporter):
    refusals = {}
    for report in terminalreporter.stats.get("passed", []):
        if gap := dict(report.user_properties).get("refused"):
            refusals.setdefault(", ".join(gap), []).append(report)
    for gap, reports in sorted(refusals.items()):
        terminalreporter.write_line(f"{len(reports)} passed by an honest refusal: the provider lacks {gap}")
