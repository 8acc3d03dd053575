"""The parsers, as pure functions: agent.toml, event streams, replies and cards."""

import contextlib
import itertools
import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import REPOSITORY
from harness.docs import code_blocks
from sandyard import AgentError, InvalidArgument, SandyardError, Unsupported
from sandyard.v1.agent_pb2 import DOCKERFILE_USE_REQUIRED
from sandyard_server.agents import agent_toml
from sandyard_server.agents.a2a.card import Card, relocate
from sandyard_server.agents.a2a.client import read_reply
from sandyard_server.agents.a2a.event_stream import EventParser
from sandyard_server.agents.extensions.install import Recipe
from sandyard_server.agents.extensions.operations import Extensions
from sandyard_server.agents.settings import AgentSettings

TOML = (REPOSITORY / "examples/agents/coder/agent.toml").read_text() + '[setup]\ncommands = """\na\nb"""\n'


def values(words):
    text = st.sampled_from(words)
    leaves = (
        st.none() | st.booleans() | st.integers() | st.floats() | text | st.text(st.characters(), max_size=4)
    )
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=5),
        max_leaves=15,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_other_systems_files_read_like_clean_ones(encoding, line_end):
    clean = agent_toml.read(TOML.encode(), [])
    assert clean[1].setup.commands == ["a\nb"]
    assert agent_toml.read(TOML.replace("\n", line_end).encode(encoding), []) == clean


def test_every_problem_is_listed_at_once():
    text = """
        comand = "x"
        port = 70000
        ttl = "soon"
        secrets = ["a b", { name = "K", environment = "X" }]
        memory_mib = 64
        [network]
        allow = ["ok.test", "https://a.test/path"]
        [env]
        VERSION = 1.10
        [metadata]
        defualt_model = "m"
        idle_timeout = 5
    """
    with pytest.raises(InvalidArgument) as failure:
        agent_toml.read(text.encode(), [])
    heading, *problems = failure.value.message.split("\n- ")
    assert heading == "agent.toml has 11 problems:"
    found = dict(problem.split(": ", 1) for problem in problems)
    assert {
        "command",
        "port",
        "ttl",
        "secrets[0]",
        "secrets[1].environment",
        "network.allow[1]",
        "env.VERSION",
    } < set(found)
    assert "did you mean `command`" in found["comand"]
    assert "did you mean `default_model`" in found["metadata.defualt_model"]
    assert "did you mean `resources.memory_mib`" in found["memory_mib"]
    assert "above the first table" in found["metadata.idle_timeout"]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b'command = "x"\nport = \n', "line 2"),
        ("command = \u201cx\u201d".encode(), "curly quotes"),
        (b'# one\ncommand = "caf\xe9"', "line 2 is not UTF-8"),
        (b"a = " + b"[" * 50_000, "nested too deeply"),
        (b'image = "a"\nsnapshot = "b"', "cannot be used together"),
    ],
)
def test_unreadable_files_name_the_cause(data, problem):
    with pytest.raises(InvalidArgument, match=problem):
        agent_toml.read(data, [])


def test_agentenvs_own_file_is_accepted():
    text = b"""
        [default_env_vars]
        A = "b"
        [metadata]
        default_model = "m"
        min_disk_size_gb = 1.5
        takes_credentials = false
    """
    _, spec = agent_toml.read(text, ["Dockerfile"])
    assert (spec.dockerfile, spec.sandbox.env, spec.default_model) == (
        DOCKERFILE_USE_REQUIRED,
        {"A": "b"},
        "m",
    )
    assert (spec.min_disk_mib, spec.takes_credentials) == (1536, False)


def test_the_manuals_examples_are_valid():
    agent, settings = code_blocks("docs/agents.md", "toml")
    assert agent_toml.read(agent.encode(), [])[0] == "reviewer"
    shown = AgentSettings(**tomllib.loads(settings)["agents"])
    assert shown.model_copy(update={"model_gateway": None}).model_dump() == AgentSettings().model_dump()


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value or 0)


KEYS = [
    "name",
    "command",
    "port",
    "image",
    "env",
    "secrets",
    "network",
    "allow",
    "mode",
    "setup",
    "commands",
    "timeout",
    "resources",
    "cpus",
    "ttl",
    "user",
]


@given(st.dictionaries(st.sampled_from(KEYS), values(KEYS)))
def test_any_toml_gives_a_spec_or_a_named_error(table):
    text = "\n".join(f"{key} = {as_toml(value)}" for key, value in table.items())
    try:
        _, spec = agent_toml.read(text.encode(), [])
    except InvalidArgument as error:
        assert error.details["field"] == "agent.toml"
    else:
        assert spec.argv or spec.sandbox.image


