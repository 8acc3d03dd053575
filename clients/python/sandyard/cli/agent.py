"""`sandyard agent`: deploy A2A agents and talk to them."""

import contextlib
import json
import mimetypes
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sandyard.cli import FAILED, agent_setup, connection, output, values
from sandyard.cli.agent_answers import show
from sandyard.cli.agent_setup import Instance
from sandyard.cli.options import OnlyLabels, SandboxFlags, with_sandbox_flags
from sandyard.cli.output import AsJson, Quiet
from sandyard.errors import InvalidArgument

if TYPE_CHECKING:
    from sandyard import Agent, Answer, Client
    from sandyard._agent_messages import Part

app = typer.Typer(help="Deploy A2A agents and talk to them.")
app.add_typer(agent_setup.app)

Instances = Annotated[
    list[str], typer.Argument(metavar="INSTANCE...", help="Ids or names.", show_default=False)
]
Source = Annotated[
    str,
    typer.Argument(
        metavar="FOLDER", help="A folder, or NAME[@VERSION] of an agent that was put.", show_default=False
    ),
]
#: The exit code of `send` when the task waits for an answer.
WAITING = 3


def _show_progress(step: str | bytes) -> None:
    if isinstance(step, str):
        output.note(step)
    else:
        output.write_all(2, output.printable(step.decode(errors="replace"), keep="\n\r\t").encode())


def _deploy(yard: "Client", source: str, flags: SandboxFlags, *, quiet: bool, **more: object) -> "Agent":
    if flags.manifest:
        raise InvalidArgument.at("--manifest", "cannot be used with an agent; see `sandyard agent load`")
    name, _, version = source.partition("@")
    if Path(source).exists() or "/" in source:
        more["folder"] = Path(source).parent if Path(source).name == "agent.toml" else source
    elif not more.get("install_from"):
        if version and not version.isdecimal():
            raise InvalidArgument.at("FOLDER", "what follows `@` must be a version's number")
        more |= {"agent": name, "version": int(version or 0)}
    options = {
        key: value
        for key, value in flags.options().items()
        if value not in (None, False, [], {}) or key == "allow"
    }
    return yard.agents.deploy(on_progress=None if quiet else _show_progress, **more, **options)  # type: ignore[arg-type]


@app.command()
@with_sandbox_flags
def deploy(
    source: Source,
    flags: SandboxFlags,
    sandbox: Annotated[
        str | None, typer.Option(metavar="SANDBOX", help="Borrow this running sandbox.")
    ] = None,
    install: Annotated[
        bool, typer.Option("--install", help="FOLDER is an instance whose card says how to install it.")
    ] = False,
    ready_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long its card may take.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress.")] = False,
) -> None:
    """Start an agent, wait for its card, and print the instance's id."""
    timeout = values.duration(ready_timeout, "--ready-timeout")
    with connection.connect() as yard:
        more = {"sandbox": sandbox, "ready_timeout": timeout, "install_from": source if install else None}
        print(_deploy(yard, source, flags, quiet=quiet, **more).id)


@app.command()
def send(
    instance: Instance,
    text: Annotated[
        list[str] | None, typer.Argument(help="What to say. `-` reads stdin.", show_default=False)
    ] = None,
    file: Annotated[list[Path] | None, typer.Option("--file", "-f", help="A file to attach.")] = None,
    data: Annotated[list[str] | None, typer.Option(metavar="JSON", help="A JSON object to attach.")] = None,
    context: Annotated[str | None, typer.Option(metavar="ID", help="Continue this conversation.")] = None,
    task: Annotated[
        str | None, typer.Option(metavar="ID", help="Answer this task, which waits for input.")
    ] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Stop waiting after this long.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the task's id and do not wait.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
) -> None:
    """Send a message and stream the answer. Exits 1 if the task fails, and 3 if it waits for input."""
    parts, limit = _parts(text or [], file or [], data or []), values.duration(timeout, "--timeout")
    with connection.connect() as yard:
        agent = yard.agents.get(instance)
        if not detach:
            _exit_for(
                show(agent.stream(*parts, context_id=context, task_id=task, timeout=limit), as_json), instance
            )
        elif (
            answer := agent.send(*parts, wait=False, context_id=context, task_id=task, timeout=limit)
        ).task_id:
            print(answer.task_id)
        else:
            show([answer], as_json)


def _parts(words: list[str], files: list[Path], objects: list[str]) -> "list[Part]":
    from sandyard.v1.agent_message_pb2 import AgentPart

    parts: list[Part] = [sys.stdin.read() if words == ["-"] else " ".join(words)] if words else []
    for encoded in objects:
        try:
            parts.append(dict(json.loads(encoded).items()))
        except (ValueError, AttributeError):
            raise InvalidArgument.at("--data", "must be a JSON object") from None
    for path in files:
        media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        parts.append(AgentPart(file=path.read_bytes(), filename=path.name, media_type=media_type))
    if not parts:
        raise InvalidArgument.at("TEXT", "give text, --file or --data")
    return parts


