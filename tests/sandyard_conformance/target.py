"""A provider, set up for the suite to run against."""

from sandyard_conformance.server import Server


class Target:
    """Subclass this. The default root needs a POSIX shell, coreutils and `python3`."""

    #: Shown in test ids.
    name = ""
    #: The provider that requests name.
    provider = ""

    def __init__(self):
        #: The server's config file, as a dict.
        self.config = {}
        #: Further arguments of `Server`, such as `prefix` and `env`.
        self.server_options = {}
        #: Arguments of `Client.create` that every sandbox gets unless a test says otherwise.
        self.create_options = {}

    def set_up(self, stack):
        """Starts daemons on the ExitStack and fills the attributes above. It may call `pytest.skip`."""

    def prepare(self, server):
        """Runs for each new server once it is up, for instance to load the default image."""

    def add_image(self, server, archive, reference):
        """Makes the image in a `docker save` archive available. Only a target that claims images needs it."""
        raise NotImplementedError

    def reach_registry(self, port):
        """Lets the provider pull from 127.0.0.1:port in plain HTTP. Returns the server config for that."""
        return {}

    def destroy(self, server, sandbox):
        """Kills the sandbox with this record behind the server's back."""
        raise NotImplementedError

    def leftovers(self, server, sandbox_id):
        """Lists the processes, containers, files and so on that still exist for a sandbox."""
        return [str(path) for path in server.state_dir.glob(f"providers/*/*/*{sandbox_id}*")]

    def new_server(self, config=None, **options):
        return Server(_merge(self.config, config or {}), **{**self.server_options, **options})


def _merge(base, top):
    both = {
        key: _merge(base[key], top[key]) for key in base.keys() & top.keys() if isinstance(top[key], dict)
    }
    return {**base, **top, **both}