def parse_in_pieces(data, cuts, limit=1000):
    parser, edges = EventParser(limit), [0, *sorted(cuts), len(data)]
    return [event for start, end in itertools.pairwise(edges) for event in parser.feed(data[start:end])]


LINES = st.lists(
    st.binary(min_size=1, max_size=9).map(lambda line: line.replace(b"\r", b" ").replace(b"\n", b":")),
    min_size=1,
    max_size=3,
)
CUTS = st.lists(st.integers(0, 120))


@given(
    st.lists(LINES, max_size=4),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    CUTS,
)
def test_events_survive_any_line_end_and_any_cut(events, end, mark, cuts):
    stream = b"".join(
        b"".join(b"data: " + line + end for line in lines) + b": ping" + end + end for lines in events
    )
    assert parse_in_pieces(mark + stream, cuts) == [b"\n".join(lines) for lines in events]


@given(
    st.lists(
        st.sampled_from([b"data", b":", b" ", b"\r", b"\n", b"x", b"\xef\xbb\xbf", b"event"]), max_size=60
    ).map(b"".join),
    CUTS,
)
def test_any_bytes_parse_the_same_however_they_are_cut(data, cuts):
    def outcome(cuts):
        with contextlib.suppress(AgentError):
            return parse_in_pieces(data, cuts, limit=24)

    assert outcome(cuts) == outcome([])


REPLY_WORDS = [
    "kind",
    "task",
    "message",
    "status",
    "state",
    "id",
    "taskId",
    "parts",
    "text",
    "data",
    "file",
    "bytes",
    "raw",
    "url",
    "artifact",
    "artifacts",
    "history",
]


@given(
    values([*REPLY_WORDS, "metadata", "statusUpdate", "artifact-update", "code"]),
    st.sampled_from(["result", "error"]),
)
def test_any_reply_gives_an_event_or_a_named_error(value, key):
    with contextlib.suppress(SandyardError):
        assert read_reply(json.dumps({key: value}).encode()).WhichOneof("event")


CARD_WORDS = [
    "url",
    "supportedInterfaces",
    "additionalInterfaces",
    "protocolBinding",
    "preferredTransport",
    "GRPC",
    "capabilities",
    "extensions",
    "uri",
]


@given(values([*CARD_WORDS, "http://[", "//other.test/ \r\n", "http://other.test"]))
def test_any_card_gives_a_safe_path_or_a_named_error(document):
    with contextlib.suppress(AgentError):
        card = Card.parse(json.dumps(document).encode())
        assert card.rpc_path.startswith("/") and not card.rpc_path.startswith("//")
        assert card.rpc_path.isascii() and card.rpc_path.isprintable() and " " not in card.rpc_path
        assert not isinstance(url := relocate(card.document, "https://base").get("url"), str) or url[:13] in (
            "",
            "https://base/",
        )
        assert all(isinstance(params, dict) for params in card.extensions.values())


def test_a_relocated_card_keeps_only_what_the_proxy_can_serve():
    inside = {"url": "localhost:50051", "preferredTransport": "GRPC", "signatures": [{}]}
    interfaces = [
        {"url": "localhost:50051", "transport": "GRPC"},
        {"url": "http://0.0.0.0:1/rpc", "transport": "JSONRPC"},
    ]
    assert relocate(inside | {"additionalInterfaces": interfaces}, "https://out/a") == {
        "url": "https://out/a/rpc",
        "preferredTransport": "JSONRPC",
        "additionalInterfaces": [{"url": "https://out/a/rpc", "transport": "JSONRPC"}],
    }


def card_with(name, **entry):
    return Card({"capabilities": {"extensions": [{"uri": f"urn:agentenv:{name}/v1", **entry}]}}, "0.3", "/")


@pytest.mark.parametrize(
    ("entry", "operation", "path"),
    [
        ({}, "register", "/ext/triggers"),
        ({"config": {"endpoint": "/mine"}}, "register", "/mine"),
        ({"params": {"endpoint": "/mine"}}, "decide", "/ext/triggers/decide"),
        ({"params": {"methods": {"decide": {"endpoint": "http://other.test/d"}}}}, "decide", "/d"),
    ],
)
def test_an_operations_endpoint_comes_from_the_card(entry, operation, path):
    assert Extensions(None, card_with("triggers", **entry)).find("triggers", operation).path == path


def test_install_commands_quote_their_values_and_refuse_unknown_ones():
    def argv(template):
        card = card_with("install", params={"install_commands": [template]})
        return Recipe.on(card, in_container=True).argv({"container": "a; b"})

    assert argv("docker exec {container} echo ${{HOME}}")[-1] == "docker exec 'a; b' echo ${HOME}"
    with pytest.raises(Unsupported, match=r"need container\.__class__"):
        argv("{container.__class__}")
