"""A server's address, access control and limits. None of these changes what is learned."""

import dataclasses
import ipaddress
import os
from functools import partial
from typing import Any

from paceline.config.files import read_text
from paceline.config.values import SWITCH, TEXT, Kind, check_fields, count, number, setting, several
from paceline.errors import InputError, suggest

TOKEN_VARIABLE = "PACELINE_TOKEN"

_access = partial(setting, group="server access")
_limit = partial(setting, group="server limits")
_FILE = Kind(TEXT.parse, "FILE")
_SECONDS = Kind(number(positive=True).parse, "SECONDS")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = _access("127.0.0.1", TEXT, "Where to listen. Any address but loopback needs a token and TLS.")
    port: int = _access(8765, count(0, 65535), "The port to listen on. 0 picks a free one.")
    token_file: str | None = _access(None, _FILE, f"File with the bearer token. Default: ${TOKEN_VARIABLE}.")
    tls_cert: str | None = _access(None, _FILE, "A PEM certificate chain, which turns TLS on.")
    tls_key: str | None = _access(None, _FILE, "Its private key, unless the same file holds that.")
    trusted_network: bool = _access(
        False, SWITCH, "Go without TLS off loopback: the network is private, or a proxy in front adds TLS."
    )
    allow_origin: tuple[str, ...] = _access(
        (), several(Kind(TEXT.parse, "ORIGIN")), "Allowed browser origins, such as http://localhost:3000."
    )

    episode_timeout: float = _limit(300.0, _SECONDS, "Time without a request after which an episode expires.")
    max_wait: float = _limit(30.0, _SECONDS, "How long a request waits for the learner before a 429.")
    max_body_bytes: int = _limit(8_000_000, count(), "Maximum size of a body or a WebSocket message.")
    max_depth: int = _limit(32, count(1, 200), "Maximum nesting of lists and objects in a request.")
    max_items: int = _limit(10_000, count(), "Maximum steps, trajectories or observations in a request.")
    max_episodes: int = _limit(4096, count(), "Maximum episodes open at once.")
    max_episode_steps: int = _limit(1_000_000, count(1, 2**31 - 2), "Maximum steps in one episode.")
    max_agents: int = _limit(1024, count(), "Maximum distinct agents in one episode.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.tls_key and not self.tls_cert:
            raise InputError("tls_key is the key of a certificate, so it needs tls_cert.")
        for origin in self.allow_origin:
            if origin not in ("*", "null") and ("://" not in origin or origin.rstrip("/").count("/") != 2):
                raise InputError(f"allow_origin takes origins such as http://localhost:3000, not {origin!r}.")

    @staticmethod
    def of(given: dict[str, Any]) -> "ServerSettings":
        if unknown := sorted(given.keys() - SERVER_SETTINGS):
            raise InputError(
                f"A server has no argument {unknown[0]!r}.{suggest(unknown[0], SERVER_SETTINGS)}"
            )
        return ServerSettings(**given)

    def limits(self) -> dict[str, Any]:
        """Return the settings that are limits, by name."""
        fields = dataclasses.fields(self)
        return {
            field.name: getattr(self, field.name) for field in fields if "limits" in field.metadata["group"]
        }


SERVER_SETTINGS = frozenset(ServerSettings.__dataclass_fields__)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def find_token(token: str | None, file: str | None = None) -> str | None:
    """Return the bearer token: `token` if given, else from `file`, else from the environment variable."""
    if token is None:
        token = read_text(file) if file else os.environ.get(TOKEN_VARIABLE) or None
    if token is None:
        return None
    token = token.strip() if isinstance(token, str) else ""
    if not token or not all("!" <= character <= "~" for character in token):
        raise InputError(f"{file or 'The token'} must be one word of visible ASCII characters.")
    return token
