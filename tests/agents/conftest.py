import pytest

from harness import stage
from sandyard_conformance.internet import Internet


@pytest.fixture(scope="session")
def internet():
    with Internet() as running:
        yield running


@pytest.fixture(scope="session")
def model(internet):
    with stage.Model(internet) as running:
        yield running


@pytest.fixture(scope="session")
def server(target, model, _once):
    def make(stack):
        own = target.new_server(stage.config(model), env={"TEST_GATEWAY_KEY": stage.GATEWAY_KEY})
        target.prepare(stack.enter_context(own))
        return own

    return _once((target, "agents' server"), make)


@pytest.fixture(scope="session")
def yard(server, _once):
    return _once((server, "client"), lambda _: server.client())


@pytest.fixture
def deploy(yard):
    """Deploys agents that go when the test ends. With no folder, the scripted one."""
    made = []

    def make(folder=None, **options):
        if folder is None and not options.keys() & {"agent", "install_from"}:
            folder = stage.scripted()
        made.append(yard.agents.deploy(folder, **options))
        return made[-1]

    yield make
    for agent in made:
        agent.delete()


@pytest.fixture(scope="session")
def shared(yard, _once):
    """Gives one long-lived agent of each real kind, since they are slow to start."""

    def get(kind):
        def make(_):
            program = "agentenv_agent.py" if kind == "agentenv-protocol" else "sdk_agent.py"
            return yard.agents.deploy(
                **(stage.on_node() if kind == "javascript" else stage.on_environment(kind, program))
            )

        return _once((yard, kind), make)

    return get
