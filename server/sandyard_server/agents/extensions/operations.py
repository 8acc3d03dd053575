"""Finds an extension's operation on a card, checks a body against it, and calls it."""

import asyncio
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlencode

from sandyard.errors import (
    AgentError,
    AlreadyExists,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    SandyardError,
    Unsupported,
)
from sandyard_server.agents.a2a import json_values
from sandyard_server.agents.a2a.card import Card, path_of
from sandyard_server.agents.a2a.http import AgentHttp, excerpt, read
from sandyard_server.agents.a2a.json_values import Json, lenient, malformed

MAX_REPLY = 3 << 20
CALL_SECONDS = 600
#: Verb and path below `/ext/NAME`, and whether every agent with the extension has the operation.
_STANDARD = {
    "agent-config": {"set": ("POST", "", True), "get": ("GET", "", False)},
    "mcp-config": {"add": ("POST", "", True), "list": ("GET", "", True)},
    "skill-config": {"add": ("POST", "", True), "list": ("GET", "", True)},
    "trajectory": {"get": ("POST", "", True)},
    "snapshot": {
        "save": ("POST", "", True),
        "load": ("PUT", "", True),
        "enable-changelog": ("POST", "/changelog", False),
        "apply-changelog": ("PUT", "/changelog", False),
    },
    "peer-agents": {"set": ("POST", "", True), "list": ("GET", "", True)},
    "triggers": {
        "register": ("POST", "", True),
        "decide": ("POST", "/decide", True),
        "state": ("GET", "", True),
    },
    "attribution-probe": {"probe": ("POST", "", True)},
    "proxy": {
        name: ("POST", f"/{name}", True)
        for name in ("claim", "record", "reply", "next", "tools", "act", "result")
    },
}
_VERBS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_ERRORS: dict[int, type[SandyardError]] = {400: InvalidArgument, 404: NotFound, 409: AlreadyExists}


def uri_of(name: str) -> str:
    return name if ":" in name else f"urn:agentenv:{name}/v1"


def short_name(uri: str) -> str:
    is_standard = uri.startswith("urn:agentenv:") and uri.endswith("/v1")
    return uri.removeprefix("urn:agentenv:").removesuffix("/v1") if is_standard else uri


def check_reachable(path: str) -> None:
    """The server's calls come from the sandbox's loopback, which the agent takes for its own model."""
    parts = [part for part in unquote(path.partition("?")[0]).replace("\\", "/").lower().split("/") if part]
    if "." in parts or ".." in parts:
        raise InvalidArgument.at("path", "must not hold `.` or `..`")
    if "/ext/peer-agents/mcp" in "/" + "/".join(parts):
        raise PermissionDenied("the peer tools are for the agent's own model only")


@dataclass(frozen=True, slots=True)
class Operation:
    #: For messages, as in `mcp-config add`.
    title: str
    verb: str
    path: str
    #: The card's description of the body. Empty means that it gives none.
    request: Json

    def forms(self) -> list[tuple[set[str], set[str]]]:
        """The required and the allowed keys of each form of body."""
        found = []
        for branch in lenient(self.request, "oneOf", list) or [{}]:
            required, *others = (
                {
                    key
                    for holder in (self.request, branch)
                    for key in lenient(holder, kind, list)
                    if isinstance(key, str)
                }
                for kind in ("required", "optional", "supported")
            )
            found.append((required, required.union(*others)))
        return found

    def takes(self, keys: Collection[str]) -> bool:
        return any(not allowed or required <= set(keys) <= allowed for required, allowed in self.forms())

    def check(self, keys: Collection[str]) -> None:
        if not self.takes(keys):
            forms = " or ".join(f"({', '.join(sorted(allowed))})" for _, allowed in self.forms())
            raise Unsupported(
                f"the agent's {self.title} takes {excerpt(forms)}, not ({excerpt(', '.join(sorted(keys)))})"
            )


class Extensions:
    def __init__(self, http: AgentHttp, card: Card) -> None:
        self.http = http
        self._advertised = card.extensions

    def params(self, extension: str) -> Json:
        uri = uri_of(extension)
        if uri not in self._advertised:
            others = excerpt(", ".join(map(short_name, self._advertised))) or "none"
            raise Unsupported(f"the agent's card does not advertise {uri}; it has {others}")
        return self._advertised[uri]

    def offers(self, extension: str, name: str) -> bool:
        try:
            self.find(extension, name)
        except Unsupported:
            return False
        return True

    def find(self, extension: str, name: str) -> Operation:
        params, short = self.params(extension), short_name(uri_of(extension))
        methods = lenient(params, "methods", dict)
        verb, suffix, always = _STANDARD.get(short, {}).get(name, ("POST", "", False))
        if name not in methods and (methods or not always):
            listed = excerpt(", ".join(methods)) or "none"
            raise Unsupported(
                f"the agent's {short} extension has no operation `{name}`; its card lists {listed}"
            )
        standard = f"/ext/{short}{suffix}" if short in _STANDARD else ""
        stated = lenient(methods.get(name), "endpoint", str)
        endpoint = stated or (standard if suffix else lenient(params, "endpoint", str) or standard)
        verb = lenient(methods.get(name), "method", str).upper() or verb
        if not endpoint or verb not in _VERBS:
            raise Unsupported(f"the agent's card gives no usable endpoint for {short} {name}")
        check_reachable(path := path_of(endpoint))
        return Operation(f"{short} {name}", verb, path, lenient(methods.get(name), "request", dict))

    async def call(self, extension: str, name: str, body: Json | None = None) -> Json:
        reply = await self.call_for_any(extension, name, body)
        if not isinstance(reply, dict):
            raise malformed(f"{extension} {name} did not give an object")
        return reply

    async def call_for_any(self, extension: str, name: str, body: Json | None = None) -> Any:
        operation, body = self.find(extension, name), body or {}
        operation.check(body)
        path, payload = operation.path, None
        if operation.verb != "GET":
            payload = json_values.encode(body)
        elif body:
            query = {
                key: value if isinstance(value, str) else json.dumps(value) for key, value in body.items()
            }
            path += ("&" if "?" in path else "?") + urlencode(query)
        try:
            async with (
                asyncio.timeout(CALL_SECONDS),
                self.http.request(
                    operation.verb, path, payload, {"Content-Type": "application/json"}
                ) as response,
            ):
                data = await read(response, MAX_REPLY)
        except TimeoutError:
            raise DeadlineExceeded(
                f"the agent did not finish {operation.title} in {CALL_SECONDS} seconds"
            ) from None
        if not 200 <= response.status < 300:
            raise refusal(operation.title, response.status, _without_credentials(data, body))
        try:
            return json_values.parse(data) if data else {}
        except ValueError:
            raise malformed(f"{operation.title} did not give JSON") from None


def refusal(title: str, status: int, said: bytes) -> SandyardError:
    kind = _ERRORS.get(status, AgentError)
    return kind(f"the agent refused {title} with HTTP {status}: {excerpt(said)}", problem="extension_error")


def _without_credentials(said: bytes, body: Json) -> bytes:
    """An agent's complaint may quote what it was sent."""
    private = {
        key: value for key, value in body.items() if any(word in key for word in ("key", "token", "secret"))
    }
    for value in (*lenient(body, "headers", dict).values(), *private.values()):
        if isinstance(value, str) and len(value) >= 4:
            said = said.replace(value.encode(), b"***")
    return said
