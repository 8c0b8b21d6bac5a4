"""Simulators on the network: the wire protocol, the server and the Python client."""

from typing import TYPE_CHECKING, Any, NoReturn

from paceline.errors import InputError, import_extra

if TYPE_CHECKING:
    from paceline.serving.client.remote import Client as Client
    from paceline.serving.server import Server as Server

_HOMES = {"Client": "paceline.serving.client.remote", "Server": "paceline.serving.server"}


def __getattr__(name: str) -> Any:
    """Import `Client` or `Server` on first use. Both need the `serve` extra, and `--help` must not."""
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline.serving' has no attribute {name!r}")
    try:
        return getattr(import_extra(_HOMES[name], "serve", f"The {name.lower()}"), name)
    except InputError as error:
        return _placeholder(name, str(error))


def _placeholder(name: str, message: str) -> type:
    """Return a class that raises when it is used, so `help(paceline)` works without the extra."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(message)

    return type(name, (), {"__doc__": message} | dict.fromkeys(("__new__", "load", "resume"), refuse))
