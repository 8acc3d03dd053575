"""Finds the cluster, and how to sign in to it."""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from sandyard.errors import ProviderError
from sandyard_server.providers.kubernetes.options import Options

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_SIGN_IN_TIMEOUT = 60


@dataclass(frozen=True)
class Credentials:
    url: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None
    namespace: str
    in_cluster: bool
    #: The value of the Authorization header, if any. A service account's changes over time.
    authorization: Callable[[], Awaitable[str | None]]


async def load(options: Options) -> Credentials:
    """Runs in a thread, since the library reads files and is slow to import."""
    path = options.kubeconfig or os.environ.get("KUBECONFIG")
    if not path and (options.context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        path = os.path.expanduser("~/.kube/config")  # noqa: ASYNC240 - it only reads a variable.
    return await asyncio.to_thread(lambda: asyncio.run(_load(str(path or ""), options)))


async def _load(path: str, options: Options) -> Credentials:
    from kubernetes_asyncio import client, config

    found = client.Configuration()
    source = f"the kubeconfig {path}" if path else "the pod's service account"
    try:
        if not path:
            config.load_incluster_config(found)
            namespace = _OWN_NAMESPACE.read_text().strip()  # noqa: ASYNC240
        elif any(map(os.path.isfile, path.split(os.pathsep))):
            async with asyncio.timeout(_SIGN_IN_TIMEOUT):
                loader = await config.load_kube_config(path, options.context, found, persist_config=False)
            namespace = (loader.current_context or {})["context"].get("namespace")
        else:
            raise ProviderError(f"cannot use {source}: there is no such file")
        tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
        # As kubectl does, accept the CAs of older clusters, which lack key identifiers.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if found.cert_file:
            tls.load_cert_chain(found.cert_file, found.key_file, password="")
    except ProviderError:
        raise
    except (config.ConfigException, OSError) as error:
        raise ProviderError(f"cannot use {source}: {str(error) or 'signing in took too long'}") from None
    except Exception as error:
        # A parser's message quotes the file, which holds secrets.
        raise ProviderError(f"cannot use {source}: it is malformed ({type(error).__name__})") from None
    if not found.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return Credentials(
        str(found.host),
        tls,
        found.tls_server_name,
        found.proxy,
        options.namespace or namespace or "default",
        not path,
        lambda: found.get_api_key_with_prefix("BearerToken"),
    )
