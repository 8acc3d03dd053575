"""Every command, with its module in this package and its line in `sandyard --help`.

A module has a `typer.Typer` called `app`. If that has a command of the same name, that one runs.
Otherwise `app` itself is the command, or the group of its subcommands.
"""

COMMANDS: dict[str, dict[str, tuple[str, str]]] = {
    "Commands": {
        "run": ("execute", "Run a command in a throw-away sandbox; needs no server"),
        "exec": ("execute", "Run a command in a sandbox"),
        "ps": ("processes", "List a sandbox's commands"),
        "attach": ("execute", "Follow a command that was started earlier"),
        "kill": ("processes", "Signal a command"),
    },
    "Sandboxes": {
        "create": ("sandboxes", "Make a sandbox and print its id"),
        "ls": ("sandboxes", "List sandboxes"),
        "inspect": ("sandboxes", "Print a sandbox's record as JSON"),
        "update": ("sandboxes", "Change labels, the lifetime or the network policy"),
        "logs": ("monitor", "Print a sandbox's events and main output"),
        "top": ("monitor", "Show CPU and memory use"),
        "stop": ("sandboxes", "End every process and keep the files"),
        "start": ("sandboxes", "Start a stopped sandbox"),
        "rm": ("sandboxes", "Delete sandboxes"),
    },
    "Files": {
        "cp": ("copy", "Copy files and folders in or out"),
        "apply": ("edits", "Apply a manifest"),
        "patch": ("edits", "Apply a V4A patch"),
        "watch": ("edits", "Print changes to files"),
        "workspace": ("workspace", "List and delete named workspaces"),
        "snapshot": ("snapshot", "Save a sandbox's files; list, export and import snapshots"),
        "fork": ("sandboxes", "Make copies of a sandbox"),
        "image": ("image", "Pull, load, list and remove images"),
    },
    "Network": {
        "expose": ("ports", "Reach a sandbox's port"),
        "ports": ("ports", "List a sandbox's exposed ports"),
        "unexpose": ("ports", "Revoke an exposed port"),
        "secret": ("secret", "Store, list and delete secrets"),
    },
    "Agents": {
        "agent": ("agent", "Deploy A2A agents and talk to them"),
        "mcp": ("mcp", "Serve sandbox tools to an MCP client over stdio"),
    },
    "Server": {
        "serve": ("serve", "Run the server"),
        "doctor": ("doctor", "Say what can be enforced here, and how to fix what cannot"),
        "providers": ("doctor", "List the providers and their capabilities"),
        "token": ("token", "Make, list and revoke tokens"),
        "audit": ("operate", "List who changed what"),
        "pool": ("pool", "Keep sandboxes ready"),
        "reap": ("operate", "Show what the reaper would remove"),
        "backup": ("operate", "Copy the server's state to a file"),
        "restore": ("operate", "Fill a state folder from a backup"),
    },
}
