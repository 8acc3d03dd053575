"""The `sandyard agent` commands for definitions, and for equipping a deployed agent."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from sandyard.cli import connection, output, values
from sandyard.cli.output import AsJson
from sandyard.errors import InvalidArgument

app = typer.Typer()

Instance = Annotated[str, typer.Argument(metavar="INSTANCE", help="Its id or name.", show_default=False)]
Folder = Annotated[Path, typer.Argument(metavar="FOLDER", show_default=False)]
_DEFINITIONS, _EQUIPMENT = "Definitions", "Into a deployed agent"


def _repeated(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{text} May be repeated.", show_default=False)


@app.command(rich_help_panel=_DEFINITIONS)
def put(folder: Folder, name: Annotated[str | None, typer.Option(help="The agent's name.")] = None) -> None:
    """Store a folder as an agent's newest version, and print NAME@VERSION."""
    with connection.connect() as yard:
        version = yard.agents.put(folder, name)
    print(f"{version.agent}@{version.version}")


@app.command(rich_help_panel=_DEFINITIONS)
def definitions(
    name: Annotated[str | None, typer.Argument(help="List this agent's versions.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the stored agents, or the versions of one."""
    with connection.connect() as yard:
        versions, agents = (yard.agents.versions(name), []) if name else ([], yard.agents.definitions())
    if as_json:
        output.print_json([*versions, *agents])
    elif name:
        output.print_table(
            ["version", "size", "put", "description"],
            [
                (v.version, output.size(v.folder.size), output.when(v.create_time), v.spec.description)
                for v in versions
            ],
        )
    else:
        output.print_table(
            ["name", "newest", "created", "metadata"],
            [
                (a.name, a.latest_version, output.when(a.create_time), output.pairs_text(a.metadata.items()))
                for a in agents
            ],
        )


@app.command(rich_help_panel=_DEFINITIONS)
def forget(agent: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")]) -> None:
    """Delete a stored agent, or one version, with its set-up snapshots."""
    name, at, version = agent.partition("@")
    if at and not (version.isdecimal() and int(version)):
        raise InvalidArgument.at("NAME", "what follows `@` must be a version's number")
    with connection.connect() as yard:
        yard.agents.delete_definition(name, int(version or 0))


@app.command(rich_help_panel=_EQUIPMENT)
def configure(
    instance: Instance,
    config: Annotated[
        list[str] | None, _repeated("--set", "KEY=VALUE", "A config value, as JSON or text.")
    ] = None,
    mcp: Annotated[list[str] | None, _repeated("--mcp", "NAME=URL", "An MCP server.")] = None,
    skill: Annotated[
        list[str] | None, _repeated("--skill", "NAME=PATH", "A SKILL.md, or its folder.")
    ] = None,
    peer: Annotated[list[str] | None, _repeated("--peer", "[NAME=]INSTANCE", "Replaces its peers.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Restart it with only this configuration.")
    ] = False,
) -> None:
    """Configure an agent through its extensions, now and at every later start."""
    from sandyard._agent_messages import struct

    settings = {key: _json_or_text(value) for key, value in (values.pairs(config, "--set") or {}).items()}
    wanted: dict[str, Any] = {
        "config": struct("--set", settings),
        "mcp_servers": [
            {"name": name, "url": url} for name, url in (values.pairs(mcp, "--mcp") or {}).items()
        ],
        "skills": [],
    }
    if peer:
        wanted["peers"] = {
            "peers": [{"name": n, "instance": i} for n, _, i in (text.rpartition("=") for text in peer)]
        }
    with connection.connect() as yard:
        for name, place in (values.pairs(skill, "--skill") or {}).items():
            path = Path(place)
            text = (path / "SKILL.md" if path.is_dir() else path).read_text("utf-8-sig", errors="replace")
            content = {"bundle": yard.agents.objects.file_set(path)} if path.is_dir() else {"text": text}
            wanted["skills"].append({"name": name, "description": _description(text) or name, **content})
        for key in yard.agents.get(instance).configure(wanted, replace=replace):
            output.note(f"the agent does not support `{key}`, so it was dropped")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def _description(skill: str) -> str:
    """From a SKILL.md's front matter."""
    import yaml

    try:
        return str(yaml.safe_load(skill.split("---")[1])["description"]).strip()
    except (yaml.YAMLError, LookupError, TypeError):
        return ""


@app.command(rich_help_panel=_EQUIPMENT)
def call(
    instance: Instance,
    extension: Annotated[str, typer.Argument(help="Its URI, or a name such as `triggers`.")],
    operation: Annotated[str, typer.Argument(help="One that the card lists for it.")],
    body: Annotated[str, typer.Argument(metavar="[JSON]")] = "{}",
) -> None:
    """Call any operation that the agent's card advertises, and print its reply."""
    if not isinstance(parsed := _json_or_text(body), dict):
        raise InvalidArgument.at("JSON", "must be a JSON object")
    with connection.connect() as yard:
        print(json.dumps(yard.agents.get(instance).call_extension(extension, operation, parsed), indent=2))


@app.command(rich_help_panel=_EQUIPMENT)
def trajectory(instance: Instance, task: Annotated[str, typer.Argument(help="The task's id.")]) -> None:
    """Print what the agent did in a task, as JSON."""
    with connection.connect() as yard:
        print(json.dumps(yard.agents.get(instance).trajectory(task), indent=2))


@app.command(rich_help_panel=_EQUIPMENT)
def tool(
    instance: Instance,
    name: Annotated[str, typer.Argument(help="It lands in /opt/cli/NAME.")],
    folder: Folder,
    entry_point: Annotated[
        str, typer.Option(metavar="PATH", help="Within the folder; bin/NAME by default.")
    ] = "",
    env: Annotated[list[str] | None, _repeated("--env", "NAME[=VALUE]", "A line of its .env.")] = None,
) -> None:
    """Install a command-line tool, and print its entry point's path."""
    with connection.connect() as yard:
        print(
            yard.agents.get(instance).install_tool(
                name, folder, entry_point=entry_point, env=values.variables(env)
            )
        )


@app.command(rich_help_panel=_EQUIPMENT)
def load(
    instance: Instance,
    folder: Folder,
    path: Annotated[str, typer.Argument(help="Where they go.")] = "/workspace",
) -> None:
    """Copy a folder's files into the agent's sandbox."""
    with connection.connect() as yard:
        loaded = yard.agents.get(instance).load_files(path, folder)
    output.note(f"loaded {loaded.files:,} files, {output.size(loaded.size)}")
