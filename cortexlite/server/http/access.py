"""Checks a request's Host, Origin and API key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from cortexlite.ipc.errors import Forbidden, InvalidInput, Unauthorized

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::\d{1,5})?")
_APP_SCHEMES = ("tauri", "app", "vscode-webview", "vscode-file")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")


def _host_name(host: str) -> str | None:
    """A Host header's name or address, without the port. None if the header is malformed."""
    found = _HOST.fullmatch(host.lower())
    return (found[1] or found[2]) if found else None


@dataclass(frozen=True)
class Access:
    bind: str = "127.0.0.1"  # --host
    api_key: str | None = None
    keyless: bool = False  # --no-api-key
    hosts: tuple[str, ...] = ()  # --allow-host
    origins: tuple[str, ...] = ()  # --allow-origin

    def __post_init__(self) -> None:
        if not (_is_loopback(self.bind) or self.api_key or self.keyless):
            raise InvalidInput(
                f"{self.bind} can be reached from other machines. Set --api-key, or say "
                "--no-api-key if anyone there may use and manage the models."
            )

    def check_host(self, host: str) -> None:
        """Stop DNS rebinding, in which a web page points its own name at this server."""
        name = _host_name(host)
        allowed = name is not None and (
            _is_loopback(name)
            or name in (self.bind.lower(), *map(_host_name, self.hosts))
            # Rebinding needs a name, so a server on the network may be called by any address.
            or (_address(name) is not None and not _is_loopback(self.bind))
        )
        if not (allowed or "*" in self.hosts):
            raise Forbidden(f"The host {host[:100]!r} is not allowed. Add it with --allow-host.")

    def check_origin(self, origin: str, host: str) -> None:
        scheme, _, authority = origin.lower().partition("://")
        name = _host_name(authority)
        local_page = name is not None and _is_loopback(name)
        # With every host allowed, a rebound name would pass for our own page.
        own_page = authority == host.lower() and "*" not in self.hosts
        listed = {allowed.lower().rstrip("/") for allowed in self.origins} & {origin.lower(), "*"}
        if not (
            listed
            or scheme in _APP_SCHEMES
            or (scheme in ("http", "https") and (own_page or local_page))
        ):
            raise Forbidden(
                f"The origin {origin[:100]!r} is not allowed. Add it with --allow-origin."
            )

    def check_key(self, headers: Mapping[str, str]) -> None:
        """Either header will do on any route: Anthropic's clients also ask for /v1/models."""
        if not self.api_key:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Comparing digests keeps the key's length secret too.
        right = hashlib.sha256(self.api_key.encode()).digest()
        given = (hashlib.sha256(key.strip().encode("latin-1")).digest() for key in keys)
        if not any(hmac.compare_digest(digest, right) for digest in given):
            raise Unauthorized(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY', or in "
                "'x-api-key'.",
                code="invalid_api_key",
            )
