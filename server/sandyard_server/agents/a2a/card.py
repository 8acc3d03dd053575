"""An agent's card. Only the paths of its addresses are used, so it cannot send the server elsewhere."""

import json
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from sandyard.errors import AgentError
from sandyard_server.agents.a2a import json_values
from sandyard_server.agents.a2a.json_values import Json, lenient

CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
MAX_CARD = 1 << 20
_INTERFACE_LISTS = ("supportedInterfaces", "additionalInterfaces")
_HTTP_BINDINGS = ("JSONRPC", "HTTP+JSON")


def bad_card(problem: str) -> AgentError:
    return AgentError(f"the agent's card {problem}", problem="bad_card")


def path_of(url: str) -> str:
    """The path and query of an address, which may be relative, in a form that is safe in a request line."""
    try:
        parts = urlsplit(json_values.valid_text(url))
    except ValueError:
        raise bad_card("holds an address that cannot be parsed") from None
    target = "/" + parts.path.lstrip("/") + (f"?{parts.query}" if parts.query else "")
    return quote(target, safe="/?%=&:@+,;$!*'()~")


@dataclass(frozen=True, slots=True)
class Card:
    document: Json
    #: `0.2`, `0.3` or `1.0`.
    protocol: str
    rpc_path: str
    #: A 1.0 interface may name a tenant, which each call must repeat.
    tenant: str = ""
    #: The JSON as the agent gave it.
    text: str = ""

    @classmethod
    def parse(cls, data: bytes) -> "Card":
        try:
            document = json_values.parse(data)
        except ValueError as error:
            raise bad_card(f"is not JSON: {error}") from None
        if not isinstance(document, dict):
            raise bad_card("is not a JSON object")
        return cls(document, *_choose_interface(document), data.decode(json.detect_encoding(data), "replace"))

    @property
    def streams(self) -> bool:
        return lenient(self.document.get("capabilities"), "streaming", bool)

    @property
    def extensions(self) -> dict[str, Json]:
        """Each extension's parameters, by its URI."""
        return {
            json_values.valid_text(uri): lenient(entry, "params", dict) or lenient(entry, "config", dict)
            for entry in lenient(self.document.get("capabilities"), "extensions", list)
            if (uri := lenient(entry, "uri", str))
        }


def _binding(interface: object) -> str:
    named = lenient(interface, "protocolBinding", str) or lenient(interface, "transport", str)
    return named.upper() or "JSONRPC"


def _choose_interface(document: Json) -> tuple[str, str, str]:
    old_protocol = "0.3" if lenient(document, "protocolVersion", str) >= "0.3" else "0.2"
    found = [
        ("0.3" if lenient(entry, "protocolVersion", str).startswith("0.") else "1.0", entry)
        for entry in lenient(document, "supportedInterfaces", list)
    ]
    found.sort(key=lambda pair: pair[0] != "1.0")
    preferred = {"url": document.get("url"), "transport": document.get("preferredTransport")}
    found += [
        (old_protocol, entry) for entry in (preferred, *lenient(document, "additionalInterfaces", list))
    ]
    for protocol, entry in found:
        if (url := lenient(entry, "url", str)) and _binding(entry) == "JSONRPC":
            return protocol, path_of(url), lenient(entry, "tenant", str)
    raise bad_card("names no JSON-RPC address in `url`, `supportedInterfaces` or `additionalInterfaces`")


def relocate(document: Json, base: str) -> Json:
    """The card as it holds behind a proxy at `base`, without what cannot be reached through one."""
    moved = {key: value for key, value in document.items() if key != "signatures"}
    for key in _INTERFACE_LISTS:
        if key in document:
            moved[key] = [
                entry | {"url": base + path_of(url)}
                for entry in lenient(document, key, list)
                if (url := lenient(entry, "url", str)) and _binding(entry) in _HTTP_BINDINGS
            ]
    if url := lenient(document, "url", str):
        if _binding({"transport": document.get("preferredTransport")}) not in _HTTP_BINDINGS:
            url, moved["preferredTransport"] = _choose_interface(document)[1], "JSONRPC"
        moved["url"] = base + path_of(url)
    return moved


def with_bearer_scheme(document: Json) -> Json:
    """Declares that a bearer token is needed, in the form of each version that the card serves."""
    scheme: Json = {}
    declared = dict(document)
    if "supportedInterfaces" in document:
        scheme |= {"httpAuthSecurityScheme": {"scheme": "bearer"}}
        declared["securityRequirements"] = [{"schemes": {"sandyard": {}}}]
    if "url" in document:
        scheme |= {"type": "http", "scheme": "bearer"}
        declared["security"] = [{"sandyard": []}]
    return declared | {"securitySchemes": {"sandyard": scheme}}
