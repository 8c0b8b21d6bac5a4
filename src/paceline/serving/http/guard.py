"""Access control: the bearer token, and the Host and Origin checks against requests from web pages."""

import hashlib
import hmac
import re
from collections.abc import Collection
from urllib.parse import unquote

from starlette.datastructures import Headers

from paceline.errors import logger
from paceline.serving.protocol import RequestError
from paceline.serving.settings import is_loopback

BEARER = "bearer"
"""Browsers cannot give a WebSocket a header, so they offer this subprotocol and then the token."""


class Guard:
    def __init__(self, token: str | None, origins: Collection[str], host: str) -> None:
        self.origins = [form for origin in origins for form in _forms(origin)]
        self._digest = token and _digest(token)
        self._own_name = host.lower()

    def check(self, headers: Headers) -> None:
        """Raise RequestError unless the request is allowed."""
        host = headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        # A page can point its own name at loopback (DNS rebinding), but it cannot hide that name.
        if not self._digest and name not in ("", self._own_name) and not is_loopback(name):
            raise RequestError("forbidden_host", "Without a token, the Host header must name loopback.")
        if not self._admits(headers.get("origin"), headers.get("sec-fetch-site"), host):
            raise RequestError("forbidden_origin", "Web pages may call only from an origin in allow_origin.")
        if self._digest and not any(
            hmac.compare_digest(self._digest, _digest(token)) for token in _offered_tokens(headers)
        ):
            raise RequestError(
                "unauthorized", "The header 'Authorization: Bearer TOKEN' is missing or wrong."
            )

    def _admits(self, origin: str | None, site: str | None, host: str) -> bool:
        """Return True if the request comes from no web page, or from an allowed origin."""
        if origin is None:  # Browsers omit it for an image or a script, but still send Sec-Fetch-Site.
            return site in (None, "none", "same-origin")
        # Some WebSocket libraries send the server's own address, at which there is no page.
        return "*" in self.origins or origin.lower() in (*self.origins, f"http://{host}", f"https://{host}")


def _forms(origin: str) -> set[str]:
    """Return the origin as given, and without its scheme's default port, which browsers leave out."""
    if "*" in origin and origin != "*":
        logger.warning(f"allow_origin {origin} has no effect: name each origin, or give * alone for all.")
    origin = origin.lower().rstrip("/")
    return {origin, origin.removesuffix(":443" if origin.startswith("https:") else ":80")}


def _digest(token: str) -> bytes:
    """Hash a token. Hashes have a fixed length, so comparing them does not leak the token's length."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _offered_tokens(headers: Headers) -> list[str]:
    """Return the tokens that a request may be offering, in a header or as a WebSocket subprotocol.

    A subprotocol cannot hold `/` or `=`, so there the token may also be percent-encoded.
    """
    offered = headers.get("authorization") or headers.get("sec-websocket-protocol", "").replace(",", " ", 1)
    scheme, _, token = offered.partition(" ")
    if scheme.lower() != BEARER:
        return []
    token = token.strip()
    return [token] if headers.get("authorization") else [token, unquote(token)]
