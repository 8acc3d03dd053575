"""Starts a throw-away server, streams a command from a sandbox, and talks to an agent."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandyard import Client, SandyardError
from sandyard_server.main import embedded

AGENT = Path(__file__).parent / "agents" / "hello"
LOOK_AROUND = """
echo "host name: $(uname -n)"
echo "processes: $(ls /proc | grep -c '^[0-9]')"
echo "network:   $(tail -n +3 /proc/net/dev | cut -d: -f1 | xargs)"
for step in 1 2 3; do echo "streamed:  $step of 3"; sleep 0.3; done
"""


@contextmanager
def timed(title: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"\n== {title} in {(time.perf_counter() - began) * 1000:.0f} ms", flush=True)


def demonstrate(yard: Client) -> None:
    if not any(provider.healthy for provider in yard.providers()):
        sys.exit(
            "No provider can make a sandbox here. `.venv/bin/sandyard doctor` says why, and how to fix it."
        )

    with timed("Made a sandbox"):
        box = yard.create()
    with box:
        for chunk in box.spawn(LOOK_AROUND):
            print(chunk.data.decode(), end="", flush=True)

    with timed(f"Deployed the agent in examples/agents/{AGENT.name}"):
        agent = yard.agents.deploy(AGENT)
    with agent:
        question = "What is six times seven?"
        print(f"you:   {question}\nagent: ", end="")
        for update in agent.stream(question):
            print(update.text, end="", flush=True)
        print()


def main() -> None:
    try:
        with (
            tempfile.TemporaryDirectory(prefix="sandyard-demo-") as state,
            embedded(Path(state)) as address,
            Client(address) as yard,
        ):
            demonstrate(yard)
    except SandyardError as error:
        sys.exit(f"The demo failed: {error.message}")
    print("\n== Removed the agent, the sandbox and the server")


if __name__ == "__main__":
    main()
