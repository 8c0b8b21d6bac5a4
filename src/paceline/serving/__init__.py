"""Simulators on the network: the wire protocol, the server and the Python client."""

from typing import TYPE_CHECKING, Any

from paceline.errors import import_extra

if TYPE_CHECKING:
    from paceline.serving.client import Client as Client
    from paceline.serving.server import Server as Server


def __getattr__(name: str) -> Any:
    """Both need the extra, which the command's flags and `import paceline` must not."""
    if name not in ("Client", "Server"):
        raise AttributeError(f"module 'paceline.serving' has no attribute {name!r}")
    return getattr(import_extra(f"paceline.serving.{name.lower()}", "serve", f"The {name.lower()}"), name)