def _exit_for(last: "Answer", instance: str) -> None:
    if last.state in ("input_required", "auth_required"):
        output.note(f"the task waits for you: sandyard agent send {instance} --task {last.task_id} TEXT")
        raise typer.Exit(WAITING)
    if last.state != "completed":
        output.note(f"task {last.task_id} is {last.state}")
        raise typer.Exit(FAILED)


@app.command()
def attach(
    instance: Instance, task: Annotated[str, typer.Argument(help="The task's id.")], as_json: AsJson = False
) -> None:
    """Show a task, and follow it until it has ended or waits for input."""
    with connection.connect() as yard:
        _exit_for(show(yard.agents.get(instance).attach(task), as_json), instance)


@app.command()
def cancel(instance: Instance, task: Annotated[str, typer.Argument(help="The task's id.")]) -> None:
    """Cancel a task."""
    with connection.connect() as yard:
        yard.agents.get(instance).cancel(task)


@app.command()
def url(
    instance: Instance,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Make a new token; the old one stops working.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Also print the token and the URL without it.")
    ] = False,
) -> None:
    """Print the address for any A2A client. It holds a token."""
    with connection.connect() as yard:
        access = yard.agents.get(instance).access(rotate=rotate)
    output.print_json(access) if as_json else print(access.url)


@app.command()
def ls(label: OnlyLabels = None, as_json: AsJson = False, quiet: Quiet = False) -> None:
    """List instances."""
    with connection.connect() as yard:
        agents = yard.agents.list(labels=values.pairs(label, "--label"))
    if as_json:
        output.print_json([agent.info for agent in agents])
    elif quiet:
        print(*(f"{agent.id}\n" for agent in agents), sep="", end="")
    else:
        rows = [
            (
                info.id,
                info.name,
                f"{info.agent}@{info.version}",
                agent.state,
                info.protocol,
                info.restarts,
                info.sandbox_id,
                output.when(info.expire_time),
            )
            for agent in agents
            for info in [agent.info]
        ]
        output.print_table(["id", "name", "agent", "state", "a2a", "restarts", "sandbox", "expires"], rows)


@app.command()
def get(instance: Instance) -> None:
    """Print an instance's record, with its card, as JSON."""
    with connection.connect() as yard:
        agent = yard.agents.get(instance)
    record = output.as_dict(agent.info)
    record.pop("card_json", None)
    print(json.dumps(record | {"card": agent.card}, indent=2))


@app.command()
def logs(
    instance: Instance,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it is deleted.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="Only the last lines.")] = None,
) -> None:
    """Print the agent's output, and on stderr the events of its life."""
    from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDOUT

    with connection.connect() as yard:
        for entry in yard.agents.get(instance).logs(tail=tail, follow=follow):
            if entry.HasField("output"):
                output.write_all(1 if entry.output.stream == OUTPUT_STREAM_STDOUT else 2, entry.output.data)
            elif entry.HasField("gap"):
                output.note(f"{entry.gap.size:,} bytes of output are missing")
            else:
                output.note(f"{entry.event.kind}: {entry.event.message}")


def _each(references: list[str]) -> "Iterator[Agent]":
    with connection.connect() as yard:
        yield from [yard.agents.get(reference) for reference in references]


@app.command()
def stop(instances: Instances) -> None:
    """End agents until their next request."""
    for agent in _each(instances):
        agent.stop()


@app.command()
def start(instances: Instances) -> None:
    """Wake stopped or failed agents."""
    for agent in _each(instances):
        agent.start()


@app.command()
def renew(
    instance: Instance, ttl: Annotated[str, typer.Argument(metavar="TIME", help="Counted from now.")]
) -> None:
    """Set an instance's lifetime."""
    with connection.connect() as yard:
        yard.agents.get(instance).update(ttl=values.duration(ttl, "TIME") or 0)


@app.command()
def rm(instances: Instances) -> None:
    """Delete instances, with their sandboxes unless those are borrowed."""
    for agent in _each(instances):
        agent.delete()


@app.command()
@with_sandbox_flags
def validate(
    source: Annotated[str, typer.Argument(metavar="FOLDER|INSTANCE", show_default=False)],
    flags: SandboxFlags,
    as_json: AsJson = False,
) -> None:
    """Check the card, a message and each extension. A folder is deployed for the check, then removed."""
    from sandyard.v1.agent_extension_pb2 import AgentCheck

    with connection.connect() as yard, contextlib.ExitStack() as stack:
        if temporary := Path(source).exists() or "/" in source or "@" in source:
            agent = stack.enter_context(_deploy(yard, source, flags, quiet=as_json))
        else:
            agent = yard.agents.get(source)
        report = agent.validate(allow_changes=temporary)
    if as_json:
        output.print_json(report)
    else:
        words = {value: name.removeprefix("RESULT_").lower() for name, value in AgentCheck.Result.items()}
        output.print_table(
            ["result", "check", "detail"], [(words[c.result], c.name, c.detail) for c in report.checks]
        )
    if not report.passed:
        raise typer.Exit(FAILED)
