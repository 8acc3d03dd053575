"""A proxy on the server's own loopback, so that a helper such as git obeys the rules on addresses."""

import asyncio
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

from sandyard.errors import Unavailable
from sandyard.v1.network_pb2 import NETWORK_MODE_OPEN, NetworkPolicy
from sandyard_server.network import environment
from sandyard_server.network.dialer import Dialer
from sandyard_server.network.policy import Policy
from sandyard_server.network.proxy import Proxy
from sandyard_server.network.routes import Routes
from sandyard_server.network.streams import CHUNK
from sandyard_server.network.trust import Authority


@dataclass(frozen=True)
class LoopbackProxy:
    url: str
    port: int
    #: For the helper's environment.
    env: dict[str, str]
    #: The latest reasons why a connection was denied or failed.
    denials: deque[str]


@asynccontextmanager
async def loopback_proxy(dialer: Dialer, authority: Authority, port: int) -> AsyncIterator[LoopbackProxy]:
    denials: deque[str] = deque(maxlen=8)
    routes = Routes(dialer, Policy(NetworkPolicy(mode=NETWORK_MODE_OPEN)))
    proxy = Proxy(routes, authority, lambda kind, message: denials.append(message))
    try:
        server = await asyncio.start_server(
            lambda *streams: proxy.serve(streams), "127.0.0.1", port, limit=CHUNK
        )
    except OSError as error:
        raise Unavailable(f"cannot listen on 127.0.0.1:{port}: {error.strerror}") from error
    try:
        port = server.sockets[0].getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        env = environment.proxy_variables(url, "")
        with ExitStack() as files:
            if dialer.roots.extra:
                bundle = files.enter_context(tempfile.NamedTemporaryFile(prefix="sandyard-ca-", buffering=0))
                await asyncio.to_thread(lambda: bundle.write(dialer.roots.public + dialer.roots.extra))
                env |= environment.bundle_variables(bundle.name)
            yield LoopbackProxy(url, port, env, denials)
    finally:
        server.close()
        await proxy.close()
